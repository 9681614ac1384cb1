"""Multi-label ResNet training over Horovod and MPI.

The names below are the whole public Python API. Submodules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resnet.config.train import TrainConfig
    from resnet.errors import UserError
    from resnet.inference import Explanation, Label, Model, list_images, load_model
    from resnet.parts.augmentations import register_augmentation
    from resnet.parts.backbones import register_backbone
    from resnet.parts.heads import register_head
    from resnet.parts.losses import register_loss
    from resnet.parts.mosaics import register_mosaic
    from resnet.parts.resize_schedules import register_resize_schedule
    from resnet.parts.samplers import register_sampler
    from resnet.parts.views import register_view
    from resnet.training.callbacks import Callback
    from resnet.training.run import TrainResult, train

__all__ = [
    "Callback",
    "Explanation",
    "Label",
    "Model",
    "TrainConfig",
    "TrainResult",
    "UserError",
    "list_images",
    "load_model",
    "register_augmentation",
    "register_backbone",
    "register_head",
    "register_loss",
    "register_mosaic",
    "register_resize_schedule",
    "register_sampler",
    "register_view",
    "train",
]

# Loaded on first use, so that `resnet --help` answers at once.
_HOMES = {
    "Callback": "training.callbacks",
    "Explanation": "inference",
    "Label": "inference",
    "Model": "inference",
    "TrainConfig": "config.train",
    "TrainResult": "training.run",
    "UserError": "errors",
    "list_images": "inference",
    "load_model": "inference",
    "register_augmentation": "parts.augmentations",
    "register_backbone": "parts.backbones",
    "register_head": "parts.heads",
    "register_loss": "parts.losses",
    "register_mosaic": "parts.mosaics",
    "register_resize_schedule": "parts.resize_schedules",
    "register_sampler": "parts.samplers",
    "register_view": "parts.views",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'resnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"resnet.{_HOMES[name]}"), name)
