import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.comm.world import World
from resnet.config.records import RecordSettings
from resnet.inputs.selection import at_most, hold_out, order_of
from resnet.records import open_splits


@pytest.fixture(scope="module")
def whole(shapes):
    train, val = open_splits(str(shapes), RecordSettings(), World())
    with contextlib.closing(train), contextlib.closing(val):
        yield train


@given(st.floats(0.001, 0.98), st.integers(1, 60))
def test_every_record_is_on_one_side_and_a_smaller_sample_begins_a_larger(whole, fraction, count):
    train, val = hold_out(whole, fraction)
    assert sorted([*train.numbers, *val.numbers]) == list(range(44))
    assert len(val) == max(1, round(44 * fraction))
    sample = at_most(train, count)
    assert list(sample.numbers) == list(train.numbers[:count])
    assert order_of(sample) == order_of(train) != order_of(val)
    assert (sample.fingerprint == train.fingerprint) == (len(sample) == len(train))
    assert val.read(0).image == whole.read(val.numbers[0]).image


def test_a_share_that_leaves_nothing_is_refused(whole):
    with pytest.raises(UserError, match="leaves none of 44"):
        hold_out(whole, 0.995)
