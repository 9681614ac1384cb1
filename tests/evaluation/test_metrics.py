import sys
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics as reference

from resnet.comm.world import World
from resnet.errors import UserError
from resnet.evaluation import Scorer, spool
from tests.support import launch_prefix, run


def sample(seed, images=90, classes=14, ignored=0.0):
    """Logits in steps of a half, so that ties abound. Class 3 has no positives, class 4 no negatives."""
    generator = np.random.default_rng(seed)
    labels = generator.choice(np.float32([0, 0.5, 0.7, 1]), (images, classes), p=[0.6, 0.1, 0.1, 0.2])
    labels[:, 3], labels[:, 4] = 0, 1
    logits = np.round(2 * (generator.normal(size=labels.shape) + 2 * labels - 1)) / 2
    labels[generator.random(labels.shape) < ignored] = -1
    return logits.astype(np.float32), labels


def score(logits, labels, activation="sigmoid", batch=16):
    scorer = Scorer(labels.shape[1], activation)
    for start in range(0, len(labels), batch):
        scorer.add(logits[start : start + batch], labels[start : start + batch])
    return scorer.finish(World())


def rates(truth, predicted, **options):
    return reference.precision_recall_fscore_support(truth, predicted, zero_division=0, **options)[:3]


def summary_rates(scores, prefix):
    return [scores.summary[f"{prefix}_{name}"] for name in ("precision", "recall", "f1")]


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.sampled_from([0, 0.3]), st.sampled_from([14, 100, 10**6]))
def test_multi_label_figures_are_scikit_learns(seed, ignored, block_scores):
    logits, labels = sample(seed, ignored=ignored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spool, "BLOCK_SCORES", block_scores)
        scores = score(logits, labels)
    known, truth = labels >= 0, labels >= np.float32(0.7)
    predicted = (logits >= 0) & known
    occurring = np.flatnonzero(truth.any(axis=0))

    for index in occurring:
        own_truth, own = truth[known[:, index], index], expit(logits[known[:, index], index].astype(float))
        assert scores.average_precision[index] == pytest.approx(reference.average_precision_score(own_truth, own))
        precision, recall, _ = reference.precision_recall_curve(own_truth, own)
        assert scores.best_f1[index] == pytest.approx(max(2 * precision * recall / (precision + recall + 1e-300)))
        assert reference.f1_score(own_truth, own >= expit(scores.threshold_logits)[index]) == pytest.approx(
            scores.best_f1[index]
        )
    assert np.isnan([scores.average_precision[3], expit(scores.threshold_logits)[3]]).all()
    assert scores.summary["mAP"] == pytest.approx(scores.average_precision[occurring].mean())
    assert scores.summary["images"] == 90
    np.testing.assert_array_equal(scores.positives, truth.sum(axis=0))
    np.testing.assert_allclose([scores.precision, scores.recall, scores.f1], rates(truth, predicted))
    assert summary_rates(scores, "micro") == pytest.approx(rates(truth, predicted, average="micro"))
    assert summary_rates(scores, "macro") == pytest.approx(rates(truth, predicted, average="macro", labels=occurring))
    for k in (5, 10):
        chosen = np.zeros_like(truth)
        np.put_along_axis(chosen, np.argsort(np.where(known, -logits, np.inf), kind="stable")[:, :k], True, axis=1)
        assert summary_rates(scores, f"top{k}") == pytest.approx(rates(truth, chosen & known, average="samples"))


def test_single_label_figures_are_scikit_learns():
    generator = np.random.default_rng(0)
    classes = generator.integers(0, 12, 200)
    labels = np.eye(12, dtype=np.float32)[classes]
    logits = (generator.normal(size=labels.shape) + labels + generator.normal(size=(200, 1)) * 5).astype(np.float32)
    scores = score(logits, labels, "softmax")
    chances = softmax(logits.astype(float), axis=1)
    assert scores.summary["top1"] == pytest.approx(reference.accuracy_score(classes, logits.argmax(axis=1)))
    assert scores.summary["top5"] == pytest.approx(reference.top_k_accuracy_score(classes, logits, k=5))
    assert scores.summary["mAP"] == pytest.approx(reference.average_precision_score(labels, chances))
    assert summary_rates(scores, "macro") == pytest.approx(rates(classes, logits.argmax(axis=1), average="macro"))
    np.testing.assert_allclose(
        reference.f1_score(labels, chances >= expit(scores.threshold_logits), average=None), scores.best_f1
    )


def test_presence_is_compared_in_float32():
    labels = np.float32([[0.7], [np.nextafter(np.float32(0.7), np.float32(0))]])
    assert score(np.zeros_like(labels), labels).positives.tolist() == [1]


def test_logits_too_large_for_a_sigmoid_keep_their_order():
    assert score(np.float32([[80], [70], [-70], [-80]]), np.float32([[1], [0], [1], [0]])).summary[
        "mAP"
    ] == pytest.approx(5 / 6)


def test_a_threshold_lies_halfway_between_the_classes():
    scores = score(np.float32([[3], [2], [-1], [-4]]), np.float32([[1], [1], [0], [0]]))
    assert expit(scores.threshold_logits) == pytest.approx([expit(0.5)])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize(
    ("logits", "labels"),
    [([], []), ([1, 2], [0, 0]), ([1, 2], [-1, -1]), ([np.nan, np.inf], [1, 0]), ([-np.inf, -np.inf], [1, 1])],
)
def test_the_summary_is_always_finite(logits, labels, activation):
    summary = score(np.float32(logits).reshape(-1, 2), np.float32(labels).reshape(-1, 2), activation).summary
    assert all(0 <= value <= 1 for value in summary.values())


def test_memory_does_not_follow_the_number_of_images(monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_SCORES", 100_000)
    logits = np.random.default_rng(0).standard_normal((50, 2000), np.float32)
    labels = np.eye(50, 2000, dtype=np.float32)
    tracemalloc.start()
    scorer = Scorer(2000, "sigmoid")
    for _ in range(100):
        scorer.add(logits, labels)
    assert scorer.finish(World()).summary["images"] == 5000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * logits.nbytes / 10


def test_a_temporary_folder_that_fails_names_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "BLOCK_SCORES", 14)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UserError, match="TMPDIR"):
        score(*sample(0))


ON_RANKS = """
import sys, numpy as np
from resnet.comm import world
from resnet.evaluation import Scorer
ranks = world.join()
data = np.load(sys.argv[1])
for images in (21, 1):
    scorer = Scorer(14, "sigmoid")
    for image in range(ranks.rank, images, ranks.size):
        scorer.add(data["logits"][image : image + 1], data["labels"][image : image + 1])
    scores = scorer.finish(ranks)
    np.savez(f"{sys.argv[1]}-{images}-{ranks.rank}", thresholds=scores.threshold_logits, **scores.summary)
world.leave()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_of_any_world_gets_the_same_bits(ranks, tmp_path):
    logits, labels = sample(1, images=21, ignored=0.1)
    np.savez(tmp_path / "data.npz", logits=logits, labels=labels)
    run([*launch_prefix(ranks), sys.executable, "-c", ON_RANKS, tmp_path / "data.npz"])
    for images in (21, 1):
        alone = score(logits[:images], labels[:images])
        for rank in range(ranks):
            found = dict(np.load(tmp_path / f"data.npz-{images}-{rank}.npz"))
            np.testing.assert_array_equal(found.pop("thresholds"), alone.threshold_logits)
            assert found == alone.summary
