"""What keeps a GPU fed changes no sample: augmentations inside the step, and pictures that are decoded once."""

import contextlib
import io
import itertools

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from resnet.config.inputs import AugmentSettings, InputConfig
from resnet.inputs import decoding
from resnet.inputs.augmentation import apply_batched
from resnet.inputs.pipeline import Sampler, create_loader
from tests.inputs.test_pipeline import Numbered, encode, joined, noise, with_bad_pictures


def config(is_compiled=False, **settings):
    return InputConfig.of(AugmentSettings(**settings), 3, 2, is_compiled)


def take(dataset, inputs, count, memory=0):
    with contextlib.closing(create_loader(dataset, inputs, Sampler(7, 20), None, lambda: memory)) as batches:
        return list(itertools.islice(batches, count))


@pytest.mark.parametrize(
    "settings, least_share",
    [
        ({"image_size": 24, "flip_vertical": True, "quarter_turns": True, "rotate": False, "color_jitter": False}, 1),
        ({"image_size": "31x20", "flip_horizontal": False, "color_jitter": False}, 0.999),
        ({"image_size": "20x31", "mosaic": 0.5}, 0.99),
    ],
)
def test_the_step_augments_as_the_host_would(settings, least_share):
    """Colours may be rounded the other way, and so may a rotated pixel's place."""
    dataset, inputs = Numbered([encode(noise(n)) for n in range(5)]), config(True, **settings)
    on_host, left = joined(take(dataset, config(**settings), 5), "images"), take(dataset, inputs, 5)
    augment = tf.function(lambda *batch: apply_batched(inputs.batched, *batch), jit_compile=True, autograph=False)
    in_step = augment(joined(left, "images"), joined(left, "draws")).numpy()
    assert not inputs.augmentations
    assert (joined(left, "images") == on_host).mean() < 0.9
    assert (np.abs(in_step.astype(int) - on_host) <= settings.get("color_jitter", 1)).mean() >= least_share


def test_augmentations_keep_their_order_when_one_needs_the_host():
    def names(**settings):
        inputs = config(True, **settings)
        return [[choice.name for choice in chain] for chain in (inputs.augmentations, inputs.batched)]

    assert names(randaugment=True) == [["flips", "rotate", "color_jitter", "randaugment"], []]
    assert names(augmentations="randaugment,rotate") == [["flips", "color_jitter", "randaugment"], ["rotate"]]


def every_kind_of_picture():
    """Sides that are no multiple of a JPEG's blocks, and sizes at which it is decoded 1 to 8 times smaller."""
    files = []
    for side, options in itertools.product(
        (19, 45, 83, 179), ({}, {"subsampling": 0}, {"subsampling": 1, "progressive": True})
    ):
        Image.fromarray(noise(side, (side, side + 10)).astype(np.uint8)).save(file := io.BytesIO(), "JPEG", **options)
        files.append(file.getvalue())
    return Numbered([*files, encode(noise(0, (90, 70))[..., 0]), encode(noise(1, (90, 70)), "PNG")])


@pytest.mark.parametrize("make", [every_kind_of_picture, with_bad_pictures])
def test_kept_pictures_give_the_same_pixels(make):
    inputs = config(image_size=16, crop_min_area=0.1)
    kept, decoded = (take(make(), inputs, 20, memory) for memory in (1e9, 0))
    for part in ("images", "labels", "records"):
        np.testing.assert_array_equal(joined(kept, part), joined(decoded, part))
    assert [batch.bad for batch in kept] == [batch.bad for batch in decoded]


@pytest.mark.parametrize("memory, is_kept", [(1e9, True), (1e5, False)])
def test_a_set_is_decoded_once_if_it_fits_in_memory(monkeypatch, memory, is_kept):
    calls = []
    for name in ("decode_shrunk", "decode_box"):
        real = getattr(decoding, name)
        monkeypatch.setattr(decoding, name, lambda *given, real=real: calls.append(1) or real(*given))
    monkeypatch.setattr(decoding, "_BYTES_BETWEEN_CHECKS", 10_000)
    take(Numbered([encode(noise(n)) for n in range(30)]), config(image_size=32), 10, memory)
    assert len(calls) == 30 if is_kept else len(calls) >= 190
