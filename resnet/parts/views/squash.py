"""The whole picture, stretched to the input's proportions.

The two longer names are for a model that knows pictures of one shape only: see `may_lie_on_side` in `images.views`.
"""

from typing import Any

import numpy as np

from resnet.parts.views import register_view


@register_view("squash")
@register_view("squash-landscape")
@register_view("squash-portrait")
def squash(ops: Any, sides: Any, shape: np.ndarray) -> tuple[Any, Any]:
    return sides, shape
