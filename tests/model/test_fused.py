"""The layers that XLA compiles, against TensorFlow's own and the gradients that it works out for them."""

import re

import numpy as np
import pytest
import tensorflow as tf

from resnet.model import functional
from resnet.model.backend import Backend
from resnet.model.fused import gradients
from resnet.model.layers import PlainLayers
from resnet.parts.backbones import BACKBONES
from resnet.training.trainer import MicroBatch
from tests.gradients import assert_close, with_gradients
from tests.learners import make_learner

EPSILON = 1e-5


def normal(*shapes, seed=0):
    generator = np.random.default_rng(seed)
    return [tf.constant(generator.normal(size=shape), tf.float32) for shape in shapes]


def assert_alike(fused, plain, inputs, tolerance):
    compiled = tf.function(fused, jit_compile=True, autograph=False)
    assert_close(with_gradients(compiled, *inputs), with_gradients(plain, *inputs), tolerance)


@pytest.mark.parametrize("rectify", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 7, 6), (8, 64, 64, 16)], ids=["small", "large"])
def test_batch_norm(shape, rectify):
    def fused(x, gamma, beta):
        y, *sums = gradients.batch_norm(x, gamma, beta, EPSILON, rectify)
        mean, variance = functional.moments(*sums, count := np.prod(shape[:3]))
        return y, mean, functional.unbiased(variance, count)

    def plain(x, gamma, beta):
        y, *moments = functional.batch_norm(x, gamma, beta, EPSILON, "NHWC")
        return tf.nn.relu(y) if rectify else y, *moments

    x, gamma, beta = normal(shape, shape[-1:], shape[-1:])
    inputs = tf.round(x * 3 + 2), gamma, beta  # few values, so that none is within rounding of the ReLU's corner
    assert_alike(fused, plain, inputs, 1e-3)


@pytest.mark.parametrize("dtype, tolerance", [(tf.float16, 2e-3), (tf.bfloat16, 1.6e-2)])
def test_a_norm_folded_into_its_kernel_loses_no_more_than_the_type_does(dtype, tolerance):
    """Its input follows a ReLU, so its mean is far from 0, and one filter has a gamma of 0."""

    def folded(x, *weights):
        y, *moments = gradients.conv_batch_norm(tf.cast(x, dtype), *weights, EPSILON)
        return tf.cast(y, tf.float32), *moments

    def plain(x, kernel, gamma, beta):
        return functional.batch_norm(tf.nn.conv2d(x, kernel, 1, "VALID"), gamma, beta, EPSILON, "NHWC")

    x, kernel, gamma, beta = normal((4, 12, 12, 8), (1, 1, 8, 32), (32,), (32,))
    inputs = tf.cast(tf.cast(tf.nn.relu(x + 1), dtype), tf.float32), kernel, gamma * np.arange(32).clip(0, 1), beta
    assert_alike(folded, plain, inputs, tolerance)


@pytest.mark.parametrize("sides", [(8, 6), (7, 9), (1, 2)])
def test_max_pooling_is_exact_also_among_equal_values(sides):
    x = tf.round(normal((2, *sides, 3))[0])
    plain = PlainLayers({}, EPSILON, Backend()).max_pool
    assert_alike(gradients.max_pool, plain, [x], 1e-7)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_transformers_layers(activation):
    def block(layer_norm, gelu):
        return lambda x, gamma, beta: gelu(layer_norm(x * 2 + 1, gamma, beta, EPSILON))

    inputs = normal((2, 9, 16), (16,), (16,))
    fused = block(lambda *arguments: gradients.layer_norm(*arguments, tf.float32), getattr(gradients, activation))
    plain = block(functional.layer_norm, getattr(functional, activation))
    assert_alike(fused, plain, inputs, 1e-5)


def program_of(learner):
    """The step's HLO, before XLA changes it for a device."""
    batch = MicroBatch(tf.zeros([2, 32, 32, 3], tf.uint8), tf.zeros([2, 5]), None, tf.zeros([2, 12]))
    inputs = tf.nest.map_structure(
        lambda each: each if each is None else tf.constant(each), learner.step_inputs(np.ones(5, "f"))
    )
    compiled = tf.function(learner.forward_backward, jit_compile=True, autograph=False)
    return compiled.experimental_get_compiler_ir(learner.weights(), batch, inputs)(stage="hlo")


@pytest.mark.parametrize("head", ["linear", "csra"])
def test_only_the_backbone_is_rounded_to_tf32(head):
    program = program_of(make_learner(xla=True, head=head, architecture="dinov2", resnet_size=1, width=16))
    products = re.findall(r"= (\S+) dot\(.*", program), re.findall(r"= (\S+) dot\(.*highest", program)
    assert len(products[1]) == 3  # the logits and two gradients
    assert len(products[0]) > 10
    assert sum("5]" in shape for shape in products[1]) == sum(
        ",5]" in shape and "[2,1," not in shape for shape in products[0]
    )


@pytest.mark.slow
def test_no_built_in_network_scatters():
    """A GPU's scatter adds in no fixed order, and XLA refuses that of max pooling under --deterministic."""
    kinds = ("mlimages", "v1.5", "seresnextt_32x4d", "vit", "dinov2", "siglip")
    covered = {getattr(BACKBONES[name].function, "func", BACKBONES[name].function) for name in kinds}
    assert covered == {
        getattr(BACKBONES[name].function, "func", BACKBONES[name].function) for name in BACKBONES.built_in()
    }
    for name, head in zip(kinds, ("linear", "max", "csra", "kernel", "linear", "linear"), strict=True):
        depth = 1 if name in kinds[3:] else 26
        program = program_of(
            make_learner(xla=True, architecture=name, head=head, resnet_size=depth, width=8, mixup=0.2)
        )
        assert " dot(" in program
        assert "scatter(" not in program
