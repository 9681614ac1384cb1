"""One file at a time: what its tags say about its samples is obeyed."""

import contextlib
import io
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from resnet import images
from resnet.config.pictures import AS_FILES_SAY, PictureSettings, RgbConversion
from resnet.errors import UserError
from resnet.images import BadImage, decode
from resnet.images.faults import Ambiguity, Ambiguous
from resnet.prepare.shards import for_storage
from tests.data_support import encoded, picture
from tests.deep_pictures import RAMP, bands_tiff, filled, png, ramp, retagged, tiff
from tests.support import shared_data

MAX, MIN, SMIN, SMAX, NODATA = 281, 280, 340, 341, 42113
INFRARED = filled((20, 50, 80, 15))
GDAL_BGR = "".join(
    f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
    for band, name in enumerate(("Blue", "Green", "Red"))
)


def read(data, **flags):
    ambiguities = []
    return decode(data, PictureSettings(**flags).conversion, ambiguities.append).astype(int), ambiguities


def refusal(data, conversion=AS_FILES_SAY):
    try:
        decode(data, conversion)
    except Ambiguous as error:
        return str(error)
    return ""


def packed_12_bits():
    rows = np.frombuffer(imagecodecs.packints_encode(ramp(4095), 12), np.uint8).reshape(6, 12)
    return retagged(retagged(tiff(rows, metadata=None), "ImageWidth", 8), "BitsPerSample", 12)


