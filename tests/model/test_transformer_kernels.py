"""A transformer's compiled layers against TensorFlow's ops in float64."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from resnet.model.kernels import gradients, library
from tests.gradients import assert_close, with_gradients
from tests.learners import KERNEL_SETS


@pytest.fixture(scope="module", params=KERNEL_SETS)
def kernels(request):
    return library.load(request.param)


def check(ours, plain, *inputs, tolerance=1e-5):
    inputs = [np.float32(each) for each in inputs]
    assert_close(with_gradients(ours, *inputs), with_gradients(plain, *inputs, dtype="float64"), tolerance)


def normal(*shapes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 50, 300), (2, 3, 4, 20)])
def test_dense(kernels, shape):
    ours = functools.partial(gradients.dense, kernels)
    check(ours, lambda x, kernel, bias: x @ kernel + bias, *normal(shape, (shape[-1], 70), 70))


@pytest.mark.parametrize("shape", [(1, 3), (2, 5, 21), (3, 100, 384)])
def test_layer_norm_with_a_mean_far_from_zero(kernels, shape):
    def plain(x, gamma, beta):
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), beta, gamma, 1e-6)

    x, gamma, beta = normal(shape, shape[-1], shape[-1])
    check(functools.partial(gradients.layer_norm, kernels, epsilon=1e-6), plain, x + 50, gamma, beta, tolerance=1e-4)


def test_gelu_is_exact_to_a_floats_rounding(kernels):
    x = np.float32([*np.linspace(-15, 15, 30_001), -1e30, 1e30, -1e-30, 1e-30])
    found, exact = gradients.gelu(kernels, tf.constant(x)), tf.nn.gelu(np.float64(x))
    assert (np.abs(found.numpy() - exact) <= 4e-7 * np.abs(x)).all()
    check(functools.partial(gradients.gelu, kernels), tf.nn.gelu, x[:-4], tolerance=1e-6)


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "width", "spread"),
    [(1, 2, 1, 1, 1), (2, 17, 3, 5, 1), (2, 257, 2, 64, 1), (1, 600, 1, 80, 1), (2, 30, 2, 16, 9)],
)
def test_attention(kernels, batch, tokens, heads, width, spread):
    """With a wide spread, the scores would overflow a float's exp."""

    def plain(qkv):
        q, k, v = tf.unstack(tf.reshape(qkv, [batch, tokens, 3, heads, width]), axis=2)
        weights = tf.nn.softmax(tf.einsum("bqhc,bkhc->bhqk", q, k) / width**0.5)
        return tf.reshape(tf.einsum("bhqk,bkhc->bqhc", weights, v), [batch, tokens, -1])

    (qkv,) = normal((batch, tokens, 3 * heads * width))
    check(functools.partial(gradients.attention, kernels, heads=heads), plain, qkv * spread, tolerance=3e-5)


def test_channels_that_are_no_heads_are_refused(kernels):
    with pytest.raises(tf.errors.InvalidArgumentError, match="not the queries, keys and values"):
        kernels.attention(tf.ones((1, 4, 9)), 2)
