import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError, register_sampler
from resnet.comm.world import World
from resnet.config.pictures import AS_FILES_SAY
from resnet.inputs import sampling
from resnet.inputs.pipeline import Sampler, create_loader
from resnet.inputs.sampling import check_sampler, records_at, sample_order, weighted_records_at
from resnet.records import BadRecord, Record
from resnet.training.trainer import Trainer
from tests.inputs.test_pipeline import config, encode, joined, noise
from tests.runs import train_here

WEIGHTS = st.lists(st.integers(0, 1 << 24), min_size=1, max_size=80).filter(any)
SEEDS, EPOCHS = st.integers(0, 2**40), st.integers(0, 2**50)
PICTURE = encode(noise(0))


class Labelled:
    """Each record is a mapping from classes to confidences, or None if it is damaged."""

    class_names = schema = None
    pending_conversion = AS_FILES_SAY

    def __init__(self, labels, class_num):
        self.labels, self.class_num, self.fingerprint, self.reads = labels, class_num, repr(labels), 0

    def __len__(self):
        return len(self.labels)

    def read(self, number):
        self.reads += 1
        if (labels := self.labels[number]) is None:
            raise BadRecord("damaged")
        return Record(PICTURE, np.array(list(labels), np.int64), np.array(list(labels.values())), "")


class ThreadRank(World):
    def __init__(self, rank, barrier, slots):
        self.rank, self.size, self.is_root, self._barrier, self._slots = rank, len(slots), not rank, barrier, slots

    def allgather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def broadcast(self, value):
        return self.allgather(value)[0]

    def broadcast_array(self, array):
        array[:] = self.broadcast(array.copy())

    def sum(self, array):
        return sum(self.allgather(array))


def on_ranks(count, action):
    shared = threading.Barrier(count, timeout=30), [None] * count
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda rank: action(ThreadRank(rank, *shared)), range(count)))


@given(WEIGHTS, SEEDS, EPOCHS)
def test_an_epoch_has_each_record_as_often_as_its_weight_says(weights, seed, epoch):
    count = len(weights)
    records = weighted_records_at(epoch * count + np.arange(count), np.cumsum(weights), seed)
    expected = np.array(weights) * count / sum(weights)
    assert (np.abs(np.bincount(records, minlength=count) - expected) < 1).all()


@given(WEIGHTS, SEEDS, EPOCHS, st.integers(1, 5), st.integers(1, 4))
def test_any_ranks_from_any_start_share_one_stream(weights, seed, start, ranks, batch):
    ends, samplers = np.cumsum(weights), [Sampler(start, batch, rank, ranks) for rank in range(ranks)]
    parts = [weighted_records_at(each.positions(number), ends, seed) for number in range(3) for each in samplers]
    whole = weighted_records_at(start + np.arange(3 * ranks * batch), ends, seed)
    np.testing.assert_array_equal(np.concatenate(parts), whole)


@given(st.integers(1, 500), SEEDS)
def test_equal_weights_give_the_plain_order(count, seed):
    positions, ends = np.arange(3 * count), np.cumsum([1 << 24] * count)
    np.testing.assert_array_equal(weighted_records_at(positions, ends, seed), records_at(positions, count, seed))


def test_the_weighted_order_never_changes():
    records = weighted_records_at(np.arange(12), np.cumsum([9, 1, 3, 0, 5, 2]), 7)
    assert records.tolist() == [4, 2, 0, 5, 0, 0, 2, 0, 0, 4, 0, 4]


LABELS = st.none() | st.dictionaries(st.integers(0, 5), st.sampled_from([-1.0, 0.0, 0.4, 1.0]))


@given(st.lists(LABELS, min_size=1, max_size=30), st.integers(1, 4))
def test_any_ranks_find_each_pictures_rarest_class(labels, ranks):
    present = [[index for index, value in (each or {}).items() if value >= 0.7] for each in labels]
    counts = np.array([sum(index in each for each in present) for index in range(6)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "_CHUNK", 4)
        patch.setattr(sampling.cache, "load", lambda *_: None)
        found = on_ranks(ranks, lambda world: sampling.find_rarity(Labelled(labels, 6), world))[0]
    np.testing.assert_array_equal(found.counts, counts)
    assert counts[found.rarest].tolist() == [min(counts[each], default=counts.max()) for each in present]


@pytest.mark.parametrize(("power", "ratio"), [(0.5, 10), (1, 100)])
def test_rare_classes_are_drawn_more_often_and_alike_on_every_rank(power, ratio):
    dataset = Labelled([{0: 1, 255: 1}] * 2 + [{255: 1}] * 198, 256)
    settings, positions = config(sampler="balanced", balance_power=power), np.arange(200 * 500)
    first, *others = on_ranks(3, lambda world: sample_order(dataset, settings, world)(positions))
    drawn = np.bincount(first)
    assert drawn[:2].mean() / drawn[2:].mean() == pytest.approx(ratio, rel=0.01)
    assert drawn[2:].min() > 0.8 * drawn[2:].mean()
    dataset.reads = 0
    np.testing.assert_array_equal([*others, sample_order(dataset, settings, World())(positions)], [first] * 3)
    assert dataset.reads == 0  # the labels came from the cache


def test_batches_follow_the_sampler():
    dataset = Labelled([{0: 1}] + [{1: 1}] * 39, 2)
    settings = config(image_size=8, sampler="balanced", balance_power=1)
    with contextlib.closing(create_loader(dataset, settings, Sampler(0, 10))) as batches:
        assert joined(list(itertools.islice(batches, 4)), "labels").sum(axis=0).tolist() == [20, 20]


@pytest.mark.parametrize(
    ("sampler", "complaint"),
    [
        (lambda rarest, counts: 1 / counts, r"returns the shape \[3\] for 20 pictures"),
        (lambda rarest, counts: rarest - 1, "weights from -1 to 1"),
        (lambda rarest, counts: rarest * 0, "not all 0"),
        (lambda rarest, counts: rarest * np.nan, "finite"),
        (lambda rarest, counts: counts[99], "fails with IndexError"),
        (lambda rarest, counts: np.random.default_rng().random(len(rarest)), "could not resume exactly"),
    ],
)
def test_a_faulty_sampler_is_refused(sampler, complaint):
    register_sampler("faulty")(sampler)
    with pytest.raises(UserError, match=complaint):
        check_sampler(config(sampler="faulty").sampler, 20, 3)


@pytest.mark.slow
def test_cached_features_of_a_selection_follow_the_sampler(shapes, tmp_path, monkeypatch):
    def only_one(rarest, counts):
        assert len(rarest) == 12
        return np.arange(12) == 5

    def update(learner, batches, *arguments):
        drawn.extend(joined(batches, "records").tolist())
        return real_update(learner, batches, *arguments)

    drawn, real_update = [], Trainer.start
    register_sampler("only_one")(only_one)
    monkeypatch.setattr(Trainer, "start", update)
    train_here(shapes, tmp_path, sampler="only_one", cache_features=True, max_train_records=12, max_iter=3, loss="bce")
    assert drawn == [5] * 12
