"""Which way up a picture is shown.

An exported SavedModel cannot call Python, so `export/graph_decoding.py` reads the tag in TensorFlow's ops.
It takes its constants and turns from here.
"""

import struct
from typing import NamedTuple

from PIL.Image import Transpose

JPEG_MARKER = 0xE1
JPEG_PREFIX = b"Exif\0\0"  # It stands between the segment's length and its TIFF structure.
ORIENTATION_TAG = 0x0112
SHORT = 3  # TIFF's type for a 16-bit value has this number.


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
