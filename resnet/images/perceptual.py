"""Telling copies of a picture: a perceptual hash proposes pairs, and a comparison of their pixels decides.

A hash is eight words of 32 bits, one for each way to mirror or turn the picture. Each bit is the sign of a random
projection of the picture's lowest frequencies, so the share of differing bits measures the angle between two pictures.
Records and model folders store hashes, so nothing that shapes them may change.
"""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from resnet import images
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.images.jpeg import plain_jpeg_size

WORDS = 8
HASHED_SIDE, COMPARED_SIDE, CLOSE_SIDE = 16, 128, 512
_BRIGHTNESS_FREQUENCIES, _COLOUR_FREQUENCIES = 8, 6  # JPEG keeps colour at half the resolution.
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)
# The limits between two copies. docs/splits.md tells how they were chosen.
_MOST_BRIGHTNESS, _MOST_COLOUR, _MOST_GRAIN = 1.7, 14, 1.05
_MOST_CLOSE_UP = 20


class Thumbnail(NamedTuple):
    pixels: np.ndarray  # They form a square, in RGB.
    size: tuple[int, int]  # These are the picture's shorter and longer side.


def thumbnail(data: bytes, side: int, conversion: RgbConversion = AS_FILES_SAY) -> Thumbnail:
    """Raises BadImage. The whole file is decoded, but a JPEG at a small scale, which costs far less."""
    if conversion.changes_jpegs or not (size := plain_jpeg_size(data)):
        return thumbnail_of(images.load(data, 512, conversion), side)
    scale = next(scale for scale in (8, 4, 2, 1) if min(size) >= scale * max(side, 24) or scale == 1)
    # The last row and column of a reduced JPEG are only partly filled.
    box = 0, 0, size[1] / scale, size[0] / scale
    small = images.reduced_jpeg(data, size, scale).resize((side, side), Image.Resampling.BILINEAR, box)
    return Thumbnail(_pixels(small), (min(size), max(size)))


def thumbnail_of(picture: Image.Image, side: int) -> Thumbnail:
    small = picture.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=4)
    return Thumbnail(_pixels(small), (min(picture.size), max(picture.size)))


def _pixels(small: Image.Image) -> np.ndarray:
    return np.frombuffer(small.tobytes(), np.uint8).reshape(*small.size, 3)


def perceptual_hashes(pixels: np.ndarray) -> np.ndarray:
    """Hash thumbnails of HASHED_SIDE. A picture of one colour gets 0, which matches nothing."""
    to_frequencies, to_bits = _projections()
    # A product for each picture is too small for the BLAS library to wake its threads.
    frequencies = pixels.reshape(len(pixels), 1, len(to_frequencies)).astype(np.float32) @ to_frequencies
    is_set = (frequencies @ to_bits > 0) & (np.abs(frequencies).max(axis=2, keepdims=True) > 1)
    return np.packbits(is_set[:, 0], axis=1).view("<u4")


def turns(square: np.ndarray) -> list[np.ndarray]:
    """The eight ways to mirror and turn the first two axes."""
    return [
        each[::down, ::across] for each in (square, square.swapaxes(0, 1)) for down in (1, -1) for across in (1, -1)
    ]


@functools.cache
def word_orders() -> np.ndarray:
    """Mirroring or turning a picture only reorders the words of its hash. Row `n` is the order that starts at `n`."""
    plain = turns(np.arange(4).reshape(2, 2))
    places = {each.tobytes(): place for place, each in enumerate(plain)}
    return np.array([[places[turns(each)[first].tobytes()] for each in plain] for first in range(WORDS)])


