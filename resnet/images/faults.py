"""Why bytes give no picture, and what is doubtful about one that they do give."""

import enum
from collections.abc import Callable

from resnet.images.jpeg import MAX_PIXELS

TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"


class BadImage(Exception):
    """Bytes that give no picture. The message is the reason."""


class NeedsSetting(BadImage):
    """A sound file, which another flag or an extra would read."""


class Doubt(enum.Enum):
    """Each value is what such pictures have, then the cure."""

    BANDS = "more bands or pages than are shown; choose three, or one, with --bands"
    ALPHA = (
        "an alpha band that is hardly anywhere opaque, which makes them pale; "
        "if it is infrared or other data, give --bands=1,2,3"
    )
    CLIPPED = "many values beyond the range from black to white; give a wider --pixel_range"
    FAINT = "values that fill little of their type's range, and come out nearly black or flat; give --pixel_range"


OnDoubt = Callable[[Doubt], object]


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"the image, {width}x{height}, {TOO_LARGE}")
