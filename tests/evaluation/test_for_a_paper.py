"""Thresholds for a purpose, the figures of questions, calibration, and the intervals of classes and of differences."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from benchmarks.targets import held, paired_coverage
from resnet.config.model import ModelSpec, Question
from resnet.errors import UserError
from resnet.evaluation.activation import to_probability
from resnet.evaluation.intervals import class_intervals, jackknife, paired_interval
from resnet.evaluation.questions import question_metrics
from resnet.evaluation.reliability import reliability
from resnet.evaluation.table import Column, ScoreTable
from resnet.evaluation.targets import cut_for
from resnet.inference.targets import per_class


def table_of(pictures=200, classes=3, gap=2.0, seed=0, groups=None):
    labels = (np.random.default_rng(0).random((pictures, classes)) < 0.3).astype(np.int8)
    scores = gap * (labels - 0.5) + np.random.default_rng(seed + 1).normal(size=labels.shape)
    return ScoreTable(scores.astype(np.float32), labels, ["a"] * pictures, groups)


@pytest.mark.parametrize("kind", ["recall", "precision"])
@pytest.mark.parametrize(("target", "positives", "group"), [(0.95, 200, 1), (0.8, 60, 1), (0.8, 200, 4)])
def test_a_target_holds_nine_times_in_ten(kind, target, positives, group):
    assured, share = held(kind, target, positives, 4.0, group, draws=600)
    assert assured > 0.9 and share >= 0.88


@pytest.mark.parametrize(("count", "misses"), [(44, None), (45, 0), (76, 0), (77, 1), (1000, 40)])
def test_recall_gives_up_as_many_positives_as_the_binomial_allows(count, misses):
    rows = np.arange(count)
    cut = cut_for(Column(0, rows, rows.astype(np.float32), np.ones(count, bool)), rows, 0.95, 0)
    assert np.count_nonzero(rows < cut.logit) == (misses or 0)
    if misses is None:
        assert "needs 45" in cut.problem
    else:
        assert not cut.problem and stats.binom.cdf(misses, count, 0.05) <= 0.1 < stats.binom.cdf(
            misses + 1, count, 0.05
        )


def test_targets_that_conflict_keep_the_recall_and_say_so():
    column = next(table_of(2000, gap=1.5).columns())
    both, alone = (cut_for(column, column.records, 0.95, precision) for precision in (0.8, 0))
    assert both.logit == alone.logit and "both" in both.problem and not alone.problem


def test_targets_name_classes_in_any_usual_way():
    names = ["dog", "grade=2", "a, b", "7"]
    assert per_class("min_recall", "0.9", names).tolist() == [0.9] * 4
    assert per_class("min_recall", "dog=.95, grade=2:80%,a, b:0.7", names).tolist() == [0.95, 0.8, 0.7, 0]
    assert per_class("min_recall", "0.5,7:0.9", names).tolist() == [0.5, 0.5, 0.5, 0.9]
    for text, said in (("95", "below 1"), ("dog", "cannot read"), ("dgo:0.9", "did you mean dog"), ("0,95", "below 1")):
        with pytest.raises(UserError, match=said):
            per_class("min_recall", text, names)


def test_a_questions_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    given = random.integers(0, 4, 300)
    labels, order = np.zeros((300, 5), np.int8), np.array([3, 1, 4, 2])
    labels[range(300), order[given]] = 1
    scores = labels + random.normal(size=labels.shape)
    labels[:20, 1:] = -1
    spec = ModelSpec(class_num=5, questions=(Question("grade", tuple(order), (0, 1, 2, 3)),))
    names = ["cat", "grade=1", "grade=3", "grade=0", "grade=2"]
    found = question_metrics(ScoreTable(scores, labels, ["a"] * 300), spec, names)["grade"]
    pair = given[20:], scores[20:, order].argmax(axis=1)
    assert found["answers"] == list("0123") and found["confusion_matrix"] == metrics.confusion_matrix(*pair).tolist()
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(*pair))
    assert found["mean_absolute_error"] == pytest.approx(metrics.mean_absolute_error(*pair))
    assert found["quadratic_kappa"] == pytest.approx(metrics.cohen_kappa_score(*pair, weights="quadratic"))


def test_reliability_is_scikit_learns_and_sees_timid_scores():
    table = table_of(3000)
    found = reliability(table, "sigmoid")
    shares, means = calibration_curve(table.labels.ravel(), to_probability(table.scores).ravel(), n_bins=10)
    np.testing.assert_allclose([found.share_present, found.mean_score], [shares, means])
    true_logits = ScoreTable(2 * table.scores + np.log(3 / 7), table.labels, table.names)
    assert reliability(true_logits, "sigmoid").error < 0.015 < 0.1 < found.error


def test_a_classs_intervals_are_wilsons_and_groups_widen_them():
    table, cuts = table_of(), np.zeros(3)
    ends = class_intervals(table, jackknife(table), cuts)
    is_predicted, is_present = table.scores[:, 0] >= 0, table.labels[:, 0] == 1
    hits = int((is_predicted & is_present).sum())
    wilson = [stats.binomtest(hits, each.sum()).proportion_ci(method="wilson") for each in (is_predicted, is_present)]
    np.testing.assert_allclose(ends[0, 2:], np.ravel(wilson), atol=1e-4)
    assert ends[0, 0] < metrics.average_precision_score(is_present, table.scores[:, 0]) < ends[0, 1]
    grouped = table_of(groups=np.arange(200) // 20)
    assert (np.diff(class_intervals(grouped, jackknife(grouped), cuts))[:, 2::2] > np.diff(ends)[:, 2::2]).all()


def test_a_paired_interval_sees_what_separate_ones_cannot():
    worse, better = jackknife(table_of(gap=2.0)), jackknife(table_of(gap=2.1))
    gain, low, high = paired_interval(worse.summary(), better.summary())
    assert 0 < low < gain < high and better.interval()[0] < worse.interval()[1]
    assert paired_interval(worse.summary(), jackknife(table_of(201)).summary()) is None
    assert paired_coverage(100, 5, 0.2, draws=150) >= 0.9
