import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.config.inputs import AugmentSettings, InputConfig
from resnet.inputs.augmentation import augment, draw_crops, random_streams
from resnet.parts.augmentations import color_jitter, rotate

PLAIN = {"flip_horizontal": False, "rotate": False, "color_jitter": False}
NOISE = np.random.RandomState(0).randint(0, 256, (16, 16, 3)).astype(np.uint8)


def config(**settings):
    return InputConfig.of(AugmentSettings(**settings), seed=5, threads=1)


def crops(size, count=6000, **settings):
    return draw_crops(config(**settings), np.arange(count), np.tile(size, (count, 1)))


def augmented(count=6000, **settings):
    return augment(config(image_size=16, **settings), [NOISE] * count, [NOISE.shape[:2]] * count, np.arange(count))


def share_equal_to(images, image):
    return (images == image).all(axis=(1, 2, 3)).mean()


def test_crops_have_the_ranges_of_the_original():
    height, width = crops((375, 400)).box[:, 2:].T
    area, aspect = height * width / (375 * 400), width / height
    assert (area.min(), area.max(), aspect.min(), aspect.max()) == pytest.approx((0.7, 1, 0.75, 1.33), abs=0.02)


def test_rotation_and_jitter_have_the_ranges_and_chances_of_the_original(monkeypatch):
    angles, jitters = [], []
    monkeypatch.setattr(rotate, "rotate", lambda image, angle: angles.append(np.degrees(angle)) or image)
    monkeypatch.setattr(color_jitter, "recolour", lambda image, b, _, c: jitters.append((b, c)) or image)
    assert share_equal_to(augmented(), NOISE[:, ::-1]) == pytest.approx(0.5, abs=0.02)
    assert (len(angles) / 6000, len(jitters) / 6000) == pytest.approx((1 / 3, 2 / 3), abs=0.02)
    assert (min(angles), max(angles)) == pytest.approx((-45, 45), abs=0.5)
    brightness, contrast = np.transpose(jitters)
    assert (brightness.min(), brightness.max()) == pytest.approx((-32, 32), abs=0.1)
    assert (contrast.min(), contrast.max()) == pytest.approx((0.5, 1.5), abs=0.01)


@given(st.integers(1, 9000), st.integers(1, 9000), st.floats(0.01, 1))
def test_a_crop_lies_inside_the_picture_and_is_never_enlarged_after_a_smaller_decode(height, width, least):
    ratio, box = crops((height, width), count=20, crop_min_area=least)
    assert (box[:, :2] >= 0).all()
    assert (box[:, 2:] >= np.where(ratio > 1, 224, 1)[:, None]).all()
    assert ((box[:, :2] + box[:, 2:]) * ratio[:, None] <= (height, width)).all()


def test_switches():
    assert (crops((50, 70), random_crop=False).box == (0, 0, 50, 70)).all()
    assert share_equal_to(augmented(**PLAIN), NOISE) == 1
    upended = augmented(**PLAIN, flip_vertical=True)
    assert [share_equal_to(upended, each) for each in (NOISE, NOISE[::-1])] == pytest.approx([0.5, 0.5], abs=0.02)


def test_released_runs_get_the_same_draws():
    """The digest comes from release ccc5828, and leaves out the jitter, whose rounding depends on the processor."""
    images = augmented(200, flip_vertical=True, quarter_turns=True, color_jitter=False)
    assert hashlib.sha256(images).hexdigest()[:16] == "4531db96b1a7bc4f"


@given(st.integers(0, 2**63 - 1), st.lists(st.integers(0, 10**12), min_size=2, max_size=5, unique=True))
def test_a_stream_depends_on_the_seed_the_name_and_the_position_alone(seed, positions):
    def draws(name, seed, positions):
        return [stream.random_sample() for stream in random_streams(name, seed, np.array(positions))]

    own = draws("mine", seed, positions)
    assert own[1:] == draws("mine", seed, positions[1:])
    assert len({*own, *draws("yours", seed, positions), *draws("mine", seed ^ 1, positions)}) == 3 * len(positions)
