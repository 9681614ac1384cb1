"""The arithmetic of convolutions, batch norm and transformers in TensorFlow's ops, as functions of tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor
from tensorflow.python.framework.config import is_op_determinism_enabled

from resnet.comm.collectives import Collectives
from resnet.model.variables import TANH_CUBIC, TANH_LINEAR, bicubic_matrix

WIDEST_VECTOR = 16  # floats
_LEAST_SLICE = 32  # channels


def padding(width: int, layout: str) -> list[list[int]]:
    return [[width, width] if axis in "HW" else [0, 0] for axis in layout]


def convolve(x: Tensor, kernel: Tensor, stride: int, layout: str) -> Tensor:
    size = kernel.shape[0]
    if size == 1 and stride > 1 and layout == "NHWC" and x.shape[-1] % WIDEST_VECTOR:
        # oneDNN gives a wrong kernel gradient for a strided 1x1 over channels that do not fill a vector.
        x, stride = x[:, ::stride, ::stride], 1
    if stride == 1 or size == 1:
        return tf.nn.conv2d(x, kernel, stride, "SAME", layout)
    return tf.nn.conv2d(tf.pad(x, padding(size // 2, layout)), kernel, stride, "VALID", layout)


def convolve_groups(x: Tensor, kernel: Tensor, stride: int, layout: str) -> Tensor:
    """On a CPU, TensorFlow has no gradient for groups, so there this runs ordinary convolutions on slices.

    Narrow groups share a slice, whose kernel is zero between them, so that there are few ops and they fill a vector.
    """
    if tf.config.get_visible_devices("GPU"):
        return convolve(x, kernel, stride, layout)
    axis, (inputs, filters) = layout.index("C"), kernel.shape[2:]
    groups = x.shape[axis] // inputs
    shared = max(count for count in range(1, max(_LEAST_SLICE // inputs, 1) + 1) if groups % count == 0)
    if shared > 1:
        own = np.arange(shared * inputs)[:, None] // inputs == np.arange(filters) // (filters // groups) % shared
        kernel = tf.tile(kernel, [1, 1, shared, 1]) * tf.cast(own, kernel.dtype)
    slices = zip(tf.split(x, groups // shared, axis), tf.split(kernel, groups // shared, 3), strict=True)
    return tf.concat([convolve(part, own, stride, layout) for part, own in slices], axis)


def batch_norm(
    x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, layout: str, moving: Sequence[Tensor] | None = None
) -> Sequence[Tensor]:
    """Normalise with the `moving` mean and variance, or else with the batch's own.

    Returns the output, the mean and the variance. The batch's variance has Bessel's correction.
    """
    if moving and is_op_determinism_enabled():  # In that mode, the fused op has no gradient on a GPU.
        moments_and_weights = (_spread(each, layout) for each in (*moving, beta, gamma))
        y = tf.nn.batch_normalization(tf.cast(x, tf.float32), *moments_and_weights, epsilon)
        return tf.cast(y, x.dtype), *moving
    mean, variance = moving or [tf.constant([])] * 2
    inputs = {"x": x, "scale": gamma, "offset": beta, "mean": mean, "variance": variance}
    return tf.raw_ops.FusedBatchNormV3(**inputs, epsilon=epsilon, data_format=layout, is_training=not moving)[:3]


def batch_norm_across_ranks(
    x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, layout: str, ranks: Collectives, name: str
) -> tuple[Tensor, Tensor, Tensor]:
    """As `batch_norm`, over the equal batches of all ranks. Each direction needs one small allreduce."""
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
    count = x.shape.num_elements() // gamma.shape[0] * ranks.size
    spread = functools.partial(_spread, layout=layout)

    @tf.custom_gradient
    def normalise(
        x: Tensor, gamma: Tensor, beta: Tensor
    ) -> tuple[tuple[Tensor, ...], Callable[..., tuple[Tensor, ...]]]:
        # The variance is a difference of squares, so it needs float64.
        local_mean, local_variance = (tf.cast(moment, tf.float64) for moment in tf.nn.moments(x, axes))
        moments = tf.stack([local_mean, local_variance + local_mean * local_mean])
        mean, square = tf.unstack(ranks.sum(moments, f"{name}/forward") / ranks.size)
        mean, variance = tf.cast(mean, tf.float32), tf.cast(tf.nn.relu(square - mean * mean), tf.float32)
        inverse = tf.math.rsqrt(variance + epsilon)
        unit = (x - spread(mean)) * spread(inverse)

        def backward(dy: Tensor, *unused: Tensor) -> tuple[Tensor, ...]:
            d_beta, d_gamma = tf.reduce_sum(dy, axes), tf.reduce_sum(dy * unit, axes)
            shift, tilt = tf.unstack(ranks.sum(tf.stack([d_beta, d_gamma]), f"{name}/backward") / count)
            return (dy - spread(shift) - unit * spread(tilt)) * spread(gamma * inverse), d_gamma, d_beta

        return (unit * spread(gamma) + spread(beta), mean, unbiased(variance, count)), backward

    y, mean, variance = normalise(tf.cast(x, tf.float32), gamma, beta)
    return tf.cast(y, x.dtype), mean, variance


def moments(total: Tensor, squares: Tensor, count: Any) -> tuple[Tensor, Tensor]:
    """The mean and the variance, from the sums of `count` values and of their squares."""
    mean = total * (1 / count)
    return mean, tf.maximum(squares * (1 / count) - mean * mean, 0.0)


def unbiased(variance: Tensor, count: Any) -> Tensor:
    return variance * (count / np.maximum(count - 1, 1))


def _spread(per_channel: Tensor, layout: str) -> Tensor:
    return per_channel if layout == "NHWC" else per_channel[:, None, None]


def project(x: Tensor, kernel: Tensor, bias: Tensor | None = None, matmul: Callable[..., Tensor] = tf.matmul) -> Tensor:
    """A dense layer over the last axis, as one 2-D product, which is faster than a batch of them."""
    y = matmul(x if x.shape.rank == 2 else tf.reshape(x, [-1, kernel.shape[0]]), tf.cast(kernel, x.dtype))
    y = y if bias is None else tf.nn.bias_add(y, tf.cast(bias, x.dtype))
    if x.shape.rank == 2:
        return y
    between = x.shape[1:-1]
    return tf.reshape(y, [-1, *(between if between.is_fully_defined() else tf.unstack(tf.shape(x)[1:-1])), y.shape[1]])


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    x = tf.cast(x, tf.float32)
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return tf.nn.bias_add(centred * inverse_deviation(centred, epsilon) * gamma, beta)


def inverse_deviation(centred: Tensor, epsilon: float) -> Tensor:
    return tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + epsilon)


def gelu(x: Tensor) -> Tensor:
    """tf.nn.gelu goes through erfc, which on a CPU takes nearly twice as long. LiteRT's converter knows this form."""
    wide = tf.cast(x, tf.float32)
    return tf.cast((0.5 * wide) * (tf.math.erf(wide * 0.5**0.5) + 1.0), x.dtype)


