"""Decode an image file as a viewer shows it, without TensorFlow.

The picture comes out upright, in 8-bit RGB, and on white where it is transparent. Of several frames, the first is used.
"""

import contextlib
import dataclasses
import functools
import io
import re
import struct
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image

from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.errors import UserError, import_extra
from resnet.images import deep, jpeg
from resnet.images.faults import TOO_LARGE, Ambiguity, BadImage, NeedsSetting, OnAmbiguity, check_size
from resnet.images.jpeg import plain_jpeg_size
from resnet.images.ranges import Extent
from resnet.images.raster import Raster, seems_no_alpha, to_rgb

__all__ = ["BadImage", "check", "decode", "in_rgb", "load", "measure", "plain_jpeg_size", "reduced_jpeg", "samples_of"]

# Some of Pillow's other plugins start programs, and some take any bytes for a picture.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "JPEG2000", "AVIF")
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
_HEIF = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL)

# Pillow warns of large pictures and odd metadata without naming the file; we apply our own limit.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(
    data: bytes, conversion: RgbConversion = AS_FILES_SAY, on_ambiguity: OnAmbiguity | None = None
) -> np.ndarray:
    """Return the picture as uint8 [height, width, 3]."""
    return np.asarray(load(data, None, conversion, on_ambiguity))


def load(
    data: bytes,
    short_side: int | None = None,
    conversion: RgbConversion = AS_FILES_SAY,
    on_ambiguity: OnAmbiguity | None = None,
) -> Image.Image:
    """Return the picture in RGB. A JPEG may come at a smaller scale that still covers `short_side`."""
    with _as_bad_image(data):
        _, picture = _open(data, conversion.picked_bands)
        if isinstance(picture, Raster):
            return _turned(Image.fromarray(to_rgb(picture, conversion, on_ambiguity)), picture.orientation)
        if short_side and picture.format != "HEIF":  # A HEIF file would give its thumbnail.
            picture.draft(None, (short_side, short_side))
        picture.load()
        return in_rgb(_turned(picture, _orientation(picture, data)), conversion, on_ambiguity)


def in_rgb(picture: Image.Image, conversion: RgbConversion, on_ambiguity: OnAmbiguity | None) -> Image.Image:
    """Convert a decoded picture of at most 8 bits."""
    if conversion.picked_bands:
        return _chosen_bands(picture, conversion)
    return _as_rgb(picture, None if conversion.bands else on_ambiguity)


def check(data: bytes) -> str:
    """Return the format's name if the whole file decodes. For a JPEG this costs far less than `decode`."""
    with _as_bad_image(data):
        name, picture = _open(data)
        if isinstance(picture, Image.Image):
            if name != "HEIF":
                picture.draft("L", (1, 1))
            picture.load()
        return name


def reduced_jpeg(data: bytes, size: tuple[int, int], scale: int) -> Image.Image:
    """A plain JPEG of this (height, width) in RGB, at 1/`scale`. Pillow's parser would cost more than a small one."""
    with _as_bad_image(data):
        try:
            return Image.frombytes(
                "RGB", (-(-size[1] // scale), -(-size[0] // scale)), data, "jpeg", "RGB", "", scale, 0
            )
        except ValueError:
            check(data)  # This raises an error that says what is wrong.
            raise


def measure(data: bytes, bands: tuple[int, ...]) -> Extent | None:
    """The values of a deep picture. None for any other."""
    with _as_bad_image(data):
        _, picture = _open(data, bands)
        return picture.with_bands(bands).extent() if isinstance(picture, Raster) and picture.is_deep else None


def samples_of(data: bytes) -> np.ndarray:
    """The file of one channel as [height, width]. It may be grey, or drawn in its colour."""
    with _as_bad_image(data):
        _, picture = _open(data)
        if isinstance(picture, Raster):
            return np.maximum.reduce([picture.planes[index] for index in picture.shown])
        return np.asarray(picture) if picture.mode == "L" else np.asarray(picture.convert("RGB")).max(axis=-1)


def _open(data: bytes, bands: tuple[int, ...] = ()) -> tuple[str, Image.Image | Raster]:
    """The format's name, and the picture: not yet decoded, if Pillow can give all that it holds."""
    if _TIFF.match(data):
        from resnet.images import tiff  # It is slow to import, and most sets have no TIFF.

        if raster := tiff.read(data, bands):
            return "TIFF", raster
    image = Image.open(io.BytesIO(data), formats=_heif_format() if _HEIF.match(data) else _available_formats())
    check_size(*image.size)
    if raster := deep.read(image, data):
        # Pillow decodes a whole PNG to look for EXIF data.
        may_turn = image.format != "PNG" or b"eXIf" in data or b"Raw profile" in data or b"Orientation" in data
        return str(image.format), dataclasses.replace(raster, orientation=_orientation(image, data) if may_turn else 1)
    return str(image.format), image


@contextlib.contextmanager
def _as_bad_image(data: bytes) -> Iterator[None]:
    if not data:
        raise BadImage("the image file is empty")
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"the image {TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        if _TIFF.match(data):
            raise BadImage("the TIFF is damaged, or its colours are of a rare kind; convert it to RGB") from None
        raise BadImage(f"not an image in a known format (it starts with {data[:12]!r})") from None
    except Exception as error:  # Decoders raise many kinds of error for a damaged file.
        raise BadImage(f"damaged image: {error}") from None


@functools.cache
def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _heif_format() -> list[str]:
    try:
        import_extra("pillow_heif", "heic").register_heif_opener()
    except UserError as error:
        raise NeedsSetting(f"the image is HEIC, and {error}") from None
    return ["HEIF"]


def _orientation(image: Image.Image, data: bytes) -> int:
    # A JPEG's header is read as on the fast path, so that the two cannot disagree.
    if header := jpeg.read_header(data):
        return header.orientation
    try:
        return image.getexif().get(jpeg.ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, struct.error):  # Viewers show a picture with damaged EXIF data as it is stored.
        return 1


def _turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(jpeg.TURNS[orientation].pillow) if orientation in jpeg.TURNS else image


def _chosen_bands(image: Image.Image, conversion: RgbConversion) -> Image.Image:
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Image.fromarray(to_rgb(Raster.of_colours(np.asarray(image), 8), conversion))


def _as_rgb(image: Image.Image, on_ambiguity: OnAmbiguity | None) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if on_ambiguity and image.mode == "RGBA" and seems_no_alpha(np.asarray(image.getchannel("A")), 255):
        on_ambiguity(Ambiguity.ALPHA)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
