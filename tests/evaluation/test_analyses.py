"""What is worked out from the table of scores, against scikit-learn and on planted faults."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from resnet.comm.world import World
from resnet.evaluation import Scorer, disagreements, table, thresholds
from resnet.evaluation.intervals import jackknife


def table_of(logits, labels):
    maker = table.TableMaker(logits.shape, "sigmoid", 0.7, World())
    maker.add(np.arange(len(logits)), ["name"] * len(logits), logits, labels)
    return maker.finish()


def model_like(seed, images, classes, shift=0.0):
    """Logits of a fair model for classes from common to rare."""
    random = np.random.default_rng(seed)
    labels = random.random((images, classes)) < np.geomspace(0.3, 0.01, classes)
    return (4 * labels - 4 + shift + 1.3 * random.standard_normal(labels.shape)).astype("f"), labels.astype("f")


@given(st.integers(0, 1000))
def test_auc_and_curves_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    logits, labels = random.integers(-3, 3, (14, 3)).astype("f"), random.choice([-1, 0, 0, 1], (14, 3)).astype("f")
    scores = table_of(logits, labels)
    for column in scores.columns():
        if 0 < column.is_present.mean() < 1:
            assert table.roc_auc(column) == pytest.approx(reference.roc_auc_score(column.is_present, column.scores))
            theirs = set(zip(*reference.precision_recall_curve(column.is_present, column.scores)[:2], strict=True))
            assert set(zip(*table.precision_recall(column), strict=True)) <= theirs
        else:
            assert np.isnan(table.roc_auc(column))


def test_a_table_on_disk_gives_the_same(monkeypatch):
    data = model_like(0, 50, 7)
    expected = jackknife(table_of(*data)).interval()
    monkeypatch.setattr(table, "BLOCK_SCORES", 120)
    assert isinstance((on_disk := table_of(*data)).scores, np.memmap)
    assert jackknife(on_disk).interval() == pytest.approx(expected)


@pytest.mark.parametrize("shift", [0, 100])
def test_shrunk_thresholds_beat_a_half_and_each_classes_own_on_other_images(shift):
    logits, labels = model_like(1, 100, 60, shift)
    scorer = Scorer(60, "sigmoid")
    scorer.add(logits, labels)
    own = scorer.finish(World())
    tuned = thresholds.tune(table_of(logits, labels), own.threshold_logits, own.positives, prior=100)
    new_logits, new_labels = model_like(2, 5000, 60, shift)

    def f1(cuts):
        return reference.f1_score(new_labels, new_logits >= np.where(own.positives, cuts, np.inf), average="micro")

    assert f1(tuned.logits) > max(f1(0), f1(own.threshold_logits)) + 0.01


def test_suspects_are_the_flipped_labels_and_no_class_fills_the_list():
    logits, labels = model_like(3, 400, 10)
    is_flipped = np.random.default_rng(4).random(labels.shape) < 0.05
    found = disagreements.suspects(table_of(logits, np.abs(labels - is_flipped)), np.full(10, -2.0), 100)
    assert np.mean([is_flipped[one.record, one.class_index] for one in found]) > 0.9
    logits[:, 0] += 6
    found = disagreements.suspects(table_of(logits, np.abs(labels - is_flipped)), np.full(10, -2.0), 100)
    assert sum(one.class_index == 0 for one in found) < 60
    margins = np.where(np.abs(labels - is_flipped), -1, 1) * (logits + 2)
    assert (np.argsort(-margins, axis=None)[:100] % 10 == 0).sum() > 70  # as it would by the margin alone
