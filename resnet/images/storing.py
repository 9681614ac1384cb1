"""The form in which an image goes into a record."""

import io

from PIL import Image

from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.images import pictures
from resnet.images.faults import OnDoubt
from resnet.images.jpeg import plain_jpeg_size
from resnet.images.perceptual import HASHED_SIDE, Thumbnail, thumbnail, thumbnail_of

_SMALL_PIXELS = 128 * 128  # JPEG saves little on these, and its blocks are large beside their detail


def for_storage(
    data: bytes,
    max_side: int | None = None,
    lossless: bool = False,
    rendering: Rendering = AS_FILES_SAY,
    on_doubt: OnDoubt | None = None,
) -> tuple[bytes, tuple[int, int], Thumbnail]:
    """Return a file that every decoder reads alike, its (height, width), and the thumbnail to hash. Raises BadImage."""
    size = plain_jpeg_size(data)
    if size and not rendering.changes_jpegs and (max_side is None or max(size) <= max_side):
        return data, size, thumbnail(data, HASHED_SIDE)
    picture = pictures.load(data, max_side, rendering, on_doubt)
    if max_side and max(picture.size) > max_side:
        scale = max_side / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), Image.Resampling.LANCZOS)
    picture.info = {}  # a profile or orientation of the source no longer holds
    encoded = io.BytesIO()
    if lossless or picture.width * picture.height <= _SMALL_PIXELS or max(picture.size) > 65_500:
        picture.save(encoded, "PNG", compress_level=3)
    else:
        picture.save(encoded, "JPEG", quality=95, subsampling="4:4:4")
    return encoded.getvalue(), (picture.height, picture.width), thumbnail_of(picture, HASHED_SIDE)