def gelu_tanh(x: Tensor) -> Tensor:
    wide = tf.cast(x, tf.float32)
    return tf.cast(tf.sigmoid((TANH_CUBIC * tf.square(wide) + TANH_LINEAR) * wide) * wide, x.dtype)


def patches(images: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    size, _, channels, width = kernel.shape
    rows, columns = (side // size for side in images.shape[1:3])
    strips = tf.reshape(images[:, : rows * size, : columns * size], [-1, size, columns, size * channels])
    squares = tf.reshape(tf.transpose(strips, [0, 2, 1, 3]), [-1, rows, columns, size * size * channels])
    return project(squares, tf.reshape(kernel, [-1, width]), bias)


def patch_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """The result is float32, because every block adds to the tokens, and half precision would lose the small terms."""
    _, rows, columns, width = x.shape
    if (rows, columns) != ((grid := positions.shape[0]), grid):
        positions = tf.matmul(bicubic_matrix(grid, rows), tf.reshape(positions, [grid, -1]))
        positions = tf.matmul(bicubic_matrix(grid, columns), tf.reshape(positions, [rows, grid, width]))
    return tf.reshape(tf.cast(x, tf.float32) + positions, [-1, rows * columns, width])


def tokens(x: Tensor, class_token: Tensor, class_position: Tensor, positions: Tensor) -> Tensor:
    placed, width = patch_tokens(x, positions), x.shape[-1]
    first = tf.tile(tf.reshape(class_token + class_position, [1, 1, width]), [x.shape[0] or tf.shape(x)[0], 1, 1])
    return tf.concat([first, placed], 1)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = tf.matmul(query * query.shape[-1] ** -0.5, key, transpose_b=True)
    return tf.matmul(tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32)), query.dtype), value)


def attention(x: Tensor, heads: int, attend: Callable[..., Tensor] = _attend) -> Tensor:
    """`attend` takes queries, keys and values of [batch, heads, tokens, channels]."""
    count, width = x.shape[1], x.shape[2] // 3
    parts = tf.unstack(tf.transpose(tf.reshape(x, [-1, count, 3, heads, width // heads]), [2, 0, 3, 1, 4]))
    return tf.reshape(tf.transpose(attend(*parts), [0, 2, 1, 3]), [-1, count, width])


def attention_pool(values: Tensor, scores: Tensor) -> Tensor:
    (_, count, width), heads = values.shape, scores.shape[2]
    weights = tf.nn.softmax(tf.cast(scores, tf.float32), axis=1)[..., None]
    by_head = tf.reshape(tf.cast(values, tf.float32), [-1, count, heads, width // heads])
    return tf.reshape(tf.reduce_sum(by_head * weights, 1), [-1, width])


def token_map(x: Tensor, rows: int, columns: int, summary: Tensor | None) -> Tensor:
    first, others = tf.split(x, [1, rows * columns], 1) if summary is None else (tf.cast(summary, x.dtype)[:, None], x)
    both = tf.concat([tf.tile(first, [1, rows * columns, 1]), others], 2)
    return tf.reshape(both, [-1, rows, columns, both.shape[2]])
