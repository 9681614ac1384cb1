"""What every export says about itself."""

from typing import Any

from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained


def description(model: Pretrained) -> dict[str, Any]:
    spec = model.spec
    return {
        "version": 1,
        "class_names": class_names(spec),
        "activation": spec.activation,
        "image_size": spec.eval_size or spec.image_size,
        "view": spec.view,
        "eval_crop": spec.eval_crop,
        "interpolation": spec.interpolation,
        "eval_flips": spec.eval_flips,
        "architecture": spec.architecture,
        "depth": spec.depth,
        "step": model.step,
    }
