"""What networks and losses of other shapes than ours need."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tensorflow as tf

import resnet
from resnet.config.model import ModelSpec
from resnet.export.onnx_model import build_onnx
from resnet.model.backend import Backend
from resnet.model.layers import BatchStatistics, PlainLayers
from resnet.model.network import Network
from resnet.model.pretrained import Pretrained, load_weights
from resnet.model.structure import structure_of
from resnet.model.variables import initial_weights
from resnet.training.loss import batch_loss
from tests.learners import Clones, make_learner, random_batch, resolved_run, update


@resnet.register_backbone("odd", stages=["*"])
def odd(layers, images):
    x = layers.max_pool(layers.conv("stem", images, layers.channels(images) * 2, 5, 3))  # pools negative values too
    branch = layers.norm("b", layers.conv("a", x, np.int64(layers.channels(x)), 3))
    return layers.add(layers.dropout(branch, 0.1), layers.norm("projection", x))  # in timm's order


ODD = ModelSpec(architecture="odd", class_num=3, image_size=18)


def test_the_longer_path_is_the_residual_branch():
    assert structure_of(ODD).branch_ends == ["b/gamma"]


@resnet.register_head("everything")
def everything(layers, x, class_num):
    x = layers.gelu(layers.layer_norm("map/norm", layers.dense("map/dense", layers.average_pool(x), 4)))
    x = layers.multiply(layers.scale("map/scale", layers.concat(x, layers.sigmoid(x))), layers.concat(x, x))
    pools = layers.max(x), layers.softmax_pool(x, layers.dense("scores", x, 1)), layers.mean(x)
    x = layers.layer_norm("vector/norm", layers.norm("vector/bn", layers.concat(*pools)))
    return layers.bias("out", layers.unit_dense("out", x, class_num))


@pytest.mark.parametrize("head", ["csra", "everything"])
def test_onnx_agrees_with_tensorflow(head):
    spec, random = dataclasses.replace(ODD, head=head), np.random.default_rng(0)
    weights = {name: value + random.random(value.shape, "f") / 4 for name, value in initial_weights(spec, 0).items()}
    pixels = np.random.default_rng(0).integers(0, 256, (2, 18, 18, 3), np.uint8)
    session = onnxruntime.InferenceSession(build_onnx(Pretrained(spec, weights, "timm"), False).SerializeToString())
    for found, expected in zip(
        session.run(["features", "logits"], {"images": pixels}), Network(spec, weights).infer(pixels), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    "head",
    [
        lambda layers, x, n: layers.softmax_pool(layers.dense("c", x, n), layers.dense("d", x, 1)),
        lambda layers, x, n: layers.layer_norm("d", layers.dense("c", layers.mean(x), n)),
        lambda layers, x, n: layers.unit_dense("c", layers.mean(x), n),
    ],
)
def test_a_head_that_mixes_classes_or_lacks_a_bias_has_no_classifier(head):
    resnet.register_head("mixing")(head)
    assert structure_of(dataclasses.replace(ODD, head="mixing")).classifier is None


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_batch_norm_of_a_vector_is_over_the_batch(layout):
    x, statistics = np.random.default_rng(0).random((6, 3), "f"), BatchStatistics()
    values = {f"bn/{kind}": tf.ones(3) for kind in ("gamma", "beta", "moving_mean", "moving_variance")}
    y = PlainLayers(values, 1e-4, Backend(layout=layout), statistics).norm("bn", tf.constant(x))
    np.testing.assert_allclose(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-4) + 1, atol=1e-5)
    np.testing.assert_allclose(statistics.values["bn/moving_mean"], x.mean(0), atol=1e-6)


def test_a_loss_that_asks_for_the_mask_can_leave_ignored_labels_alone():
    @resnet.register_loss("ranking")
    def ranking(logits, labels, mask):
        return labels * (tf.reduce_sum(tf.exp(logits) * (1 - labels) * mask, 1, keepdims=True) - logits)

    logits = tf.zeros([1, 3])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = batch_loss(resolved_run(loss="ranking"), logits, np.float32([[1, 0, -1]]))
    assert tape.gradient(loss, logits).numpy().tolist() == [[-1, 1, 0]]


def test_parameters_take_pytorchs_tensors_as_they_are(tmp_path):
    @resnet.register_backbone("depthwise", stages=["*"])
    def depthwise(layers, images):
        def convolve(x, kernel, shift):
            return tf.nn.depthwise_conv2d(x, tf.transpose(kernel, [2, 3, 0, 1]), [1] * 4, "SAME") + shift

        return layers.apply(
            convolve, images, layers.parameter("dw.weight", [3, 1, 5, 5]), layers.parameter("shift", [3])
        )

    tensors = {"dw.weight": np.arange(75, dtype=np.float32).reshape(3, 1, 5, 5), "shift": np.float32([1, 2, 3])}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    weights = load_weights(tmp_path, ModelSpec(architecture="depthwise", class_num=2)).weights
    np.testing.assert_equal(weights, {f"{name}/value": value for name, value in tensors.items()})


@pytest.mark.slow
def test_a_loop_trains_under_xla_on_several_ranks():
    @resnet.register_head("looped")
    def looped(layers, x, class_num):
        pooled = layers.apply(lambda x: tf.map_fn(lambda one: tf.reduce_mean(one * one, [0, 1]), x), x)
        return layers.dense("out", pooled, class_num)

    settings = {"backbone": "odd", "head": "looped", "image_size": 48, "xla": True}
    several, one = make_learner(ranks=Clones(2), **settings), make_learner(**settings)
    assert update(several, random_batch(0)).cost == pytest.approx(update(one, random_batch(0)).cost, rel=1e-4)
    assert several.state.gradient_norm == pytest.approx(one.state.gradient_norm, rel=1e-3)
