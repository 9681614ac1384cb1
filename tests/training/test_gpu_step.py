"""The step that a GPU takes, on a CPU: flat variables, XLA, segments and compression."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from resnet.comm.collectives import SingleRank
from resnet.training.trainer import MicroBatch, Trainer
from resnet.training.update import allreduce
from resnet.training.update.segments import Segments
from tests.learners import Clones, make_learner, random_batch, update, values_of

CLASSES = 600  # enough for the head to travel as columns


def sparse_batch(seed):
    batch = random_batch(seed, class_num=CLASSES)
    return dataclasses.replace(batch, labels=batch.labels * (np.arange(CLASSES) % 20 == seed))


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=tolerance, atol=tolerance, err_msg=name, strict=True)


def test_segments_share_their_work_and_wait_for_no_later_one():
    calls = []

    def counted(name, value):
        return tf.ensure_shape(tf.numpy_function(lambda x: calls.append(name) or x, [value], tf.float32, False), [3])

    def compute(weights, batch):
        shared = counted("shared", batch * weights * tf.constant(captured))
        return [shared + 1, counted("second", shared * weights), counted("third", shared[::-1] + batch)]

    captured, weights, batch = np.float32(2), tf.constant([1.0, 2.0, 3.0]), tf.constant([4.0, 5.0, 6.0])
    first = tf.function(lambda: next(Segments(compute, tf.function, False)(weights, batch)), autograph=False)()
    assert (first.numpy().tolist(), calls) == ([9, 21, 37], ["shared"])
    calls.clear()
    results = tf.function(lambda: list(Segments(compute, tf.function, False)(weights, batch)), autograph=False)()
    assert np.array(results).tolist() == [[9, 21, 37], [8, 40, 108], [40, 25, 14]]
    assert sorted(calls) == ["second", "shared", "third"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "lars", "ema_decay": 0.9, "bn_weight_decay": 0.1, "clip_grad_norm": 1, "mixup": 0.4},
        {"optimizer": "sgd", "freeze_stages": 2, "freeze_bn": True, "architecture": "v1.5", "loss": "asl"},
    ],
    ids=["lars", "frozen"],
)
def test_flat_variables_learn_what_separate_ones_do(settings):
    settings = settings | {"weight_decay": 0.1, "lr": 0.01}
    flat, separate = make_learner(xla=True, **settings), make_learner(**settings)
    found, expected = update(flat, random_batch(0)), update(separate, random_batch(0))
    assert (found.cost, found.penalty) == pytest.approx((expected.cost, expected.penalty), rel=1e-4)
    assert_close(values_of(flat), values_of(separate), 2e-4)
    pixels = random_batch(1).images
    logits = [learner.network_to_evaluate().infer(pixels)[1] for learner in (flat, separate)]
    np.testing.assert_allclose(*logits, rtol=1e-2, atol=1e-3)


@pytest.mark.slow
def test_the_gpus_step_skips_what_is_not_finite_and_resumes_exactly():
    settings = {"xla": True, "compression": "fp16", "ema_decay": 0.9, "optimizer": "adamw"}
    learner = make_learner(CLASSES, ranks=Clones(2), **settings)
    assert len(learner.network.variables) == 4  # kernels, the head, batch norm, and its statistics
    assert update(learner, sparse_batch(0)).applied
    saved, copy = learner.state_dict(), values_of(learner)
    assert not update(learner, dataclasses.replace(sparse_batch(1), images=sparse_batch(1).images * np.nan)).applied
    np.testing.assert_equal(values_of(learner), copy)

    resumed = Trainer(learner.run, saved, dataclasses.replace(learner.state), Clones(2))
    assert update(learner, sparse_batch(2)).applied
    np.testing.assert_equal(saved, copy)
    update(resumed, sparse_batch(2))
    np.testing.assert_equal(values_of(resumed), values_of(learner))
    assert copy.keys() == values_of(make_learner(CLASSES, **settings | {"xla": False})).keys()


def test_only_classes_with_a_weight_travel_and_the_result_is_the_same(monkeypatch):
    def train():
        ranks = Clones(2)
        learner = make_learner(CLASSES, ranks=ranks, compression="fp16", global_batch_size=8)
        for seed in (0, 2):
            update(learner, sparse_batch(seed), sparse_batch(seed + 1))
        return values_of(learner), int(ranks.sent)

    sparse, sent = train()
    monkeypatch.setattr(allreduce, "sends_columns", lambda *_: False)
    dense, all_sent = train()
    np.testing.assert_equal(sparse, dense)
    assert (all_sent - sent) in (2 * 32 * (CLASSES - 128), 32 * (2 * CLASSES - 384))


def ops_of(graph_def):
    """Each node that a GPU would run, and whether XLA compiles it."""
    functions = {function.signature.name: function for function in graph_def.library.function}

    def walk(nodes, in_xla):
        for node in nodes:
            if "CPU" not in node.device:
                yield node, in_xla
                compiles = in_xla or node.attr["_XlaMustCompile"].b
                for name in [attribute.func.name for attribute in node.attr.values() if attribute.func.name]:
                    yield from walk(functions[name].node_def, compiles)

    return walk(graph_def.node, False)


def has_kernel(node, devices):
    def allows(constraint):
        given = node.attr[constraint.name]
        return set(given.list.type or [given.type]) - {0} <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(kernel.device_type in devices and all(map(allows, kernel.constraint)) for kernel in registered)


def without_a_gpu_kernel(graph_def):
    tf.function(lambda: tf.zeros([]) + 1, jit_compile=True)()  # XLA registers its kernels on first use
    ops = [(node, in_xla) for node, in_xla in ops_of(graph_def) if node.op != "Placeholder"]
    return {node.op for node, in_xla in ops if not has_kernel(node, ["XLA_GPU_JIT"] if in_xla else ["GPU", "DEFAULT"])}


@pytest.mark.parametrize("in_xla", [False, True])
def test_an_op_without_a_gpu_kernel_is_noticed(in_xla):
    inner = tf.function(lambda x: tf.strings.to_number(tf.strings.as_string(x)), jit_compile=in_xla)
    graph = tf.function(lambda x: inner(x)).get_concrete_function(tf.zeros([])).graph
    assert without_a_gpu_kernel(graph.as_graph_def()) >= {"AsString", "StringToNumber"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, {"xla": True, "data_format": "NCHW", "compression": "fp16", "ema_decay": 0.9}),
        (2, {"xla": True, "precision": "float16", "optimizer": "lars", "loss": "asl", "global_batch_size": 8}),
        (1, {"xla": True, "precision": "bfloat16", "optimizer": "adamw", "loss": "softmax", "architecture": "v1.5"}),
        (2, {"xla": False, "sync_bn": True, "precision": "float16", "compression": "fp16", "clip_grad_norm": 1}),
        (2, {"xla": False, "data_format": "NCHW", "optimizer": "adamw", "loss": "asl", "architecture": "v1.5"}),
        (1, {"xla": False, "precision": "bfloat16", "optimizer": "lars", "freeze_bn": True, "mixup": 0.4}),
    ],
)
def test_every_op_has_a_gpu_kernel_or_an_xla_lowering(ranks, settings, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    learner = make_learner(CLASSES, ranks=Clones(ranks) if ranks > 1 else SingleRank(), **settings)
    batch = MicroBatch(tf.zeros([4, 48, 48, 3], tf.uint8), tf.zeros([4, CLASSES]))
    inputs = learner.step_inputs(np.ones(CLASSES, np.float32))
    batches, columns = [batch] * learner.run.batch.accumulation_steps, learner._columns(inputs.class_weights)
    graphs = [
        tf.function(learner.enqueue).get_concrete_function(batches, inputs, columns),
        tf.function(learner.penalty).get_concrete_function(),
        learner.network._infer.graph.get_concrete_function(),
    ]
    definitions = [function.graph.as_graph_def() for function in graphs]
    assert [without_a_gpu_kernel(definition) for definition in definitions] == [set()] * 3
    assert ("Conv2DBackpropFilter", settings["xla"]) in {(node.op, in_xla) for node, in_xla in ops_of(definitions[0])}
