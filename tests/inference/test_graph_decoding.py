"""The SavedModel's decoder shows a file as `predict` does, or refuses it."""

import functools
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from resnet import images
from resnet.config.pictures import AS_FILES_SAY, RGBA, RgbConversion
from resnet.export.graph_decoding import decode_upright
from tests.data_support import encoded
from tests.deep_pictures import png, ramp, tiff
from tests.support import shared_data

PIXELS = np.random.default_rng(0).integers(0, 256, (14, 19, 4), np.uint8)
CLEAR, SOLID = Image.fromarray(PIXELS), Image.fromarray(PIXELS[..., :3])
DEEP = PIXELS.astype("u2") * 257
CONVERSIONS = [
    AS_FILES_SAY,
    RgbConversion(RGBA, (("uint16", (0, 4095)),)),
    RgbConversion((3, 1, 1), (("uint16", (0, 65535)),)),
    RgbConversion((1, 2, 3), (("any", (100, 3000)),)),
    RgbConversion((), (("any", (0, 4095)),)),
]


@functools.cache
def graph(conversion):
    return tf.function(lambda data: decode_upright(data, conversion), [tf.TensorSpec([], tf.string)], autograph=False)


def compared(data, conversion=AS_FILES_SAY):
    """The graph's reason for refusing the file, or None once its pixels have proved to be `predict`'s."""
    try:
        found = graph(conversion)(data).numpy()
    except tf.errors.InvalidArgumentError as error:
        return error.message
    np.testing.assert_allclose(found.astype(int), images.decode(data, conversion), atol=1)
    return None


def exif(orientation, byte_order="<"):
    tags = Image.Exif()
    tags.endian, tags[0x010F], tags[0x0112] = byte_order, "a maker", orientation
    return tags.tobytes()


def with_text(key, text, **options):
    (info := PngImagePlugin.PngInfo()).add_itxt(key, text, **options)
    return encoded(SOLID, "PNG", pnginfo=info)


