"""The sizes that progressive resizing goes through. `resnet.training.setup.resolve` gives each its steps."""

from collections.abc import Callable

from resnet.parts.registry import F, Part, Registry

RESIZE_SCHEDULES: Registry[Part] = Registry("resize_schedule", __name__, ("start", "end"))


def register_resize_schedule(name: str) -> Callable[[F], F]:
    """Make `function(start, end)` the schedule `--resize_schedule=name`.

    Both are arrays of height and width: those of --start_size and --image_size. It returns such a pair for each stage
    before the full size. The stages share --resize_length equally.
    """
    return RESIZE_SCHEDULES.register(name, Part)
