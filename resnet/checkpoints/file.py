"""A checkpoint is a safetensors file whose metadata describes the model and checksums the whole."""

import dataclasses
import hashlib
import io
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from google_crc32c import Checksum as Crc32c

from resnet.checkpoints import uncached
from resnet.checkpoints.tensors import read_header, read_safetensors
from resnet.config.model import ModelSpec, Question
from resnet.config.pictures import RgbConversion
from resnet.errors import UserError
from resnet.files import atomic_writer, read_uncached, retry
from resnet.parts.backbones.transformers import Transformer

FORMAT = "resnet-horovod"
VERSION = 2
_CHECKSUM_KEYS = {"1": "sha256", "2": "crc32c"}  # The versions differ only in their checksum.
_CHECKSUM_OPENING = b'"crc32c":"'
MODEL, AVERAGE, MEASURED = "model/", "ema/", "measured/"
ZERO_SHOT = "zero_shot"  # A model that was made from class names alone has this key in its state, and no run's.
_TYPE_NAMES = {np.dtype("float32"): "F32", np.dtype("int32"): "I32"}
_TYPES = {name: kind for kind, name in _TYPE_NAMES.items()}
_PIECE_ELEMENTS = 1 << 16
_HEADER_LENGTH = struct.Struct("<Q")
T = TypeVar("T")


class DamagedCheckpoint(UserError):
    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(cause, cure)
        self.cause = cause

    def __str__(self) -> str:
        return "; ".join(self.args)


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    step: int
    tensors: Mapping[str, np.ndarray]
    state: Mapping[str, Any] = field(default_factory=dict)  # This is what resuming needs, as JSON values.

    def group(self, prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}

    def model_weights(self) -> dict[str, np.ndarray]:
        """Return the weights to predict with. Any averaged ones, and statistics measured at the end, win."""
        return self.group(MODEL) | self.group(AVERAGE) | self.group(MEASURED)


def write(path: Path, checkpoint: Checkpoint, check: Callable[[str, np.ndarray], None] = lambda *_: None) -> None:
    """`check` is shown every piece of every tensor, by name. If it raises, no file is left."""
    # safetensors' own writer copies every tensor while holding the interpreter lock, which would stall training.
    tensors = {name: np.ascontiguousarray(checkpoint.tensors[name]) for name in sorted(checkpoint.tensors)}
    model = stored_form(checkpoint.spec)
    description = json.dumps({"step": checkpoint.step, "model": model, "state": checkpoint.state})
    metadata = {"format": FORMAT, "version": str(VERSION), "crc32c": "0" * 8, "description": description}
    header = _header(metadata, tensors)
    checksum = Crc32c(_preamble(metadata))

    def pieces() -> Iterator[memoryview]:
        """Each is read from memory once, and is in the cache for the sum and the copy."""
        yield memoryview(header)
        for name, tensor in tensors.items():
            checksum.update(_heading(name, tensor))
            values = tensor.reshape(-1)
            for start in range(0, len(values), _PIECE_ELEMENTS):
                piece = values[start : start + _PIECE_ELEMENTS]
                check(name, piece)
                checksum.update(piece)
                yield piece.data.cast("B")

    with atomic_writer(path) as file:
        uncached.write(file.fileno(), pieces())
        file.seek(header.index(_CHECKSUM_OPENING) + len(_CHECKSUM_OPENING))
        file.write(checksum.hexdigest())


def read(path: str | Path) -> Checkpoint:
    """This raises DamagedCheckpoint only if two reads agree, since a resume sets such a file aside."""
    try:
        return _parse(path, lambda file: file.open("rb"))
    except DamagedCheckpoint:
        pass
    return _parse(path, lambda file: io.BytesIO(read_uncached(file)))


