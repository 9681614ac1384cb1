"""What every export says about itself."""

from typing import Any

from resnet.images.ranges import FLOAT, full_range
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained


def description(model: Pretrained) -> dict[str, Any]:
    spec = model.spec
    sample_types = ["uint16", FLOAT, *dict(spec.rendering.ranges)]
    return {
        "version": 1,
        "class_names": class_names(spec),
        "activation": spec.activation,
        "bands": spec.rendering.picked_bands or None,
        "pixel_ranges": {name: spec.rendering.range_of(name) or full_range(name) for name in sample_types},
        "image_size": spec.eval_size or spec.image_size,
        "view": spec.view,
        "eval_crop": spec.eval_crop,
        "interpolation": spec.interpolation,
        "eval_flips": spec.eval_flips,
        "architecture": spec.architecture,
        "depth": spec.depth,
        "step": model.step,
    }
