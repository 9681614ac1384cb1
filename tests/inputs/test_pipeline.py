import colorsys
import contextlib
import io
import itertools

import numpy as np
import pytest
from PIL import Image

from resnet import UserError
from resnet.comm.world import World
from resnet.config.inputs import AugmentSettings, InputConfig
from resnet.config.model import ModelSpec
from resnet.config.pictures import AS_FILES_SAY
from resnet.inputs.pipeline import Sampler, create_loader, evaluation_batches, preview
from resnet.inputs.sampling import records_at
from resnet.parts.augmentations.color_jitter import colour_matrix, recolour
from resnet.parts.augmentations.rotate import rotate
from resnet.records import Record

PLAIN = {"random_crop": False, "flip_horizontal": False, "rotate": False, "color_jitter": False}


def config(seed=0, **settings):
    return InputConfig.of(AugmentSettings(**settings), seed, threads=2)


def encode(pixels, kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, kind, quality=95)
    return file.getvalue()


def noise(seed, size=(40, 50)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3))


class Numbered:
    """Record n has class n. It notes which records were read."""

    pending_conversion = AS_FILES_SAY

    def __init__(self, images):
        self.images, self.class_num, self.reads = images, len(images), set()

    def __len__(self):
        return len(self.images)

    def read(self, number):
        self.reads.add(number)
        return Record(image=self.images[number], indices=np.array([number]), values=np.ones(1), name="")

    def locate(self, number):
        return f"record {number}"


def take(dataset, sampler, count, device=None):
    with contextlib.closing(create_loader(dataset, config(3, image_size=16), sampler, device)) as batches:
        return list(itertools.islice(batches, count))


def joined(batches, part):
    return np.concatenate([getattr(batch, part) for batch in batches])


def test_three_ranks_together_see_what_one_sees_from_any_start():
    dataset = Numbered([encode(noise(n), "PNG" if n % 5 == 0 else "JPEG") for n in range(100)])
    alone = take(dataset, Sampler(0, 12), 10)
    assert sorted(joined(alone, "records")[:100]) == list(range(100))
    np.testing.assert_array_equal(joined(alone, "labels").argmax(1), joined(alone, "records"))
    ranks = [take(dataset, Sampler(36, 4, rank, 3), 7) for rank in range(3)]
    in_turn = [batch for step in zip(*ranks, strict=True) for batch in step]
    np.testing.assert_array_equal(joined(in_turn, "images"), joined(alone, "images")[36:])


def test_a_long_stream_follows_the_sample_order():
    sampler = Sampler(5, 2, rank=1, ranks=3)
    batches = take(Numbered([encode(noise(0))] * 90), sampler, 100)
    positions = np.concatenate([sampler.positions(number) for number in range(100)])
    np.testing.assert_array_equal(joined(batches, "records"), records_at(positions, 90, 3))


def test_a_rank_reads_only_its_own_records():
    dataset = Numbered([encode(noise(0))] * 3000)
    take(dataset, Sampler(0, 4, rank=1, ranks=3), 2)
    own = np.concatenate([Sampler(0, 4, 1, 3).positions(number) for number in range(50)])
    assert len(dataset.reads) >= 8
    assert dataset.reads <= set(records_at(own, 3000, 3))


