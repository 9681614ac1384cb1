"""Multi-label ResNet training over Horovod and MPI.

The names below are the whole public Python API. Submodules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resnet.config.train import TrainConfig
    from resnet.errors import UserError
    from resnet.inference.model import Label, Model, load_model
    from resnet.training.run import TrainResult, train

__all__ = ["Label", "Model", "TrainConfig", "TrainResult", "UserError", "load_model", "train"]

# Loaded on first use, so that `resnet --help` answers at once.
_HOMES = {
    "Label": "inference.model",
    "Model": "inference.model",
    "TrainConfig": "config.train",
    "TrainResult": "training.run",
    "UserError": "errors",
    "load_model": "inference.model",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'resnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"resnet.{_HOMES[name]}"), name)
