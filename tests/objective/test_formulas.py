"""Losses, optimisers and mixup against their published formulas, written out in NumPy."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from resnet.inputs.augmentation import mixup, mixup_lambda
from resnet.training import schedules
from resnet.training.loss import batch_loss, positive_weights
from resnet.training.optimizer import Optimizer
from tests.learners import resolved_run

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(0, 3, (6, 5)).astype(np.float32)
LABELS = RANDOM.choice([0, 0, 1, 0.8, -1], (6, 5)).astype(np.float32)
P = 1 / (1 + np.exp(-LOGITS.astype(float)))


def total(costs):
    return pytest.approx(costs[LABELS >= 0].sum() / len(LABELS), rel=1e-5)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_binary_cross_entropy(smoothing):
    y = LABELS * (1 - smoothing) + smoothing / 2
    loss = batch_loss(resolved_run(loss="bce", label_smoothing=smoothing), LOGITS, LABELS)
    assert float(loss) == total(-y * np.log(P) - (1 - y) * np.log(1 - P))


@pytest.mark.parametrize("margin", [0, 0.05])
def test_asymmetric_loss(margin):
    shifted = np.maximum(P - margin, 0)
    expected = -LABELS * (1 - P) * np.log(P) - (1 - LABELS) * shifted**4 * np.log(1 - shifted)
    assert float(batch_loss(resolved_run(loss="asl", asl_gamma_pos=1, asl_margin=margin), LOGITS, LABELS)) == total(
        expected
    )


def gradient_of(config, logits, labels):
    logits = tf.constant(logits, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = batch_loss(config, logits, np.float32(labels), class_weights=1.0)
    return tape.gradient(value, logits).numpy()


def test_hill_loss_lets_a_likely_missing_label_be():
    config, q = resolved_run(loss="hill"), 1 / (1 + np.exp(1 - LOGITS.astype(float)))
    expected = -LABELS * (1 - q) ** 2 * np.log(q) + (1 - LABELS) * (1.5 - P) * P**2
    assert float(batch_loss(config, LOGITS, LABELS)) == total(expected)
    [[unsure, sure]] = gradient_of(config, [[0, 5]], [[0, 0]])
    assert 0 < sure < unsure / 1000


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_softmax_treats_an_ignored_class_as_if_there_were_none(smoothing):
    config = resolved_run(loss="softmax", label_smoothing=smoothing)
    [[first, last]] = gradient_of(config, [[0.5, -1]], [[1, 0]])
    found = gradient_of(config, [[0.5, 2, -1]] * 2, [[1, -1, 0], [-1, -1, -1]])
    np.testing.assert_allclose(2 * found, [[first, 0, last], [0, 0, 0]], rtol=1e-5)


def test_weights_of_rare_classes_keep_the_total_and_are_bounded():
    assert positive_weights("balanced", np.array([90, 10, 20, 0])) == pytest.approx([4 / 9, 4, 2, 4])
    assert positive_weights("sqrt", np.array([16, 4, 1])) == pytest.approx([0.75, 1.5, 3])
    assert positive_weights("balanced", np.array([10**6, 1]))[1] == 100
    assert positive_weights("sqrt", np.zeros(3, int)) == ()


@pytest.mark.parametrize("loss", ["bce", "softmax"])
def test_class_weights_reach_only_positives(loss):
    plain, labels = resolved_run(loss=loss), np.float32([[1, 0, -1], [0, 1, 0]])
    weighted, logits = dataclasses.replace(plain, positive_weights=(3.0, 0.5, 7.0)), LOGITS[:2, :3]
    factors = [[3, 1, 1], [1, 0.5, 1]] if loss == "bce" else [[3], [0.5]]
    expected = gradient_of(plain, logits, labels) * factors
    np.testing.assert_allclose(gradient_of(weighted, logits, labels), expected, rtol=1e-5, atol=1e-6)


def test_softmax_with_smoothing():
    one_hot = np.eye(5, dtype=np.float32)[[0, 1, 2, 3, 4, 0]]
    log_p = LOGITS - np.log(np.exp(LOGITS).sum(1, keepdims=True))
    loss = batch_loss(resolved_run(loss="softmax", label_smoothing=0.1), LOGITS, one_hot)
    assert float(loss) == pytest.approx(-((0.9 * one_hot + 0.02) * log_p).sum() / 6, rel=1e-5)


@pytest.mark.parametrize("loss", ["mlimages", "bce", "asl", "hill", "softmax"])
def test_extreme_logits_stay_finite(loss):
    logits = tf.constant([[80.0, -80.0, 80.0, -80.0, 0.0]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = batch_loss(resolved_run(loss=loss, asl_gamma_neg=0.5), logits, np.array([[1, 1, 0, 0, 0]], np.float32))
    assert np.isfinite(value)
    assert np.isfinite(tape.gradient(value, logits)).all()


def reference_update(kind, name, w, g, state, rate, count, decay):
    if kind == "sgd":
        return w - rate * (g + decay * w)
    if kind == "mom":
        state["v"] = 0.9 * state.get("v", 0) + g + decay * w
        return w - rate * state["v"]
    if kind == "lars":
        local = 0.001 * np.linalg.norm(w) / (np.linalg.norm(g) + decay * np.linalg.norm(w)) if "kernel" in name else 1
        state["v"] = 0.9 * state.get("v", 0) + rate * local * (g + decay * w)
        return w - state["v"]
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    return w - rate * (state["m"] / (1 - 0.9**count) / (np.sqrt(state["v"] / (1 - 0.999**count)) + 1e-8) + decay * w)


@pytest.mark.parametrize("kind", ["sgd", "mom", "lars", "adamw"])
@pytest.mark.parametrize("norm_share", [0, 0.1])
def test_updates_with_weight_decay_and_a_changing_rate(kind, norm_share):
    generator = np.random.default_rng(1)
    decays = {"a/kernel": 0.3, "a/bias": 0.3, "a/gamma": 0.3 * norm_share, "a/beta": 0.3 * norm_share}
    expected = {name: generator.normal(size=7) for name in decays}
    variables = {name: tf.Variable(value, dtype=tf.float32) for name, value in expected.items()}
    config = resolved_run(optimizer=kind, weight_decay=0.3, bn_weight_decay=norm_share)
    factors = {"a/kernel": 0.5, "a/bias": 1, "a/gamma": 2, "a/beta": 1}
    optimizer = Optimizer(config, variables, rate_factors=factors)
    states = {name: {} for name in decays}
    for count, rate in enumerate([0.5, 0.1, 0.3], start=1):
        gradients = {name: generator.normal(size=7) for name in decays}
        optimizer.apply(
            {k: tf.constant(g, tf.float32) for k, g in gradients.items()}, tf.constant(rate), tf.constant(count * 1.0)
        )
        for name, decay in decays.items():
            expected[name] = reference_update(
                kind, name, expected[name], gradients[name], states[name], rate * factors[name], count, decay
            )
            np.testing.assert_allclose(variables[name], expected[name], atol=3e-5)


@pytest.mark.parametrize("momentum", [0, 1e-30, 0.1])
def test_weight_decay_needs_no_momentum(momentum):
    variables = {"a/kernel": tf.Variable([2.0])}
    optimizer = Optimizer(resolved_run(weight_decay=0.25, opt_momentum=momentum), variables)
    optimizer.apply({"a/kernel": tf.constant([1.0])}, tf.constant(0.5), tf.constant(1.0))
    np.testing.assert_allclose(variables["a/kernel"], [2 - 0.5 * (1 + 0.25 * 2)], rtol=1e-6)


def test_mixup_blends_neighbours_and_keeps_ignored_labels_ignored():
    images, labels = mixup(tf.constant([0.0, 4, 8, 12]), tf.constant([[1.0, -1], [0, 1], [1, 0], [1, 1]]), 0.75)
    np.testing.assert_array_equal(images, [1, 3, 9, 11])
    np.testing.assert_array_equal(labels, [[0.75, -1], [0.25, -1], [1, 0.25], [1, 0.75]])
    shares = [mixup_lambda(0.4, 7, position) for position in range(1000)]
    assert (np.mean(shares), np.var(shares)) == pytest.approx((0.5, 1 / (4 * (2 * 0.4 + 1))), rel=0.08)


def test_moving_statistics_forget_their_start_at_once_unless_fixed():
    assert [schedules.batch_norm_decay(step, None) for step in (0, 10, 10**6)] == [0, 0.5, 0.997]
    assert schedules.batch_norm_decay(0, 0.9) == 0.9
