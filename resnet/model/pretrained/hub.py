"""Models as the Hugging Face hub keeps them: a safetensors file, and JSON files beside it."""

import contextlib
import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from resnet.errors import UserError
from resnet.files import retry

WEIGHTS_FILE, CONFIG_FILE, PREPROCESSOR_FILE = "model.safetensors", "config.json", "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # may hold the preprocessor's settings instead
_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def download(name: str) -> Path:
    """Fetch a model into the hub's cache, or find it there, and return its weights file."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    repository = name if "/" in name else f"timm/{name}"
    try:
        if "model_type" in read_config(Path(huggingface_hub.hf_hub_download(repository, CONFIG_FILE))):
            for settings in (PREPROCESSOR_FILE, PROCESSOR_FILE):
                with contextlib.suppress(EntryNotFoundError):  # the reader warns if there is neither
                    huggingface_hub.hf_hub_download(repository, settings)
                    break
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # the client raises the errors of several HTTP libraries besides its own
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot get {repository} from the Hugging Face hub ({reason}); check the name, or on a node without "
            f"a network run `hf download {repository}` on a login node first"
        ) from None


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        # Not mapped into memory, where a storage error could not be retried. safetensors.numpy.load lacks bfloat16.
        entries = safetensors.deserialize(retry(path.read_bytes, f"read {path}"))
        return {
            name: np.frombuffer(each["data"], _TYPES[each["dtype"]]).reshape(each["shape"])
            for name, each in entries
            if "num_batches_tracked" not in name
        }
    except KeyError as error:
        raise UserError(f"{path} holds tensors of type {error}; save the weights as floating-point numbers") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"cannot read {path} ({error}); copy or download it again") from None


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(retry(path.read_bytes, f"read {path}")))
    except (ValueError, TypeError, OSError) as error:
        raise UserError(f"{path} is not a model's configuration ({error}); download it again, or remove it") from None
