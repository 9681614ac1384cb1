"""The whole picture in its own proportions, between two grey bars."""

from typing import Any

import numpy as np

from resnet.parts.views import register_view


@register_view("pad")
def pad(ops: Any, sides: Any, shape: np.ndarray) -> tuple[Any, Any]:
    return sides, sides * ops.reduce_min(shape / sides)