def _parse(path: str | Path, opened: Callable[[Path], io.BufferedIOBase]) -> Checkpoint:
    def load(source: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        with opened(source) as file:
            return read_safetensors(file, _TYPES)

    try:
        tensors, metadata = _read(path, load)
    except ValueError as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error})", "use an earlier checkpoint") from error
    if metadata.get("format") != FORMAT:
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint of {FORMAT}", "use another")
    version = metadata.get("version", "")
    # A later version may have a checksum of another kind; a file whose version is damaged still has one of these.
    keys = [_CHECKSUM_KEYS[version]] if version in _CHECKSUM_KEYS else metadata.keys() & _CHECKSUM_KEYS.values()
    if any(metadata.get(key) != _checksum(key, metadata, tensors) for key in keys):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match", "use an earlier checkpoint")
    if version not in _CHECKSUM_KEYS:
        raise UserError(f"{path} has format version {version}; upgrade {FORMAT} to open it")
    description, tensors = upgrade(json.loads(metadata["description"])), dict(sorted(tensors.items()))
    return Checkpoint(_spec_of(description["model"], path), description["step"], tensors, description["state"])


def upgrade(description: Mapping[str, Any]) -> dict[str, Any]:
    """Bring the description in a checkpoint of any release to today's form.

    A field that is missing takes the value with which that release computed, whatever the default has become since.
    """
    earlier: dict[str, Any] = {
        "head": "linear",
        "transformer": None,
        "head_dropout": 0.0,
        "prototypes": 0,
        "random_features": False,
        "eval_size": None,
        "view": "crop",
        "interpolation": "bilinear",
        "eval_flips": "none",
        "rendering": [[], []],
    }
    return {**description, "model": earlier | description["model"]}


def stored_form(spec: ModelSpec) -> dict[str, Any]:
    """Files have the field `conversion` under the key "rendering", and `second` and `questions` only if set."""
    fields = dataclasses.asdict(spec) | {"conversion": spec.conversion.to_json()}
    del fields["second"]
    if not spec.questions:
        del fields["questions"]
    if spec.second:
        fields["second"] = stored_form(spec.second)
    return {"rendering" if key == "conversion" else key: value for key, value in fields.items()}


def _spec_of(stored: Mapping[str, Any], path: str | Path) -> ModelSpec:
    stored = {"conversion" if key == "rendering" else key: value for key, value in stored.items()}
    if unknown := stored.keys() - {each.name for each in dataclasses.fields(ModelSpec)}:
        raise UserError(
            f"{path} describes its model with the unknown field {min(unknown)}; upgrade {FORMAT} to open it"
        )
    model: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    model["transformer"] = model["transformer"] and Transformer(*model["transformer"])
    model["conversion"] = RgbConversion.from_json(model["conversion"])
    model["second"] = _spec_of(model["second"], path) if model.get("second") else None
    model["questions"] = tuple(Question(name, *map(tuple, rest)) for name, *rest in model.get("questions", ()))
    return ModelSpec(**model)


def read_state(path: Path) -> Mapping[str, Any]:
    """Read the state alone. That is quick, but it is not checked against the checksum."""
    try:
        return dict(json.loads(_read(path, _read_metadata)["description"])["state"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return read(path).state  # A full read tells a passing fault from a damaged file.


def is_checkpoint(path: str | Path) -> bool:
    """Return whether the file starts as ours do, damaged further on or not."""
    try:
        return f'"format":"{FORMAT}"'.encode() in _read(path, _read_opening)
    except UserError:
        return False


def _read(path: str | Path, how: Callable[[Path], T]) -> T:
    try:
        return retry(lambda: how(Path(path)), f"read {path}")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}; check the path and its permissions") from error


def _read_opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(128)


def _read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as file:
        return read_header(file)[1]


def _header(metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _HEADER_LENGTH.pack(len(text)) + text


def _checksum(key: str, metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    checksum: Any = (Crc32c if key == "crc32c" else hashlib.sha256)(_preamble(metadata))
    for name in sorted(tensors):
        checksum.update(_heading(name, tensors[name]))
        checksum.update(tensors[name])
    return checksum.digest().hex()


def _preamble(metadata: Mapping[str, str]) -> bytes:
    return f"{metadata.get('version')}\n{metadata.get('description')}\n".encode()


def _heading(name: str, tensor: np.ndarray) -> bytes:
    return f"{name} {tensor.dtype.type.__name__} {list(tensor.shape)}\n".encode()
