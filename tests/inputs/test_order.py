import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.inputs.sampling import Purpose, records_at, uniform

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


def test_random_numbers_are_even_and_unrelated():
    numbers = uniform(0, Purpose.NEGATIVES, np.arange(5000), 4)
    assert numbers.mean(0) == pytest.approx([0.5] * 4, abs=0.02)
    assert np.corrcoef(np.hstack([numbers[1:], numbers[:-1]]).T) == pytest.approx(np.eye(8), abs=0.06)
