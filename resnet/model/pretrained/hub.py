"""Models as the Hugging Face hub keeps them: a safetensors file, and JSON files beside it."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from resnet.checkpoints.tensors import UnknownType, read_safetensors
from resnet.errors import UserError
from resnet.files import retry

WEIGHTS_FILE, CONFIG_FILE, PREPROCESSOR_FILE = "model.safetensors", "config.json", "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # may hold the preprocessor's settings instead
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json"
_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def download(name: str) -> Path:
    """Fetch a model into the hub's cache, or find it there, and return its weights file."""
    config = read_config(download_file(name, CONFIG_FILE))
    if config.get("model_type") == "siglip":  # A later fit without a network needs these to read class names.
        for file in TOKENIZER_FILES:
            with contextlib.suppress(Absent):
                download_file(name, file)
    if "model_type" in config:
        for settings in (PREPROCESSOR_FILE, PROCESSOR_FILE):
            with contextlib.suppress(Absent):  # the reader warns if there is neither
                download_file(name, settings)
                break
    return download_file(name, WEIGHTS_FILE)


class Absent(UserError):
    """The model has no such file, or there is no network and the file is not in the cache."""


def download_file(name: str, file: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    repository = name if "/" in name else f"timm/{name}"
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # the client raises the errors of several HTTP libraries besides its own
        reason = str(error).strip().partition("\n")[0]
        raise (Absent if isinstance(error, EntryNotFoundError) else UserError)(
            f"cannot get {repository} from the Hugging Face hub ({reason}); check the name, or on a node without "
            f"a network run `hf download {repository}` on a login node first"
        ) from None


def read_tensors(path: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> dict[str, np.ndarray]:
    def read() -> dict[str, np.ndarray]:
        with path.open("rb") as file:
            return read_safetensors(file, _TYPES, lambda name: is_wanted(name) and "num_batches_tracked" not in name)[0]

    try:
        return retry(read, f"read {path}")
    except UnknownType as kind:
        raise UserError(f"{path} holds tensors of type '{kind}'; save the weights as floating-point numbers") from None
    except (ValueError, OSError) as error:
        raise UserError(f"cannot read {path} ({error}); copy or download it again") from None


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(retry(path.read_bytes, f"read {path}")))
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"{path} is not a model's configuration ({error}); download it again, or remove it") from None
