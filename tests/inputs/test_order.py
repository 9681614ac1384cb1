import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.config.train import AugmentSettings
from resnet.inputs import plans
from resnet.inputs.order import Purpose, records_at, uniform

seeds = st.integers(0, 2**63 - 1)


@given(st.integers(1, 3000), seeds, st.integers(0, 10**6))
def test_every_epoch_has_each_record_once(count, seed, epoch):
    assert sorted(records_at(epoch * count + np.arange(count), count, seed)) == list(range(count))


@given(st.integers(1, 10**9), seeds, st.lists(st.integers(0, 10**12), min_size=1, max_size=20))
def test_a_position_means_the_same_whatever_is_asked_with_it(count, seed, positions):
    alone = [records_at(np.array([position]), count, seed)[0] for position in positions]
    assert records_at(np.array(positions), count, seed).tolist() == alone


def test_epochs_and_seeds_shuffle_differently_and_evenly():
    orders = records_at(np.arange(10 * 5000), 10, 1).reshape(-1, 10)
    assert np.bincount(orders[:, 0]) == pytest.approx([500] * 10, rel=0.15)
    assert np.bincount(orders[orders[:, 0] == 3, 1])[[0, 4, 9]] == pytest.approx([55] * 3, rel=0.5)
    assert not np.array_equal(records_at(np.arange(100), 100, 1), records_at(np.arange(100), 100, 2))


def draw(size, count=6000, **settings):
    sizes = np.tile(size, (count, 1))
    return plans.draw(AugmentSettings(**settings), 5, np.arange(count), sizes)


def test_augmentation_has_the_ranges_and_chances_of_the_original():
    plan = draw((375, 400))
    height, width = plan.box[:, 2], plan.box[:, 3]
    area, aspect = height * width / (375 * 400), width / height
    assert (area.min(), area.max(), aspect.min(), aspect.max()) == pytest.approx((0.7, 1, 0.75, 1.33), abs=0.02)
    assert (plan.flips.mean(0)).tolist() == pytest.approx([0, 0, 0.5], abs=0.02)
    assert ((plan.angle != 0).mean(), plan.jitter.mean()) == pytest.approx((1 / 3, 2 / 3), abs=0.02)
    assert (np.degrees(plan.angle.min()), np.degrees(plan.angle.max())) == pytest.approx((-45, 45), abs=0.5)
    assert (plan.brightness.min(), plan.brightness.max()) == pytest.approx((-32, 32), abs=0.1)
    assert (plan.contrast.min(), plan.contrast.max()) == pytest.approx((0.5, 1.5), abs=0.01)


@given(st.integers(1, 9000), st.integers(1, 9000), st.floats(0.01, 1))
def test_a_crop_lies_inside_the_picture_and_is_never_enlarged_after_a_smaller_decode(height, width, least):
    plan = draw((height, width), count=20, crop_min_area=least)
    assert (plan.box[:, :2] >= 0).all()
    assert (plan.box[:, 2:] >= np.where(plan.ratio > 1, 224, 1)[:, None]).all()
    assert ((plan.box[:, :2] + plan.box[:, 2:]) * plan.ratio[:, None] <= (height, width)).all()


def test_switches():
    off = draw((50, 70), random_crop=False, flip_horizontal=False, rotate=False, color_jitter=False)
    assert (off.box == (0, 0, 50, 70)).all()
    assert not (off.flips.any() or off.angle.any() or off.jitter.any())
    assert draw((50, 70), flip_horizontal=False, flip_vertical=True).flips.mean(0) == pytest.approx(
        [0, 0.5, 0], abs=0.02
    )


def test_random_numbers_are_even_and_unrelated():
    numbers = uniform(0, Purpose.NEGATIVES, np.arange(5000), 4)
    assert numbers.mean(0) == pytest.approx([0.5] * 4, abs=0.02)
    assert np.corrcoef(np.hstack([numbers[1:], numbers[:-1]]).T) == pytest.approx(np.eye(8), abs=0.06)