def exif_last(data):
    chunk = b"eXIf" + exif(6)[6:]
    return data[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[-12:]


def animated(image, kind, **options):
    return encoded(image, kind, save_all=True, append_images=[image.rotate(90)], **options)


def bmp(masks, bits=32):
    rows = np.ascontiguousarray(PIXELS[:, :18, : bits // 8]).tobytes()
    header = struct.pack("<IiiHHI20x4I52x", 108, 18, 14, 1, bits, 3, *masks)
    return struct.pack("<2sI4xI", b"BM", 122 + len(rows), 122) + header + rows


def patched(data, start, content):
    return data[:start] + content + data[start + len(content) :]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "deep PNG"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_every_orientation_is_applied(kind, byte_order):
    for orientation in range(10):
        tags = exif(orientation, byte_order)
        data = png(DEEP, eXIf=tags[6:]) if kind == "deep PNG" else encoded(SOLID, kind, exif=tags)
        assert compared(data) is None
        assert images.decode(data).shape[0] == (19 if 5 <= orientation <= 8 else 14)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tags", [b"", b"MM", b"II*\0\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff"])
def test_damaged_exif_is_passed_over(tags):
    for kind in ("JPEG", "PNG", "WEBP"):
        assert compared(encoded(SOLID, kind, exif=b"Exif\0\0" + tags)) is None


ACCEPTED = {
    **{f"PNG {mode}": encoded(CLEAR.convert(mode), "PNG") for mode in ("RGBA", "LA", "P", "L", "1")},
    **{f"JPEG {mode}": encoded(SOLID.convert(mode), "JPEG") for mode in ("L", "CMYK")},
    **{f"{kind} {each.mode}": encoded(each, kind) for kind in ("WEBP", "BMP", "GIF") for each in (SOLID, CLEAR)},
    **{f"{kind} {each.mode}, animated": animated(each, kind) for kind in ("WEBP", "PNG") for each in (SOLID, CLEAR)},
    "PNG with a clear colour": encoded(SOLID, "PNG", transparency=SOLID.getpixel((0, 0))),
    "PNG with a clear grey": encoded(SOLID.convert("L"), "PNG", transparency=SOLID.convert("L").getpixel((0, 0))),
    "PNG with a clear black": encoded(SOLID.convert("1"), "PNG", transparency=0),
    "PNG with a clear entry": encoded(SOLID.quantize(4), "PNG", transparency=2),
    "PNG with EXIF at its end": exif_last(encoded(SOLID, "PNG")),
    "PNG with XMP": with_text("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>"),
    "PNG of 16 bits with alpha": png(DEEP),
    "PNG of 16 bits, grey with alpha": png(DEEP[..., 2:]),
    "PNG of 16 bits, all clear": png(DEEP * np.array([1, 1, 1, 0], "u2")),
    "PNG of 12 bits that fill 16": png(DEEP[..., :3], sBIT=b"\x0c" * 3),
    "WEBP with XMP": encoded(SOLID, "WEBP", xmp=b'<a tiff:Orientation="8"/>'),
    "WEBP with XMP and EXIF": encoded(SOLID, "WEBP", xmp=b'<a tiff:Orientation="8"/>', exif=exif(1)),
    "WEBP, animated and turned": animated(SOLID, "WEBP", exif=exif(6)),
    "GIF with a clear entry": encoded(SOLID.quantize(4), "GIF", transparency=2, comment="x" * 600),
    "GIF, animated and clear": animated(SOLID.quantize(9), "GIF", transparency=0, loop=0),
    "GIF with its own palette": encoded(SOLID.quantize(4), "GIF", transparency=3, include_color_table=True),
    "GIF in grey": encoded(SOLID.convert("L"), "GIF", transparency=int(SOLID.convert("L").getpixel((0, 0)))),
    "BMP with alpha": bmp((0xFF0000, 0xFF00, 0xFF, 0xFF000000)),
    "BMP with masks": bmp((0xFF0000, 0xFF00, 0xFF, 0)),
}
REFUSED = {
    "not a JPEG, PNG": [b"", tiff(PIXELS[..., :3]), bytes(imagecodecs.jpegxl_encode(PIXELS))],
    "packed colours": [
        encoded(SOLID.quantize(), "BMP"),
        bmp((0xFF, 0xFF00, 0xFF0000, 0xFF000000)),
        bmp((0xF800, 0x7E0, 0x1F, 0), 16),
    ],
    "does not fill": [patched(ACCEPTED["GIF RGB"], 6, b"\x20")],
    "CMYK of a rare kind": [ACCEPTED["JPEG CMYK"].replace(b"Adobe", b"Other")],
    "hide an orientation": [
        with_text("XML:com.adobe.xmp", "<tiff:Orientation>6</tiff:Orientation>", zip=True),
        with_text("Raw profile type exif", f"\nexif\n40\n{exif(6).hex()}"),
    ],
    "12 bits among 16": [png(DEEP[..., :3] >> 4), png(DEEP[..., 0] >> 2), png(ramp(9000), sBIT=b"\x0e")],
}
OTHERS = [png(DEEP >> 4), png(ramp(31000, black=30000)), png(ramp(900), sBIT=b"\x0c"), png(ramp(900), sBIT=b"\x0a")]


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_usual_file_comes_out_as_in_predict(name):
    assert compared(ACCEPTED[name]) is None


@pytest.mark.parametrize("reason", REFUSED)
def test_a_file_that_would_differ_is_refused(reason):
    for data in REFUSED[reason]:
        assert reason in compared(data)


@pytest.mark.parametrize("conversion", CONVERSIONS, ids=RgbConversion.flags)
def test_whatever_is_accepted_agrees_under_any_bands_and_range(conversion):
    files = [*ACCEPTED.values(), *REFUSED["12 bits among 16"], *OTHERS]
    assert sum(compared(data, conversion) is None for data in files) > 0.6 * len(files)


def test_real_awkward_files_agree():
    paths = [path for path in sorted(shared_data("awkward-images").glob("*/*.*")) if ".tif" not in path.name]
    assert [path.name for path in paths if compared(path.read_bytes())] == ["hopper_rle8.bmp"]
