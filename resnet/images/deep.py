"""The samples of PNG, Netpbm and JPEG 2000 files of over 8 bits, of which Pillow keeps only the high byte in colour."""

import re
import struct

import numpy as np
from PIL import Image

from resnet.config.pictures import Range
from resnet.images.raster import Raster

_PNG_DEPTH = 24  # This is an offset in the file.
_PNG_CHUNK = struct.Struct(">I4s")
_NETPBM = re.compile(rb"P[56](?:(?:\s|#[^\r\n]*[\r\n])+(\d+)(?=[\s#])){3}\s")
_CODESTREAM, _CODESTREAM_DEPTH = b"\xff\x4f\xff\x51", 42


def read(image: Image.Image, data: bytes) -> Raster | None:
    """Return None for a picture that is not deep. `image` is opened, but need not be loaded."""
    if image.format == "PNG" and data[_PNG_DEPTH] == 16:
        import imagecodecs

        samples = imagecodecs.png_decode(data)
        return Raster.of_colours(samples, 16, _significant_range(data, samples))
    if image.format == "PPM" and (header := _NETPBM.match(data)) and int(header[1]) > 255:
        shape = image.height, image.width, len(image.getbands())
        samples = np.frombuffer(data, ">u2", int(np.prod(shape)), header.end()).reshape(shape)
        white = int(header[1])
        return Raster.of_colours(samples, white.bit_length(), (0.0, float(white)) if white < 65535 else None)
    if image.format == "JPEG2000" and (depth := data[data.index(_CODESTREAM) + _CODESTREAM_DEPTH]) > 7:
        import imagecodecs

        bits, is_signed = (depth & 0x7F) + 1, depth >> 7
        black = -(2.0 ** (bits - 1)) if is_signed else 0.0
        stated = (black, black + 2**bits - 1) if bits != 16 else None
        return Raster.of_colours(imagecodecs.jpeg2k_decode(data, planar=False), bits, stated)
    if image.mode.startswith(("I", "F")):
        return Raster.of_colours(np.asarray(image), 32)
    return None


def _significant_range(data: bytes, samples: np.ndarray) -> Range | None:
    """By the standard, samples fill 16 bits whatever sBIT says. Some writers leave them in the low bits."""
    colours = np.atleast_3d(samples)
    count = 3 if colours.shape[2] >= 3 else 1
    colours, bits = colours[..., :count], max(_png_chunk(data, b"sBIT")[:count], default=0)
    if not 0 < bits <= 16:
        return None
    if bits == 16 or colours.max() >> bits:
        return 0.0, 65535.0
    # A dark picture that follows the standard has nothing but rounding in its low bits.
    return (0.0, 2.0**bits - 1) if (colours % (1 << (16 - bits)) > 1).any() else None


def _png_chunk(data: bytes, name: bytes) -> bytes:
    """Return the chunk of this name if it stands before the pixels, and else nothing."""
    position = 8
    while True:
        length, found = _PNG_CHUNK.unpack_from(data, position)
        position += _PNG_CHUNK.size
        if found in (name, b"IDAT"):
            return data[position : position + length] if found == name else b""
        position += length + 4
