"""One update of the real step, in its variations."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from resnet.training.state import TrainState
from resnet.training.trainer import MicroBatch
from tests.learners import Clones, make_learner, random_batch, update, values_of

KERNEL = "model/stages_3_block_1/conv2_b2/conv2d/kernel"


def test_a_step_that_is_not_finite_leaves_no_trace():
    learner, batch = make_learner(ema_decay=0.9), random_batch(0)
    update(learner, batch)
    before = values_of(learner)
    assert not update(learner, dataclasses.replace(batch, images=batch.images * np.nan)).applied
    np.testing.assert_equal(values_of(learner), before)
    assert (learner.state.step, learner.state.position, learner.state.skipped_in_a_row) == (1, 8, 1)


def test_a_snapshot_keeps_its_values_while_training_goes_on():
    learner = make_learner(ema_decay=0.9, optimizer="adamw")
    snapshot, copy = learner.state_dict(), values_of(learner)
    update(learner, random_batch(0))
    np.testing.assert_equal({name: np.array(value) for name, value in snapshot.items()}, copy)
    assert not np.array_equal(values_of(learner)[KERNEL], copy[KERNEL])


def test_clipping_and_weight_averaging_follow_their_formulas():
    learner = make_learner(optimizer="sgd", lr=1, weight_decay=0, clip_grad_norm=0.5, ema_decay=0.05)
    before = values_of(learner)
    update(learner, random_batch(0))
    after = values_of(learner)
    moves = [after[name] - before[name] for name in before if name.startswith("model/") and "moving" not in name]
    assert learner.state.gradient_norm > 1
    assert np.sqrt(sum((move**2).sum() for move in moves)) == pytest.approx(0.5, rel=1e-4)
    averaged = after[KERNEL.replace("model/", "ema/")]
    np.testing.assert_allclose(averaged, 0.05 * before[KERNEL] + 0.95 * after[KERNEL], atol=1e-7)
    np.testing.assert_array_equal(learner.network_to_evaluate().variables[KERNEL.removeprefix("model/")], averaged)


def test_with_frozen_batch_norm_two_micro_batches_equal_one_of_twice_the_size():
    whole, halves = make_learner(freeze_bn=True, batch_size=8), make_learner(freeze_bn=True, global_batch_size=8)
    before, batch = values_of(whole), random_batch(0, count=8)
    parts = [dataclasses.replace(batch, images=batch.images[i : i + 4], labels=batch.labels[i : i + 4]) for i in (0, 4)]
    assert update(halves, *parts).cost == pytest.approx(update(whole, batch).cost, rel=1e-5)
    accumulated = values_of(halves)
    for name, value in values_of(whole).items():
        np.testing.assert_allclose(accumulated[name], value, rtol=1e-3, atol=1e-4, err_msg=name)
        assert "batch_normalization" not in name or np.array_equal(value, before[name])


def test_three_micro_batches_send_no_more_than_one():
    sent = []
    for count in (1, 3):
        ranks = Clones(2)
        update(make_learner(ranks=ranks, global_batch_size=4 * count), *map(random_batch, range(count)))
        sent.append(int(ranks.sent))
    assert sent[0] == sent[1] > 0


@pytest.mark.parametrize("kernels", ["tensorflow", "auto"])
def test_frozen_stages_have_no_backward_pass(kernels):
    learner = make_learner(cpu_kernels=kernels, freeze_stages=3)
    inputs = learner.step_inputs(np.ones(5, np.float32))
    weights = {name: variable.value() for name, variable in learner.network.variables.items()}
    batch = MicroBatch(tf.zeros([2, 48, 48, 3]), tf.zeros([2, 5]))
    graph = tf.function(learner.forward_backward).get_concrete_function(weights, batch, inputs).graph
    calls = [op.type for op in graph.get_operations()]
    forward, backward = ("Convolve", "InputGradient") if learner.network.kernels else ("Conv2D", "BackpropFilter")
    assert sum(forward in name and "Backprop" not in name for name in calls) == 21
    assert sum(backward in name for name in calls) == 5  # the last stage


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_comes_close_to_float32(precision):
    half = make_learner(
        precision=precision,
        cpu_kernels="tensorflow",
        state=TrainState(loss_scale=8.0 if precision == "float16" else 1.0),
    )
    full = make_learner()
    assert update(half, random_batch(0)).cost == pytest.approx(update(full, random_batch(0)).cost, rel=0.05)
    assert half.state.gradient_norm == pytest.approx(full.state.gradient_norm, rel=0.3)


def test_the_loss_scale_halves_on_overflow_and_doubles_when_calm():
    state = TrainState(loss_scale=2)
    state.count_skip(scales_loss=True)
    assert (state.loss_scale, state.skipped_in_a_row) == (1, 0)
    state.count_skip(scales_loss=True)
    assert (state.loss_scale, state.skipped_in_a_row) == (1, 1)
    for _ in range(2000):
        state.count_update(1.0, scales_loss=True)
    assert (state.loss_scale, state.skipped_in_a_row) == (2, 0)
