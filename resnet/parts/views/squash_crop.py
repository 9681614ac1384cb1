"""The central `eval_crop` of each side, stretched to the input's proportions, as timm's `crop_mode=squash` shows it."""

from typing import Any

import numpy as np

from resnet.parts.views import register_view


@register_view("squash-crop")
def squash_crop(ops: Any, sides: Any, shape: np.ndarray, eval_crop: float) -> tuple[Any, Any]:
    return sides * eval_crop, shape
