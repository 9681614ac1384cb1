"""A JPEG's header. It is read for every training sample, where Pillow's parser would cost ten times as much."""

import struct
from typing import NamedTuple

from resnet.images import exif

MAX_PIXELS = 120_000_000

START_OF_SCAN = 0xDA
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # They start baseline, extended and progressive frames.
_FRAME = struct.Struct(">BHHB")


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
            if marker == 0xFF:  # padding
                position += 1
                continue
            if marker in _HUFFMAN_FRAMES:
                frame = _FRAME.unpack_from(data, position + 4)
            elif marker == exif.JPEG_MARKER and orientation is None and data.startswith(exif.JPEG_PREFIX, position + 4):
                orientation = exif.read_orientation(data, position + 10)
            position += 2 + (data[position + 2] << 8 | data[position + 3])
    except (IndexError, struct.error):
        pass
    return None
