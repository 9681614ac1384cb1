import contextlib
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from resnet.images import BadImage, decode
from resnet.images.jpeg import MAX_PIXELS, plain_jpeg_size
from resnet.prepare.shards import for_storage
from tests.data_support import encoded, picture
from tests.support import shared_data


def with_orientation(orientation, kind="JPEG", endian="<"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x0112] = orientation
    return picture(3, (40, 24), kind, exif=exif)


def distance(one, other):
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, int) - np.asarray(other, int)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation_is_applied_once(orientation, kind):
    data = with_orientation(orientation, kind) if kind != "TIFF" or 1 <= orientation <= 8 else picture(kind=kind)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    assert distance(decode(data), expected) == 0
    assert distance(decode(for_storage(data)[0]), expected) == 0


@pytest.mark.parametrize("endian", "<>")
def test_only_upright_rgb_or_grey_jpegs_are_plain(endian):
    assert plain_jpeg_size(with_orientation(1, endian=endian)) == (24, 40)
    assert plain_jpeg_size(with_orientation(3, endian=endian)) is None
    assert plain_jpeg_size(picture(progressive=True)) == (16, 24)
    assert plain_jpeg_size(encoded(Image.new("L", (5, 7)), "JPEG")) == (7, 5)
    assert plain_jpeg_size(encoded(Image.new("CMYK", (5, 7)), "JPEG")) is None
    assert plain_jpeg_size(picture(kind="PNG")) is None


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "shown"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 0x8080, "PNG", (128, 128, 128)),
        ("I;16", 0x4040, "TIFF", (64, 64, 64)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("RGBA", (255, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("1", 1, "TIFF", (255, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(mode, colour, kind, shown):
    assert distance(decode(encoded(Image.new(mode, (8, 8), colour), kind))[4, 4], shown) <= 1


def test_an_animation_gives_its_first_frame():
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert decode(encoded(first, "GIF", save_all=True, append_images=[second]))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_cut_file_is_refused(kind):
    data = picture(size=(200, 200), kind=kind)
    for read in (decode, for_storage):
        with pytest.raises(BadImage):
            read(data[: len(data) * 3 // 4])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_are_refused_without_decoding(side, monkeypatch):
    png, jpeg = bytearray(picture(kind="PNG")), bytearray(picture())
    struct.pack_into(">II", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    for data in (png, jpeg):
        with pytest.raises(BadImage, match=f"{MAX_PIXELS:,} pixels"):
            for_storage(bytes(data))


@given(st.integers(0, 700), st.binary(max_size=6), st.integers(0, 800))
def test_damage_gives_a_picture_or_bad_image(position, junk, length):
    data = with_orientation(1)
    data = (data[:position] + junk + data[position + len(junk) :])[: length if length < 400 else None]
    size = plain_jpeg_size(data)
    with contextlib.suppress(BadImage):
        assert size in (None, decode(data).shape[:2])


def test_plain_jpegs_are_stored_untouched_and_large_ones_shrunk():
    data = picture(size=(600, 300))
    assert for_storage(data)[:2] == for_storage(data, max_side=600)[:2] == (data, (300, 600))
    small, size, _ = for_storage(data, max_side=200)
    assert size == plain_jpeg_size(small) == (100, 200)
    assert distance(decode(small), decode(picture(size=(200, 100)))) < 3


def test_lossless_storage_keeps_every_pixel():
    data = picture(size=(200, 200), kind="TIFF")
    assert plain_jpeg_size(for_storage(data)[0]) == (200, 200)
    assert distance(decode(for_storage(data, lossless=True)[0]), decode(data)) == 0


def test_real_awkward_images():
    root = shared_data("awkward-images")
    paths = [path for path in root.glob("*/*.*") if path.name != "16bit.cropped.tif"]  # so dark that it needs a range
    stored = {path.name: decode(for_storage(path.read_bytes())[0]) for path in paths}
    assert len(stored) == 200
    for name, pixels in stored.items():
        if name.startswith(("Landscape", "Portrait")):
            assert distance(pixels[::8, ::8], stored[f"{name.split('_')[0]}_1.jpg"][::8, ::8]) < 8, name
        elif name.startswith("hopper") and "gray" not in name and "g4" not in name:
            assert distance(pixels, stored["hopper.png"]) < 13, name
        elif name.startswith("basi"):
            assert distance(pixels, stored[name.replace("basi", "basn")]) == 0, name
    assert distance(stored["pil_sample_cmyk.jpg"], stored["pil_sample_rgb.jpg"]) < 6
    assert (
        distance(
            stored["basn0g16.png"], np.asarray(Image.open(root / "pngsuite/basn0g16.png"))[..., None].repeat(3, 2) >> 8
        )
        < 1
    )
    for name in stored:
        if name.startswith("tb"):  # each has a transparent background
            assert stored[name][0, 0].tolist() == [255, 255, 255], name