def with_bad_pictures():
    images = [encode(noise(n, (200, 200))) for n in range(9)]
    images[1] = images[1][: len(images[1]) // 2]
    images[4] = b""
    images[6] = encode(noise(6), "GIF")
    images[7] = images[7].replace(b"\xff\xda\x00\x0c\x03", b"\xff\xda\x00\x0c\x09")  # fails only in the decoder
    return Numbered(images)


@pytest.mark.parametrize("device", [None, "/CPU:0"])
def test_bad_pictures_are_named_and_replaced_alike_on_any_rank(device):
    batches = take(with_bad_pictures(), Sampler(0, 2), 9, device)
    assert {record for batch in batches for record in batch.bad} == {1, 4, 7}
    assert set(joined(batches, "records")) == {0, 2, 3, 5, 6, 8}
    np.testing.assert_array_equal(
        joined(batches, "images"), joined(take(with_bad_pictures(), Sampler(0, 6), 3), "images")
    )


def test_evaluation_leaves_bad_pictures_out():
    batches = list(evaluation_batches(with_bad_pictures(), World(), ModelSpec(class_num=9, image_size=16), 1))
    assert joined(batches, "records").tolist() == [0, 2, 3, 5, 6, 8]
    assert joined(batches, "images").shape == (6, 16, 16, 3)


def test_nothing_readable_is_an_error_not_a_hang():
    with pytest.raises(UserError, match="resnet data verify"):
        take(Numbered([b"not a picture"] * 5), Sampler(0, 2), 1)


def test_quarter_turns_are_the_four_rotations():
    pixels = noise(0, (16, 16))
    images, _ = preview(Numbered([encode(pixels, "PNG")]), 40, config(image_size=16, quarter_turns=True, **PLAIN))
    assert {image.tobytes() for image in images} == {np.rot90(pixels, k).astype(np.uint8).tobytes() for k in range(4)}


def test_a_large_picture_decoded_smaller_shows_the_same_crop():
    rows, columns = np.mgrid[:1000, :1300]
    pixels = np.stack([rows / 4, columns / 6, rows * 0 + 99], axis=2)
    settings = config(image_size=32, crop_min_area=0.05, color_jitter=False)
    jpeg, png = (preview(Numbered([encode(pixels, kind)]), 12, settings)[0].astype(int) for kind in ("JPEG", "PNG"))
    assert np.abs(jpeg - png).max() <= 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("side", [24, 40, 72, 160])
def test_evaluation_smooths_a_picture_as_training_does(kind, side):
    grey = np.repeat(noise(0, (side, side))[..., :1], 3, axis=2)
    dataset = Numbered([encode(grey, kind)])
    [trained], _ = preview(dataset, 1, config(image_size=16, **PLAIN))
    [batch] = evaluation_batches(dataset, World(), ModelSpec(class_num=1, image_size=16, eval_crop=1), 1)
    assert np.abs(batch.images[0].astype(int) - trained).mean() < 3


@pytest.mark.parametrize("degrees", [-45, 10, 30])
def test_rotation_agrees_with_pillow(degrees):
    pixels = noise(0, (32, 32)).astype(np.uint8)
    turned = rotate(pixels, np.radians(degrees))
    assert (turned == np.array(Image.fromarray(pixels).rotate(degrees))).mean() > 0.95


def test_colour_jitter_keeps_pixels_in_their_range_and_follows_its_formula():
    pixels = noise(0, (8, 8)).astype(np.uint8)
    grey = pixels @ [0.299, 0.587, 0.114]
    paler = (pixels + grey[..., None]) / 2 + 20
    expected = np.clip((paler - paler.mean((0, 1))) * 1.4 + paler.mean((0, 1)), 0, 255)
    np.testing.assert_allclose(recolour(pixels, 20.0, colour_matrix(0.5, 0), 1.4), expected, atol=0.75)


def test_the_hue_turns_by_about_the_amount_asked():
    turn = colour_matrix(1, 0.2)
    colours = np.array([colorsys.hsv_to_rgb(hue, 0.4, 0.6) for hue in np.arange(12) / 12])
    shifts = [
        (colorsys.rgb_to_hsv(*rgb)[0] - hue) % 1 for rgb, hue in zip(colours @ turn, np.arange(12) / 12, strict=True)
    ]
    assert shifts == pytest.approx([0.2] * 12, abs=0.07)


def test_pictures_of_extreme_shapes_share_a_batch():
    shapes = {(1, 1): "JPEG", (1, 60_000): "JPEG", (33, 35): "JPEG", (200_000, 1): "PNG", (131, 129): "PNG"}
    greys = range(30, 230, 40)
    files = [
        encode(np.full((*shape, 3), grey), kind) for grey, (shape, kind) in zip(greys, shapes.items(), strict=True)
    ]
    settings = config(image_size=16, rotate=False, color_jitter=False, crop_min_area=0.05)
    for image, label in zip(*preview(Numbered(files), 20, settings), strict=True):
        np.testing.assert_allclose(image, greys[label.argmax()], atol=1)
