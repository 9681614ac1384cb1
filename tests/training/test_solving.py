"""The kernel head's closed form, against scikit-learn and against leaving pictures out one by one."""

import dataclasses

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score

from resnet.config.model import ModelSpec
from resnet.evaluation.cache.labels import SparseLabels
from resnet.model.backend import Backend
from resnet.model.frozen import pooled
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.training.solving import calibration, gram, ridge, solve_head

RANDOM = np.random.default_rng(0)
ROWS, TARGETS = RANDOM.normal(size=(30, 4)), RANDOM.normal(size=(30, 3))


def halves(rows):
    return np.hsplit(rows, 2)


@pytest.mark.parametrize("count", [10, 50])
def test_ridge_is_scikit_learns_and_a_left_out_score_is_that_of_the_others_head(count, monkeypatch):
    monkeypatch.setattr(ridge, "ROWS_AT_A_TIME", 7)
    monkeypatch.setattr(gram, "_STRIP", 4)
    features = np.sin(ROWS @ np.random.default_rng(1).normal(size=(4, count)))
    units, reference = np.append([0, 1, 1, 1], np.arange(2, 28)), Ridge(0.3, fit_intercept=False)
    solution = ridge.solver_for(halves, count, features, [TARGETS.__getitem__], units)(0.3, 0)
    np.testing.assert_allclose(solution.coefficients(), reference.fit(features, TARGETS).coef_.T, atol=1e-8)
    for unit in (0, 1):
        own, others = np.flatnonzero(units == unit), reference.fit(features[units != unit], TARGETS[units != unit])
        np.testing.assert_allclose(solution.left_out[own], others.predict(features[own]))


@pytest.mark.parametrize("count", [10, 50])
def test_every_picture_is_left_out_with_its_unit_however_large(count, monkeypatch):
    monkeypatch.setattr(ridge, "ROWS_AT_A_TIME", 7)
    monkeypatch.setattr(ridge, "_COLUMNS_AT_A_TIME", 4)
    features = np.sin(ROWS @ np.random.default_rng(1).normal(size=(4, count)))
    units, found = np.repeat(np.arange(8), [1, 4, 3, 1, 9, 1, 6, 5]), np.full_like(TARGETS, np.nan)
    solution = ridge.solver_for(halves, count, features, [TARGETS.__getitem__], units)(0.3, 0)
    for span, left_out in solution.all_left_out(features):
        found[span] = left_out
    for unit in range(8):
        others = Ridge(0.3, fit_intercept=False).fit(features[units != unit], TARGETS[units != unit])
        np.testing.assert_allclose(found[units == unit], others.predict(features[units == unit]))


def test_calibration_is_logistic_regression_on_the_known_labels():
    random = np.random.default_rng(1)
    scores = random.uniform(size=(20_000, 2))
    labels = (random.uniform(size=scores.shape) < 1 / (1 + np.exp([3, 5] - scores * [5, 9]))).astype(float)
    labels[:5000] = -1
    for column, line in enumerate(zip(*calibration.to_logits([(scores, labels)], "sigmoid"), strict=True)):
        reference = LogisticRegression(C=1e6).fit(scores[5000:, [column]], labels[5000:, column])
        assert line == pytest.approx((reference.coef_[0, 0], reference.intercept_[0]), abs=0.05)


def head_logits(maps, labels, new_maps, **settings):
    spec = ModelSpec(architecture="v1.5", depth=18, width=1, head="kernel", class_num=labels.shape[1], **settings)
    spec = dataclasses.replace(spec, random_features=True)
    weights = initial_weights(spec, 0) | solve_head(pooled(maps), SparseLabels.from_dense(labels), spec, 0.7)
    return Network(spec, weights, Backend(head_only=True)).infer(new_maps)[1]


def rings(count, seed, mirrors=1):
    """Maps of 8 channels, whose first class no line divides."""
    random = np.random.default_rng(seed)
    points = random.normal(size=(count, 2))
    rows = np.c_[points, points * 2 + 1, np.ones(count), random.normal(0, 1, (count, 3))]
    maps = np.tile(rows[:, None, None, None], (1, mirrors, 1, 2, 1)).astype(np.float32)
    return maps, np.c_[points.prod(axis=1) > 0, points[:, 0] > 0].astype(np.float32)


@pytest.mark.parametrize(("prototypes", "mirrors"), [(2048, 1), (1024, 2)])
def test_a_solved_head_gives_probabilities_for_what_no_line_divides(prototypes, mirrors):
    (maps, labels), (new_maps, truth) = rings(1100, 0, mirrors), rings(300, 1, mirrors)
    labels[::5, 0] = -1
    logits = head_logits(maps, labels, new_maps, prototypes=prototypes)
    assert average_precision_score(truth, logits) > 0.9
    assert (1 / (1 + np.exp(-logits))).mean(axis=0) == pytest.approx(truth.mean(axis=0), abs=0.06)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("prototypes", [3, 2048])
def test_copies_of_one_picture_and_classes_without_examples_stay_finite(activation, prototypes):
    maps = np.repeat(rings(1, 0)[0], 6, axis=0)
    labels = np.array([[1, 0, -1, 0], [1, 0, -1, 1]] * 3, np.float32)
    logits = head_logits(maps, labels, maps, prototypes=prototypes, activation=activation)
    assert np.isfinite(logits).all()
    assert (logits[:, 0] > logits[:, 1]).all()
