"""Batch norm, ReLU and convolution as one unit, which keeps only its input for the backward pass.

Making the activation again halves the memory of a step. Each direction is a function, traced once for a shape.
"""

import math
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.cpu import methods

_LEAST_COMPILED_ELEMENTS = 1 << 19  # below it, fusing saves less than compiling costs
_MOST_FOLDS = 16
# Left as calls, units run whole and in turn, and the graph that TensorFlow has to prepare stays small.
_unit = tf.function(autograph=False, experimental_attributes={"_noinline": True})


def convolve(x: Tensor, weights: Sequence[Tensor], stride: int, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`weights` are gamma, beta and the kernel. Returns the output, the mean and the Bessel-corrected variance."""

    @tf.custom_gradient
    def apply(*inputs: Tensor) -> tuple[tuple[Tensor, ...], Callable[..., tuple[Tensor, ...]]]:
        y, mean, variance = _forward(*inputs, stride, epsilon)
        return (y, mean, variance), lambda dy, *unused: _backward(*inputs, mean, variance, dy, stride, epsilon)

    y, mean, variance = apply(x, *weights)
    count = x.shape[:3].num_elements()
    return y, mean, variance * (count / max(count - 1, 1))


@_unit
def _forward(
    x: Tensor, gamma: Tensor, beta: Tensor, kernel: Tensor, stride: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    count = x.shape[:3].num_elements()
    mean = _channel_sums(x) / count
    squares = _folded_squares(x, mean) if _is_worth_compiling(x) else tf.math.squared_difference(x, mean)
    variance = _channel_sums(squares) / count
    return methods.forward(_activation(x, gamma, beta, mean, variance, epsilon), kernel, stride), mean, variance


@_unit
def _backward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    kernel: Tensor,
    mean: Tensor,
    variance: Tensor,
    dy: Tensor,
    stride: int,
    epsilon: float,
) -> tuple[Tensor, ...]:
    active = _activation(x, gamma, beta, mean, variance, epsilon)
    d_active, d_kernel = methods.backward(active, kernel, dy, stride)
    dx, d_gamma, d_beta, *_ = tf.raw_ops.FusedBatchNormGradV3(
        y_backprop=tf.raw_ops.ReluGrad(gradients=d_active, features=active),
        x=x,
        scale=gamma,
        reserve_space_1=mean,
        reserve_space_2=variance,
        reserve_space_3=tf.constant([]),
        epsilon=epsilon,
    )
    return dx, d_gamma, d_beta, d_kernel


def _channel_sums(x: Tensor) -> Tensor:
    """BiasAddGrad is TensorFlow's fastest sum over pixels."""
    return tf.raw_ops.BiasAddGrad(out_backprop=x)


@tf.function(jit_compile=True, autograph=False)
def _folded_squares(x: Tensor, mean: Tensor) -> Tensor:
    """Squared deviations, already added in groups, so that little is written. XLA's own reduction is far slower."""
    folds = math.gcd(x.shape[:3].num_elements(), _MOST_FOLDS)
    return tf.add_n([tf.square(part - mean) for part in tf.unstack(tf.reshape(x, [folds, -1, x.shape[-1]]))])


def _is_worth_compiling(x: Tensor) -> bool:
    return bool(x.shape.num_elements() >= _LEAST_COMPILED_ELEMENTS)


def _activation(x: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    rectify = _rectify_in_one_pass if _is_worth_compiling(x) else _rectify
    return rectify(x, mean, gamma * tf.math.rsqrt(variance + epsilon), beta)


def _rectify(x: Tensor, mean: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return tf.nn.relu((x - mean) * scale + offset)


_rectify_in_one_pass = tf.function(_rectify, jit_compile=True, autograph=False)
