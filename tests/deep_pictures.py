"""Files of more than 8 bits or three bands."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile

RAMP = np.linspace(0, 1, 48).reshape(6, 8)


def ramp(white, dtype=np.uint16, black=0):
    values = black + RAMP * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def filled(pixel, dtype=np.uint8):
    return np.full((6, 8, len(pixel)), pixel, dtype)


def tiff(samples, tags=(), **options):
    """`tags` are (code, type, values)."""
    extra = [(code, kind, 0 if kind == "s" else np.size(value), value) for code, kind, value in tags]
    tifffile.imwrite(file := io.BytesIO(), samples, extratags=extra, **options)
    return file.getvalue()


def bands_tiff(samples, **options):
    """As GDAL writes a file of many bands."""
    return tiff(samples, **{"photometric": "minisblack", "planarconfig": "contig", **options})


def png(samples, **chunks):
    data = bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    for name, content in chunks.items():
        chunk = name.encode() + content
        data = data[:33] + struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]
    return data


def retagged(data, name, value):
    with tifffile.TiffFile(file := io.BytesIO(data)) as opened:
        opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()
