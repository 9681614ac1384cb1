"""The centre of the picture: `eval_crop` of the largest part that has the input's proportions."""

from typing import Any

import numpy as np

from resnet.parts.views import register_view


@register_view("crop")
def crop(ops: Any, sides: Any, shape: np.ndarray, eval_crop: float) -> tuple[Any, Any]:
    # TensorFlow would turn a division by a constant into this product, and then round otherwise than ONNX.
    short = ops.reduce_min(sides * (shape.min() / shape))
    return short * (shape / shape.min() * eval_crop), shape
