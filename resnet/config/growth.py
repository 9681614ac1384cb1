"""Progressive resizing: the first steps train on smaller images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from resnet.config.model import Size, parse_size, shape_of
from resnet.errors import UserError
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.tables import table_from

Stages = tuple[tuple[int, Size], ...]  # the step before which each earlier size holds, and that size


def growth_stages(settings: Mapping[str, Any]) -> Stages:
    """Stages of equal length. `resnet data stats` lacks these settings, and so has none."""
    start_size, image_size, length = settings.get("start_size"), settings["image_size"], settings.get("resize_length")
    if start_size is None:
        if length:
            raise UserError("--resize_length is the time in which --start_size grows; give that too")
        return ()
    if not length:
        raise UserError("--start_size needs --resize_length, such as 3epochs, after which it has grown to --image_size")
    start, end = np.array([shape_of(start_size), shape_of(image_size)])
    if (start > end).any():
        raise UserError(f"--start_size={start_size} does not fit inside --image_size={image_size}; start smaller")
    schedule = RESIZE_SCHEDULES.choose(settings["resize_schedule"], settings)
    shapes = table_from(RESIZE_SCHEDULES, schedule, ("height", "width"), start, end)
    try:
        sizes = [parse_size(f"{width}x{height}") for height, width in shapes]
    except ValueError as error:
        raise UserError(f"the resize_schedule {schedule.name} returns {shapes}; {error}") from None
    return tuple((-(-length * number // len(sizes)), size) for number, size in enumerate(sizes, 1))
