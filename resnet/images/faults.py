"""The errors for a file that gives no picture, or one that may come out wrong."""

import enum
from collections.abc import Callable

from resnet.images.jpeg import MAX_PIXELS

TOO_LARGE = f"has more than the limit of {MAX_PIXELS:,} pixels"


class BadImage(Exception):
    """Bytes that give no picture. The message is the reason."""


class NeedsSetting(BadImage):
    """A sound file, which another flag or an extra would read."""


class Ambiguity(enum.Enum):
    """Each value is what such pictures have, then the cure. `raster.to_rgb` refuses most such pictures."""

    BANDS = "more bands or pages than are shown; choose three, or one, with --bands"
    ALPHA = (
        "an alpha band that is hardly anywhere opaque, which makes them pale; "
        "give --bands=1,2,3 if it is infrared or other data, or --bands=rgba if it is transparency"
    )
    CLIPPED = "many values beyond the range from black to white; give a wider --pixel_range"
    FAINT = (
        "values that fill little of the range from black to white, as with 12 bits among 16, and would come out dark "
        "or flat; give the true --pixel_range, or convert pictures of several depths to one"
    )


OnAmbiguity = Callable[[Ambiguity], object]


class Ambiguous(NeedsSetting):
    """A picture that would probably come out wrong, and for which no flag has said what is right."""

    def __init__(self, ambiguity: Ambiguity, now: str = "") -> None:
        super().__init__(f"the image has {ambiguity.value}{now and f' (it would be read with {now})'}")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"the image, {width}x{height}, {TOO_LARGE}")
