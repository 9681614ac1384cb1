"""Inference with folded, prepared weights gives the numbers of the plain layers."""

import numpy as np
import pytest
import tensorflow as tf

import resnet
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.kernels.ops import Kernels
from resnet.model.network import Network
from tests.gradients import assert_close
from tests.learners import KERNEL_SETS, formula_weights, make_learner, random_batch, update, values_of

CHOICES = [*KERNEL_SETS, "tensorflow"]
STANDARD = {"architecture": "v1.5", "depth": 18, "width": 8}
DINO = {"architecture": "dinov2", "depth": 2, "width": 24}


@resnet.register_backbone("tangled", stages=["a1*", "a[2-9]*", "[bc]*"])
def tangled(layers, images):
    """Results that are read twice, and layers in orders that must not be folded."""
    shared = layers.conv("a1", images, 16, 3, 2)
    normed = layers.norm("a2", shared)
    x = layers.add(layers.relu(normed), layers.scale("a3", layers.bias("a4", shared)))
    x = layers.relu(layers.norm("a5", x))
    x = layers.conv("a6", layers.relu(layers.norm("a7", layers.gelu(x))), 16, 1)
    x = layers.add(normed, layers.relu(layers.add(x, x)))
    gain = layers.parameter("b1", [16], mean=1)
    x = layers.conv("a8", layers.apply(lambda x, gain: x * gain, x, gain), 16, 3)  # frozen, after one that learns
    return layers.norm("c2", layers.max_pool(layers.add(shared, layers.dense("c1", layers.concat(x, x), 16))))


def model_of(**shape):
    spec = ModelSpec(**{"class_num": 7, "image_size": 56, **shape})
    return spec, formula_weights(spec)


def pictures(count, side=56):
    return np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)


@pytest.mark.parametrize(
    "shape",
    [
        {"depth": 18, "width": 16},
        {"depth": 26, "width": 4, "eval_flips": "both"},
        {**STANDARD, "width": 16},
        {"architecture": "seresnextt_32x4d", "depth": 26, "width": 16, "head": "csra"},
        {"architecture": "resnetd", "depth": 26, "width": 4},
        {**DINO, "head": "max", "eval_flips": "horizontal"},
        {**DINO, "architecture": "vit"},
        {**DINO, "architecture": "siglip"},
        {"architecture": "tangled"},
    ],
    ids=str,
)
def test_every_backbone(shape):
    spec, weights = model_of(**shape)
    exact = Network(spec, weights).infer(pictures(3))
    for choice in CHOICES:
        network = Network.frozen(spec, weights, InferenceSettings(cpu_kernels=choice))
        assert_close(network.infer(pictures(3)), exact, 2e-5)


@pytest.mark.parametrize("shape", [{**STANDARD, "width": 16, "image_size": 224}, {**DINO, "image_size": 224}], ids=str)
def test_the_batch_does_not_change_a_pictures_features(shape):
    network, pixels = Network.frozen(*model_of(**shape)), pictures(11, 224)
    alone = [network.features(network.normalise(one[None]))[0] for one in pixels]
    np.testing.assert_array_equal(network.features(network.normalise(pixels)), alone)
    np.testing.assert_array_equal(network.maps(pixels), [network.maps(one[None])[0] for one in pixels])


@pytest.fixture
def packed(monkeypatch):
    sides, pack = [], Kernels.pack
    monkeypatch.setattr(
        Kernels, "pack", lambda self, kernel, how: sides.append(kernel.shape) or pack(self, kernel, how)
    )
    return sides


def test_each_kernel_is_packed_once_and_no_batch_norm_runs(packed, monkeypatch):
    monkeypatch.delattr(tf.raw_ops, "FusedBatchNormV3")
    spec, weights = model_of(**STANDARD)
    network = Network.frozen(spec, weights)
    for count in (3, 3, 1):
        network.infer(pictures(count))
    assert len(packed) == sum(value.ndim == 4 for value in weights.values())


@pytest.mark.parametrize(("freeze_bn", "folded"), [(True, 1 + 4 + 5), (False, 0)])
def test_frozen_stages_are_packed_once_unless_their_statistics_move(packed, freeze_bn, folded):
    learner = make_learner(architecture="v1.5", freeze_stages=2, freeze_bn=freeze_bn)
    for seed in range(2):
        assert update(learner, random_batch(seed)).applied
    assert len(packed) == folded


def test_a_frozen_layer_passes_on_the_gradient_of_one_that_learns():
    changes = []
    for choice in ("tensorflow", "auto"):
        learner = make_learner(
            architecture="tangled", freeze_stages=1, freeze_bn=True, image_size=48, cpu_kernels=choice
        )
        before = values_of(learner)
        assert update(learner, random_batch(0)).applied
        changes.append(values_of(learner)["model/b1/value"] - before["model/b1/value"])
    assert changes[0].all()
    assert_close(changes[1:], changes[:1], 1e-3)


def test_evaluation_in_training_follows_the_weights():
    learner = make_learner(architecture="v1.5", lr=0.1)
    for seed in range(2):
        update(learner, random_batch(seed))
        assert_close(learner.network.for_inference().infer(pictures(2)), learner.network.infer(pictures(2)), 2e-5)


@pytest.mark.parametrize(
    ("shape", "precision", "least", "most"),
    [(STANDARD, "float32", 0, 2e-5), (STANDARD, "float16", 1e-5, 1e-2), (DINO, "bfloat16", 1e-4, 5e-2)],
    ids=str,
)
def test_a_gpus_path_compiles_once_and_fills_up_a_short_batch(shape, precision, least, most):
    spec, weights = model_of(**shape)
    network = Network.frozen(spec, weights, InferenceSettings(xla=True, precision=precision))
    exact = Network(spec, weights).infer(pictures(4))[1]
    for count in (4, 3):
        assert least <= np.abs(network.infer(pictures(count))[1] - exact[:count]).max() / np.abs(exact).max() < most
    assert network._infer.graph.experimental_get_tracing_count() == 1


def test_with_a_gpu_xla_is_the_default_from_the_second_batch(monkeypatch):
    spec, weights = model_of(**STANDARD)
    exact = Network(spec, weights).infer(pictures(2))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    network = Network.frozen(spec, weights)
    for traces in (0, 1):
        assert_close(network.infer(pictures(2)), exact, 2e-5)
        assert network._infer.graph.experimental_get_tracing_count() == traces
    assert network._infer.graph._jit_compile
    assert not Network.frozen(*model_of(architecture="tangled"))._infer.graph._jit_compile


def test_numbers_beyond_float16_are_refused():
    spec, weights = model_of(**STANDARD)
    weights["bn1/gamma"] *= 1e5
    with pytest.raises(UserError, match="outgrow float16; use --precision=bfloat16"):
        Network.frozen(spec, weights, InferenceSettings(precision="float16")).infer(pictures(1))
