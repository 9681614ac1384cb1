"""Sides that grow by equal amounts."""

import numpy as np

from resnet.parts.resize_schedules import register_resize_schedule

_STAGES = 3  # each costs the tracing of a step, and under XLA its compilation
_MULTIPLE = 8


@register_resize_schedule("linear")
def linear(start: np.ndarray, end: np.ndarray) -> list[np.ndarray]:
    return [start + (end - start) * stage // _STAGES // _MULTIPLE * _MULTIPLE for stage in range(_STAGES)]
