"""The interval of mAP: its resamples against scikit-learn, and its coverage on simulated models."""

import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score

from resnet.evaluation import intervals
from resnet.evaluation.intervals import jackknife
from resnet.evaluation.table import ScoreTable
from tests.support import ROOT

_SIMULATION = runpy.run_path(str(ROOT / "benchmarks/intervals.py"))
Design, coverage = _SIMULATION["Design"], _SIMULATION["coverage"]


def table_of(scores, labels, groups=None):
    return ScoreTable(np.float32(scores), np.int8(labels), ["name"] * len(scores), groups)


@pytest.mark.parametrize(
    ("design", "separation"),
    [
        (Design(20, 200), 2.2),
        (Design(20, 60, 5, is_unequal=True), 1.5),
        (Design(3, 40, 10, (8, 16)), 1.5),
    ],
    ids=["rare classes", "rare classes in groups", "common classes in groups"],
)
def test_the_interval_covers_the_populations_map(design, separation):
    assert 0.92 <= coverage(design.population(separation), 400) <= 0.98


@given(st.integers(0, 1000))
def test_each_resample_leaves_out_one_group(seed):
    random = np.random.default_rng(seed)
    scores, labels = random.integers(-3, 3, 16), np.array([1, 1, *random.choice([-1, 0, 0, 1], 14)])
    groups = np.array([-7, 90, *random.choice([-7, 3, 5, 90], 14)])

    def reference(rows):
        return average_precision_score(labels[rows & (labels >= 0)], scores[rows & (labels >= 0)])

    found, whole = jackknife(table_of(scores[:, None], labels[:, None], groups)), reference(True)
    left = [reference(groups != group) for group in np.unique(groups)]
    assert found.average_precision[0] == pytest.approx(whole)
    assert found.bias[0] == pytest.approx((len(left) - 1) * (np.mean(left) - whole))


def test_copies_in_a_group_add_no_certainty():
    one = Design(6, 300, positives=(1, 60)).population(2).draw(np.random.default_rng(0))
    copied = np.repeat(one.scores, 5, axis=0), np.repeat(one.labels, 5, axis=0)
    assert jackknife(table_of(*copied, np.repeat(one.groups, 5))).interval() == pytest.approx(jackknife(one).interval())


def test_a_class_has_the_interval_that_it_would_have_alone(monkeypatch):
    table = Design(3, 3000, positives=(40, 1500)).population(1.5).draw(np.random.default_rng(0))
    expected = jackknife(table).interval([2])
    alone = table_of(table.scores[:, 2:], table.labels[:, 2:])
    assert jackknife(alone).interval() == pytest.approx(expected)
    monkeypatch.setattr(intervals, "_MOST_CELLS", 100_000)  # as if there were too many positives to keep every cut
    assert jackknife(alone).interval() == pytest.approx(expected, abs=0.002)


def test_a_perfect_ranking_is_not_certain_and_one_group_tells_nothing():
    labels = np.arange(100)[:, None] < 20
    low, high = jackknife(table_of(labels, labels)).interval()
    assert 0.8 < low < 0.95 and high == 1
    assert jackknife(table_of(labels, labels, np.zeros(100, int))).interval() == (0, 1)
    assert jackknife(table_of(labels, labels * 0)).interval() == (0, 1)