def are_copies(one: Thumbnail, other: Thumbnail) -> bool:
    """Whether two thumbnails of COMPARED_SIDE differ by no more than resizing, mirroring and JPEG explain."""
    import cv2  # It is slow to import, and many sets have no similar pictures.

    a, b = (each.astype(np.float32) @ _TO_YCBCR.T for each in _aligned(one.pixels, other.pixels))
    coarseness = COMPARED_SIDE / min(one.size[0], other.size[0])

    def blurred(pixels: np.ndarray, sigma: float) -> np.ndarray:
        return cv2.GaussianBlur(pixels, (0, 0), sigma * max(1, coarseness / 2))

    half_a, half_b = (cv2.resize(each, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for each in (a, b))
    # Resampling errs most at edges, so more is allowed there.
    edges = cv2.morphologyEx(blurred((half_a + half_b)[..., 0] / 2, 1), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    allowed = _MOST_BRIGHTNESS * (6 + (0.1 if one.size == other.size else 0.6) * edges)
    difference = half_a - half_b
    if (np.abs(blurred(difference[..., 0], 1)) > allowed).any():
        return False
    if np.abs(blurred(difference[..., 1:], 4)).max() > _MOST_COLOUR:
        return False
    return one.size != other.size or not _have_own_grain(a[..., 0], b[..., 0], max(1, coarseness / 2))


def agree_close_up(one: Thumbnail, other: Thumbnail) -> bool:
    """Compare pictures of one size in detail. Those of a fixed camera may differ only in a scratch or in noise."""
    import cv2

    a, b = _aligned(one.pixels, other.pixels)
    greys = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY).astype(np.float32) for each in (a, b)]
    if _have_own_grain(greys[0], greys[1], 1):
        return False
    a, b = (cv2.blur(each, (5, 5)) for each in (a, b))
    edges = cv2.morphologyEx(cv2.addWeighted(a, 0.5, b, 0.5, 0), cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
    edges = functools.reduce(cv2.max, cv2.split(edges))
    return bool(
        cv2.subtract(functools.reduce(cv2.max, cv2.split(cv2.absdiff(a, b))), edges // 4).max() <= _MOST_CLOSE_UP
    )


def _aligned(one: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    step = max(len(one) // 64, 1)
    own = one[::step, ::step].astype(np.int16)
    return one, np.ascontiguousarray(min(turns(other), key=lambda each: np.abs(each[::step, ::step] - own).sum()))


def _have_own_grain(one: np.ndarray, other: np.ndarray, sigma: float) -> bool:
    """Two shots of one scene each have a noise of their own, so their difference has more than either."""
    import cv2

    step = max(len(one) // 128, 1) | 1  # An odd step does not keep hitting one place in JPEG's blocks.
    a, b = ((each - cv2.GaussianBlur(each, (0, 0), sigma))[::step, ::step] for each in (one, other))
    both, *each = (np.median(np.abs(grain)) for grain in (a - b, a, b))
    return bool(both > _MOST_GRAIN * max(each) + 0.3)


@functools.cache
def _projections() -> tuple[np.ndarray, np.ndarray]:
    """These map pixels to frequencies, and those to bits. High frequencies are faint, so they gain weight."""
    waves, weights = [], []
    for channel, count in enumerate((_BRIGHTNESS_FREQUENCIES, _COLOUR_FREQUENCIES, _COLOUR_FREQUENCIES)):
        down, across = np.indices((count, count, 1))[:2]
        rows, columns = (np.cos(np.pi / HASHED_SIDE * each * (np.arange(HASHED_SIDE) + 0.5)) for each in (down, across))
        waves.append(np.einsum("ijy,ijx,c->yxcij", rows * np.hypot(down, across), columns, _TO_YCBCR[channel]))
        # NumPy's random numbers may change between its releases, so these come from a hash.
        random = np.frombuffer(hashlib.shake_256(bytes([channel])).digest(count * count * 32), np.int8) + 0.5
        square = random.reshape(count, count, 32)
        # The words are in the order of `turns`. Mirroring negates the odd frequencies.
        both = square, square.swapaxes(0, 1)
        weights.append(np.dstack([each * y**down * x**across for each in both for y in (1, -1) for x in (1, -1)]))
    to_frequencies = np.hstack([each.reshape(HASHED_SIDE**2 * 3, -1) for each in waves], dtype=np.float32)
    return to_frequencies, np.vstack([each.reshape(-1, 32 * WORDS) for each in weights], dtype=np.float32)