def pages(*arrays_and_options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for array, options in arrays_and_options:
            writer.write(array, metadata=None, **options)
    return file.getvalue()


RAMPS = {
    "16 bits": lambda: png(ramp(65535)),
    "16 bits in colour": lambda: png(np.dstack([ramp(65535)] * 3)),
    "sBIT, by the standard": lambda: png(ramp(4095) << 4, sBIT=b"\x0c"),
    "sBIT, in the low bits": lambda: png(ramp(1023), sBIT=b"\x0a"),
    "sBIT in colour": lambda: png(np.dstack([ramp(4095)] * 3), sBIT=b"\x0c" * 3),
    "BitsPerSample": packed_12_bits,
    "MaxSampleValue": lambda: tiff(ramp(16383), [(MAX, "H", 16383)]),
    "MinSampleValue": lambda: tiff(ramp(3000, black=1000), [(MIN, "H", 1000), (MAX, "H", 3000)]),
    "a tag for each band": lambda: tiff(np.dstack([ramp(4095)] * 3), [(MAX, "H", [4095] * 3)], photometric="rgb"),
    "a tag that the values refute": lambda: tiff(ramp(65535), [(MAX, "H", 255)]),
    "SMinSampleValue": lambda: tiff(ramp(40, "f4", -10), [(SMIN, "f", -10), (SMAX, "f", 40)]),
    "the widest floats as tags": lambda: tiff(ramp(1, "f4"), [(SMIN, "f", -3.4e38), (SMAX, "f", 3.4e38)]),
    "OME": lambda: tiff(ramp(4095), description='<OME><Pixels SignificantBits="12"/></OME>', metadata=None),
    "WhiteIsZero": lambda: tiff(255 - ramp(255, "u1"), photometric="miniswhite"),
    "WhiteIsZero, deep": lambda: tiff(4095 - ramp(4095), [(MAX, "H", 4095)], photometric="miniswhite"),
    "WhiteIsZero, float": lambda: tiff(1 - ramp(1, "f4"), photometric="miniswhite"),
    "int8": lambda: tiff(ramp(127, "i1", -128)),
    "int16": lambda: tiff(ramp(32767, "i2", -32768)),
    "int32 of Pillow": lambda: encoded(Image.fromarray(ramp(65535, "i4")), "TIFF"),
    "float16": lambda: tiff(ramp(1, "f2")),
    "float64 to 255": lambda: tiff(ramp(255, "f8")),
    "float from -1": lambda: tiff(ramp(1, "f4", -1)),
    "float in colour": lambda: tiff(np.dstack([ramp(1, "f4")] * 3), photometric="rgb"),
    "big-endian BigTIFF": lambda: tiff(ramp(65535), byteorder=">", bigtiff=True),
    "tiles, LZW and a predictor": lambda: tiff(ramp(65535), tile=(16, 16), compression="lzw", predictor=True),
    "a float predictor": lambda: tiff(ramp(1, "f4"), compression="zstd", predictor=True),
    "a preview first": lambda: pages((np.zeros((3, 4), "u1"), {"subfiletype": 1}), (ramp(65535), {})),
    "Netpbm": lambda: b"P6 8 6 # 5\n1023\n" + np.dstack([ramp(1023)] * 3).astype(">u2").tobytes(),
    "JPEG 2000": lambda: imagecodecs.jpeg2k_encode(np.dstack([ramp(4095)] * 3), level=0, bitspersample=12),
}


@pytest.mark.parametrize("kind", RAMPS)
def test_a_ramp_goes_from_black_to_white(kind):
    pixels, ambiguities = read(RAMPS[kind]())
    assert np.abs(pixels - RAMP[..., None] * 255).max() <= 1
    assert ambiguities == []


def test_a_dark_picture_alone_needs_a_range():
    for data in (png(ramp(4095)), png(ramp(255) << 4, sBIT=b"\x0c")):
        assert "give the true --pixel_range" in refusal(data)
        assert read(data, pixel_range="12bit")[0].max() >= 254
        assert read(data, pixel_range="16bit")[0].max() == 16
    assert read(png(ramp(4095)), pixel_range="0,255")[1] == [Ambiguity.CLIPPED]


@pytest.mark.parametrize(
    ("data", "white", "outcome"),
    [
        (png(ramp(3000)), 65535, "12 bits among 16"),
        (png(ramp(1000)), 16383, "12 bits among 16"),
        (png(ramp(20000).clip(0, 16383)), 65535, "12 bits among 16"),
        (png(ramp(300).clip(0, 255)), 4095, "12 bits among 16"),
        (tiff(ramp(1, "f4")), 255, "12 bits among 16"),
        (png(ramp(65535)), 4095, "wider --pixel_range"),
        (png(ramp(0)), 65535, 0),
        (png(ramp(6425)), 65535, 25),
        (png(ramp(193)), 4095, 12),
        (png(ramp(4095), sBIT=b"\x0c"), 65535, 255),
        (tiff(ramp(819), [(MAX, "H", 4095)]), 65535, 51),
        (RAMPS["Netpbm"](), 4095, 255),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_picture_of_another_depth_than_its_set_goes_by_its_tags_or_is_refused(data, white, outcome):
    of_set = RgbConversion(ranges=(("uint16", (0, white)), ("float", (0, white))))
    if isinstance(outcome, str):
        assert outcome in refusal(data, of_set)
    else:
        assert decode(data, of_set).max() == outcome


@pytest.mark.parametrize("odd", [1.02, 900, -0.03, np.nan, np.inf, -3.4e38, -9999])
def test_one_odd_float_changes_no_other_pixel(odd):
    values = np.full((6, 8), 0.5, "f4")
    values[0, 0] = odd
    pixels, _ = read(tiff(values))
    assert (pixels[1:] == 128).all()
    assert pixels[0, 0, 0] == (255 if 1 < odd < np.inf else 0)


@pytest.mark.parametrize(
    ("dtype", "white", "nodata"), [("f4", 1, "9999.9"), ("u2", 65535, "65535"), ("u1", 255, "255")]
)
def test_nodata_is_black(dtype, white, nodata):
    values = np.full((6, 8), white / 5, dtype)
    values[:4] = float(nodata)
    assert read(tiff(values, [(NODATA, "s", nodata)]))[0][:, 0, 0].tolist() == [0] * 4 + [51] * 2


def test_a_mask_page_marks_what_is_data():
    data = pages((filled((9, 9, 9)), {}), (RAMP > 0.5, {"subfiletype": 4, "photometric": "mask"}))
    assert read(data)[0][:, 0, 0].tolist() == [0, 0, 0, 9, 9, 9]


def rgb(samples, extra, **options):
    return tiff(samples, photometric="rgb", extrasamples=extra, **options)


def palette(step):
    return tiff(np.ones((6, 8), "u1"), colormap=np.tile(np.array([[20], [50], [80]], "u2") * step, 256))


@pytest.mark.parametrize(
    ("data", "shown", "ambiguities"),
    [
        (rgb(INFRARED, ["unspecified"]), (20, 50, 80), []),
        (rgb(INFRARED.astype("u2") * 257, ["unspecified"]), (20, 50, 80), []),
        (rgb(np.moveaxis(INFRARED, 2, 0), ["unspecified"], planarconfig="separate"), (20, 50, 80), []),
        (bands_tiff(INFRARED), (20, 50, 80), [Ambiguity.BANDS]),
        (bands_tiff(INFRARED[..., :3]), (20, 50, 80), []),
        (bands_tiff(INFRARED[..., :2]), (20, 20, 20), [Ambiguity.BANDS]),
        (bands_tiff(INFRARED[..., :3], tags=[(42112, "s", GDAL_BGR)]), (80, 50, 20), []),
        (rgb(INFRARED, ["unassalpha"]), (241, 243, 245), [Ambiguity.ALPHA]),
        (png(INFRARED), (241, 243, 245), [Ambiguity.ALPHA]),
        (rgb(filled((20, 50, 80, 102)), ["assocalpha"]), (173, 203, 233), [Ambiguity.ALPHA]),
        (rgb(filled((20, 50, 80, 255)), ["unassalpha"]), (20, 50, 80), []),
        (rgb(filled((20, 50, 80, 255, 0)), ["unspecified", "unassalpha"]), (255, 255, 255), []),
        (rgb(filled((0.2, 0.4, 1, 1), "f4"), ["assocalpha"]), (51, 102, 255), []),
        (rgb(filled((819, 0, 0, 4095), "u2"), ["unassalpha"], tags=[(MAX, "H", 4095)]), (51, 0, 0), []),
        (bands_tiff(filled((9, 0)), extrasamples=["unassalpha"]), (255, 255, 255), []),
        (tiff(filled((255, 50, 80)), [(NODATA, "s", "255")]), (255, 50, 80), []),
        (palette(257), (20, 50, 80), []),
        (palette(1), (20, 50, 80), []),
        (tiff(filled((0, 255, 255, 0)), photometric="separated"), (255, 0, 0), []),
        (tiff(filled((0, 65535, 65535, 0), "u2"), photometric="separated"), (255, 0, 0), []),
        (tiff(filled((200, 50, 80)), compression="jpeg"), (200, 50, 80), []),
        (tiff(filled((76, 85, 255)), photometric="ycbcr", subsampling=(1, 1)), (254, 0, 0), []),
        (tiff(filled((76, 85, 255)), photometric="ycbcr", subsampling=(1, 1), compression="lzw"), (254, 0, 0), []),
        (tiff(filled((128, 0, 0)), photometric="cielab"), (119, 119, 119), []),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bands_alpha_and_colours(data, shown, ambiguities):
    if ambiguities and not data.startswith(b"\x89PNG"):  # a PNG's fourth band is alpha by its standard
        assert ambiguities[0].value in refusal(data)
    else:
        pixels, found = read(data)
        assert np.abs(pixels - shown).max() <= 1
        assert found == ambiguities
    confirmed, found = read(data, bands="rgba")
    assert np.abs(confirmed - shown).max() <= 1
    assert found == []


def test_infrared_that_saturates_is_told_from_the_soft_edge_of_a_mask():
    samples = np.full((40, 40, 4), 255, "u1")
    samples[:10, :, 3], samples[10:12, :, 3] = 0, 128
    assert not refusal(rgb(samples, ["unassalpha"]))
    samples[:20, :, 3] = 128
    assert "--bands=1,2,3" in refusal(rgb(samples, ["unassalpha"]))


MANY = np.broadcast_to(np.arange(1, 14, dtype="u1"), (40, 50, 13))


@pytest.mark.parametrize(
    "data",
    [
        bands_tiff(MANY),
        bands_tiff(np.moveaxis(MANY, 2, 0), planarconfig="separate", compression="zlib"),
        tiff(np.moveaxis(MANY, 2, 0), imagej=True),
        tiff(np.moveaxis(MANY, 2, 0), ome=True),
        tiff(MANY),
    ],
    ids=["interleaved", "planar", "ImageJ", "OME", "a page for each row"],
)
def test_bands_picks_three_of_many_or_one(data):
    assert "with --bands" in refusal(data)
    for bands, shown in (("13,3,2", (13, 3, 2)), (8, (8, 8, 8))):
        pixels, ambiguities = read(data, bands=bands)
        assert (pixels.shape, ambiguities) == ((40, 50, 3), [])
        assert (pixels == shown).all()
    with pytest.raises(BadImage, match="13 band.*--bands=14"):
        read(data, bands=14)


def test_named_bands_are_no_alpha_and_hold_for_every_format():
    for data in (rgb(INFRARED, ["unassalpha"]), png(INFRARED)):
        assert read(data, bands="1,2,3")[0][0, 0].tolist() == [20, 50, 80]
        assert read(data, bands="4,1,2")[0][0, 0].tolist() == [15, 20, 50]
    assert read(png(ramp(255, "u1")), bands="1,2,3")[0].max() == 255
    stored, *_ = for_storage(picture(), conversion=PictureSettings(bands="3,2,1").conversion)
    np.testing.assert_array_equal(decode(stored), decode(picture())[..., ::-1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_pictures_are_turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = ImageOps.exif_transpose(
        Image.open(io.BytesIO(encoded(Image.fromarray(ramp(255, "u1")), "PNG", exif=exif)))
    )
    deep = ramp(255) * 257
    for data in (tiff(deep, [(274, "H", orientation)]), png(deep, eXIf=exif.tobytes()[6:])):
        np.testing.assert_array_equal(decode(data)[..., 0], expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tiff(ramp(1, "f4").astype("c8")), "complex"),
        (retagged(tiff(ramp(9)), "PhotometricInterpretation", 32803), "CFA"),
        (tiff(filled((1, 2, 3, 4)), [(332, "H", 2)], photometric="separated"), "inks"),
        (retagged(tiff(ramp(9)), "ImageLength", 2**31), "limit of 120,000,000 pixels"),
        (retagged(retagged(bands_tiff(MANY.astype("f8")), "ImageLength", 9000), "ImageWidth", 9000), "2 GiB"),
        (retagged(tiff(ramp(9), compression="zlib"), "ImageLength", 60), "cut short"),
        (tiff(ramp(9), compression="lzw")[:-9], "cut short"),
        (tiff(ramp(9))[:-9], "damaged"),
        (png(ramp(65535))[:-40], "damaged"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_cannot_be_shown_is_refused(data, message):
    for use in (decode, images.check):
        with pytest.raises(BadImage, match=message):
            use(data)


@given(st.sampled_from(sorted(RAMPS)), st.integers(0, 300), st.binary(min_size=1, max_size=1))
def test_damage_gives_a_picture_or_bad_image(kind, position, junk):
    data = bytes(RAMPS[kind]())
    with contextlib.suppress(BadImage):
        pixels = decode(data[:position] + junk + data[position + 1 :])
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_real_files_agree_with_pillow():
    root = shared_data("awkward-images")
    paths = [*root.glob("*/*.tif*"), *root.glob("pngsuite/bas*16.png")]
    assert len(paths) == 18
    for path in paths:
        image = Image.open(path)
        image = Image.fromarray((np.asarray(image) >> 8).astype("u1")) if image.mode == "I;16" else image
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        assert np.abs(read(path.read_bytes(), pixel_range="16bit")[0] - np.asarray(expected)[..., :3]).max() <= 2, (
            path.name
        )


def test_heic_is_read_upright_or_names_its_extra(monkeypatch):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[274] = 6
    data, expected = (picture(1, (64, 32), kind, exif=exif.tobytes(), quality=95) for kind in ("HEIF", "JPEG"))
    assert decode(data).shape == (64, 32, 3)
    assert np.abs(read(data)[0] - decode(expected)).mean() < 3

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadImage, match=r"HEIC.*pip install '.\[heic\]'"):
        decode(data)
    assert decode(picture(kind="AVIF")).shape == (16, 24, 3)


@pytest.mark.parametrize("text", ["0,4095", "0, 4095.0", "0-4095", "0:4095", "12bit", "12 Bits", [0, 4095]])
def test_spellings_of_a_range(text):
    assert PictureSettings(pixel_range=text).pixel_range == "0,4095"


@given(st.floats(-1e20, 1e20), st.floats(-1e20, 1e20))
def test_a_range_survives_as_a_flag(black, white):
    if black < white:
        assert PictureSettings(pixel_range=f"{black},{white}").conversion.range_of("float") == (black, white)


@pytest.mark.parametrize("flag", ["bands=0,1,2", "bands=1,2", "bands=rgb", "pixel_range=12", "pixel_range=5,nan"])
def test_bad_flags_are_refused(flag):
    with pytest.raises(UserError, match=f"--{flag}: (use|count)"):
        PictureSettings(**dict([flag.split("=")]))
