"""Sparse labels, and a head that is solved for some classes at a time, give what dense arrays give."""

import tracemalloc

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from resnet.config.model import ModelSpec
from resnet.evaluation.cache.labels import SparseLabels
from resnet.training import solving
from resnet.training.solving import gram, mirrors

KERNEL, BIAS = "logits/dense/kernel", "logits/dense/bias"


def examples(pictures, classes):
    random = np.random.default_rng(0)
    labels = np.eye(classes, dtype=np.float32)[random.integers(0, classes - 1, pictures)]
    looks = labels @ random.normal(size=(classes, 16))
    return (looks[:, None] + random.normal(size=(pictures, 2, 16))).astype(np.float32), labels


def test_sparse_labels_keep_soft_and_ignored_values():
    dense = np.array([[0, 0.25, -1, 0], [-1, -1, 1, -1], [0, 0, 0, 0], [-1, 0, -1, -1]], np.float32)
    labels = SparseLabels.joined([SparseLabels.from_dense(dense[:1]), SparseLabels.from_dense(dense[1:])])
    assert len(labels.listed()[0]) == 4
    np.testing.assert_array_equal(labels.dense(), dense)
    np.testing.assert_array_equal(labels[np.array([3, 0])].dense(np.array([2, 1])), [[-1, 0], [-1, 0.25]])
    np.testing.assert_allclose(labels.frequencies(), [0, 0.25 / 3, 0.5, 0])
    assert labels[:0].dense().shape == (0, 4)


def test_an_ill_conditioned_matrix_is_inverted_as_numpy_does(monkeypatch):
    monkeypatch.setattr(gram, "_STRIP", 16)
    rows = np.random.default_rng(0).normal(0, 100, (70, 5))
    matrix = gram.Gram(70, np.float64)
    matrix.add(rows)
    for penalty in (1, 0.007):
        expected = np.linalg.inv(rows @ rows.T + penalty * np.eye(70))
        np.testing.assert_allclose(matrix.inverse(penalty), expected, atol=1e-6 / penalty)


@pytest.mark.parametrize("pictures", [200, 300])
@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_blocks_of_classes_give_the_same_head(activation, pictures, monkeypatch):
    monkeypatch.setattr(solving, "_PENALTIES", (solving._FIRST_PENALTY,))
    pooled, labels = examples(pictures, 11)
    spec = ModelSpec(class_num=11, prototypes=256, activation=activation)
    whole = solving.solve_head(pooled, SparseLabels.from_dense(labels), spec, 0.7)
    monkeypatch.setattr(solving, "CLASSES_AT_A_TIME", 6)
    parts = solving.solve_head(pooled, SparseLabels.from_dense(labels), spec, 0.7)
    # A sigmoid's slopes are drawn towards those of the first block, so they may differ a little.
    tolerance = 0.2 if activation == "sigmoid" else 1e-4
    slopes = np.linalg.norm(parts[KERNEL][:, :-1], axis=0) / np.linalg.norm(whole[KERNEL][:, :-1], axis=0)
    np.testing.assert_allclose(slopes, 1, atol=tolerance)
    np.testing.assert_allclose(parts[KERNEL][:, :-1] / slopes, whole[KERNEL][:, :-1], atol=1e-3)
    np.testing.assert_allclose(parts[BIAS], whole[BIAS], rtol=tolerance)


def test_left_out_logits_name_their_pictures_and_classes(monkeypatch):
    pooled, labels = examples(200, 11)
    units = np.arange(200)[::-1] // 2
    problem = pooled, SparseLabels.from_dense(labels), ModelSpec(class_num=11, prototypes=256), 0.7, units
    monkeypatch.setattr(solving, "CLASSES_AT_A_TIME", 10)
    logits = np.full(labels.shape, np.nan)
    for block in solving.left_out_logits(*problem):
        logits[np.ix_(block.pictures, block.classes)] = block.logits
        np.testing.assert_array_equal(block.labels, labels[np.ix_(block.pictures, block.classes)])
    assert (1 / (1 + np.exp(-logits))).mean(axis=0) == pytest.approx(labels.mean(axis=0), abs=0.02)
    assert solving.left_out_map(*problem) == pytest.approx(average_precision_score(labels[:, :-1], logits[:, :-1]))


def test_no_array_holds_every_picture_and_class(monkeypatch):
    for module in (solving, mirrors):
        monkeypatch.setattr(module, "CLASSES_AT_A_TIME", 64)
    monkeypatch.setattr(mirrors, "_MOST_PICTURES", 100)
    monkeypatch.setattr(solving.ridge, "ROWS_AT_A_TIME", 256)
    monkeypatch.setattr("resnet.training.solving.features._MOST_PICTURES", 100)
    monkeypatch.setattr("resnet.evaluation.spool.BLOCK_SCORES", 1 << 14)
    pooled, dense = examples(3000, 2000)
    labels = SparseLabels.from_dense(dense)
    tracemalloc.start()
    try:
        solving.solve_head(pooled, labels, ModelSpec(class_num=2000, prototypes=256), 0.7)
        mirrors.judge_mirrors(pooled, labels, 0.7)
        assert tracemalloc.get_traced_memory()[1] < dense.nbytes / 2
    finally:
        tracemalloc.stop()
