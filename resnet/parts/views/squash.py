"""The whole picture, stretched to the input's proportions."""

from typing import Any

import numpy as np

from resnet.parts.views import register_view


@register_view("squash")
def squash(ops: Any, sides: Any, shape: np.ndarray) -> tuple[Any, Any]:
    return sides, shape
