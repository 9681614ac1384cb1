"""One checkpoint: a safetensors file whose metadata describes the model and checksums the whole."""

import dataclasses
import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.files import atomic_writer, write_through

FORMAT = "resnet-horovod"
VERSION = 1
MODEL, AVERAGE = "model/", "ema/"
_TYPE_NAMES = {"float32": "F32", "int32": "I32"}


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    step: int
    tensors: Mapping[str, np.ndarray]
    state: Mapping[str, Any] = field(default_factory=dict)  # what resuming needs, as JSON values

    def group(self, prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): value for name, value in self.tensors.items() if name.startswith(prefix)}

    def model_weights(self) -> dict[str, np.ndarray]:
        """The weights to predict with: the averaged ones, if the run kept any."""
        return self.group(MODEL) | self.group(AVERAGE)


def write(path: Path, checkpoint: Checkpoint) -> None:
    # safetensors' own writer copies every tensor while holding the interpreter lock, which would stall training.
    tensors = {name: np.ascontiguousarray(checkpoint.tensors[name]) for name in sorted(checkpoint.tensors)}
    description = json.dumps(
        {"step": checkpoint.step, "model": dataclasses.asdict(checkpoint.spec), "state": checkpoint.state}
    )
    metadata = {"format": FORMAT, "version": str(VERSION), "description": description}
    header: dict[str, Any] = {"__metadata__": metadata | {"sha256": _checksum(metadata, tensors)}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_writer(path) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        write_through(file, (tensor.data for tensor in tensors.values()))


def read(path: str | Path) -> Checkpoint:
    metadata, tensors = _open(Path(path), with_tensors=True)
    if metadata.get("format") != FORMAT:
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint of {FORMAT}; use another")
    if metadata.get("sha256") != _checksum(metadata, tensors):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match; use an earlier checkpoint")
    if metadata["version"] != str(VERSION):
        raise UserError(f"{path} has format version {metadata['version']}; upgrade {FORMAT} to open it")
    description = json.loads(metadata["description"])
    model: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in description["model"].items()
    }
    return Checkpoint(ModelSpec(**model), description["step"], tensors, description["state"])


def read_state(path: Path) -> Mapping[str, Any]:
    """The state alone: quick, but not checked against the checksum."""
    metadata, _ = _open(path, with_tensors=False)
    try:
        return dict(json.loads(metadata["description"])["state"])
    except (KeyError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged, or is not a checkpoint of {FORMAT}; use another") from error


def is_checkpoint(path: str | Path) -> bool:
    """Whether the file starts as ours do, damaged further on or not."""
    try:
        with Path(path).open("rb") as file:
            return f'"format":"{FORMAT}"'.encode() in file.read(128)
    except OSError:
        return False


def _open(path: Path, with_tensors: bool) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    try:
        path.open("rb").close()  # safetensors reports every refusal as a missing file
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys() if with_tensors else []
            return file.metadata() or {}, {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error}); use an earlier checkpoint") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}; check the path and its permissions") from error


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(f"{metadata.get('version')}\n{metadata.get('description')}\n".encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode())
        digest.update(tensor.data)
    return digest.hexdigest()
