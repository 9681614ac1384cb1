"""Multi-label ResNet training over Horovod and MPI.

The names below are the whole public Python API. Submodules are internal and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resnet.api.evaluation import Evaluation as Evaluation
    from resnet.api.fitting import fit as fit
    from resnet.api.model import Explanation as Explanation
    from resnet.api.model import Model as Model
    from resnet.api.model import list_images as list_images
    from resnet.api.model import load_model as load_model
    from resnet.config.train import TrainConfig as TrainConfig
    from resnet.errors import UserError as UserError
    from resnet.inference.selection import Label as Label
    from resnet.inference.selection import Prediction as Prediction
    from resnet.parts.augmentations import register_augmentation as register_augmentation
    from resnet.parts.backbones import register_backbone as register_backbone
    from resnet.parts.heads import register_head as register_head
    from resnet.parts.losses import register_loss as register_loss
    from resnet.parts.mosaics import register_mosaic as register_mosaic
    from resnet.parts.resize_schedules import register_resize_schedule as register_resize_schedule
    from resnet.parts.samplers import register_sampler as register_sampler
    from resnet.parts.views import register_view as register_view
    from resnet.training.callbacks import Callback as Callback
    from resnet.training.run import TrainResult as TrainResult
    from resnet.training.run import train as train

# Each name is loaded on first use, so that `resnet --help` answers at once.
_HOMES = {
    "Callback": "training.callbacks",
    "Evaluation": "api.evaluation",
    "Explanation": "api.model",
    "Label": "inference.selection",
    "Model": "api.model",
    "Prediction": "inference.selection",
    "TrainConfig": "config.train",
    "TrainResult": "training.run",
    "UserError": "errors",
    "fit": "api.fitting",
    "list_images": "api.model",
    "load_model": "api.model",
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
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'resnet' has no attribute {name!r}")
    return getattr(importlib.import_module(f"resnet.{_HOMES[name]}"), name)
