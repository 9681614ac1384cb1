"""A JPEG's header, and the EXIF tag that says which way up a picture is shown.

The header is read for every training sample, where Pillow's parser would cost ten times as much. An exported SavedModel
cannot call Python, so `export/graph_decoding.py` reads it in TensorFlow's ops, with the constants and turns from here.
"""

import struct
from typing import NamedTuple

from PIL.Image import Transpose

JPEG_MARKER = 0xE1
JPEG_PREFIX = b"Exif\0\0"  # It stands between the segment's length and its TIFF structure.
ORIENTATION_TAG = 0x0112
SHORT = 3  # TIFF's type for a 16-bit value has this number.
MAX_PIXELS = 120_000_000

START_OF_SCAN = 0xDA
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # They start baseline, extended and progressive frames.
_FRAME = struct.Struct(">BHHB")


class Turn(NamedTuple):
    """Three steps in this order, and the one of Pillow that equals them."""

    transpose: bool
    flip_vertical: bool
    flip_horizontal: bool
    pillow: Transpose


# What makes a picture of each orientation upright.
TURNS = {
    2: Turn(False, False, True, Transpose.FLIP_LEFT_RIGHT),
    3: Turn(False, True, True, Transpose.ROTATE_180),
    4: Turn(False, True, False, Transpose.FLIP_TOP_BOTTOM),
    5: Turn(True, False, False, Transpose.TRANSPOSE),
    6: Turn(True, False, True, Transpose.ROTATE_270),
    7: Turn(True, True, True, Transpose.TRANSVERSE),
    8: Turn(True, True, False, Transpose.ROTATE_90),
}


def read_orientation(data: bytes, tiff: int) -> int:
    """`tiff` is where the TIFF structure starts. Viewers show a picture with damaged EXIF data as it is stored."""
    order = "<" if data.startswith(b"II", tiff) else ">"
    try:
        directory = tiff + struct.unpack_from(order + "I", data, tiff + 4)[0]
        (entries,) = struct.unpack_from(order + "H", data, directory)
        table = data[directory + 2 : directory + 2 + 12 * entries]
        for tag, kind, value in struct.iter_unpack(order + "HH4x4s", table):
            if tag == ORIENTATION_TAG:
                (number,) = struct.unpack_from(order + ("H" if kind == SHORT else "I"), value)
                return int(number) if number in TURNS else 1
    except struct.error:
        pass
    return 1


class Header(NamedTuple):
    bits: int
    height: int
    width: int
    channels: int
    orientation: int  # As in EXIF, 1 is upright.


def plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return (height, width) if any JPEG decoder gives the right upright picture, else None."""
    header = read_header(data)
    if header is None or header.bits != 8 or header.channels not in (1, 3) or header.orientation != 1:
        return None
    return (header.height, header.width) if 0 < header.height * header.width <= MAX_PIXELS else None


def read_header(data: bytes) -> Header | None:
    """Return None for what is not a well-formed JPEG of a common kind."""
    if not data.startswith(b"\xff\xd8"):
        return None
    frame = orientation = None
    position = 2
    try:
        while data[position] == 0xFF:
            marker = data[position + 1]
            if marker == START_OF_SCAN:
                return Header(*frame, orientation or 1) if frame else None  # type: ignore[call-arg]
            if marker == 0xFF:  # This byte is padding.
                position += 1
                continue
            if marker in _HUFFMAN_FRAMES:
                frame = _FRAME.unpack_from(data, position + 4)
            elif marker == JPEG_MARKER and orientation is None and data.startswith(JPEG_PREFIX, position + 4):
                orientation = read_orientation(data, position + 10)
            position += 2 + (data[position + 2] << 8 | data[position + 3])
    except (IndexError, struct.error):
        pass
    return None
