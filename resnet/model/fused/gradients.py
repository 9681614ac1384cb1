"""Layers for XLA with their gradients written out, so that a GPU passes over each map as seldom as it can."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import ml_dtypes
import tensorflow as tf
from tensorflow import Tensor
from tensorflow.compiler.tf2xla.python import xla

from resnet.model import functional
from resnet.model.matmul import contract
from resnet.model.variables import TANH_CUBIC, TANH_LINEAR

_SMALL_MAP = 500_000  # elements
_WINDOW = list(itertools.product(range(3), repeat=2))
Tensors = tuple[Tensor, ...]
WithGradient = tuple[Any, Callable[..., Any]]
# XLA shares no work across a barrier. Otherwise it writes out what two passes have in common, and reads it back.
barrier = xla.optimization_barrier
# Every start traces the step, even with the compiled program at hand. A deep network has few shapes.
once_for_each_shape = tf.function(autograph=False)


def with_own_gradient(function: Callable[..., WithGradient]) -> Callable[..., Any]:
    """As tf.custom_gradient, where only the first result has a gradient. That is made dense: a gather's is sparse."""

    def forward(*inputs: Tensor) -> WithGradient:
        results, backward = function(*inputs)
        return results, lambda dy, *unused: backward(tf.convert_to_tensor(dy))

    return tf.custom_gradient(forward)


def channel_sums(first: Tensor, second: Tensor) -> list[Tensor]:
    """Sum both maps in one reduction, since XLA would often give each of two reductions its own pass."""
    return xla.variadic_reduce([first, second], [0.0, 0.0], list(range(first.shape.rank - 1)), _pair_adder())


@functools.cache
def _pair_adder() -> Any:
    def add_pairs(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensors:
        return a + c, b + d

    with tf.init_scope():
        return tf.function(add_pairs, autograph=False).get_concrete_function(*[tf.TensorSpec([])] * 4)


class _Table(NamedTuple):
    """Batch norm's constants, with one value for each channel."""

    mean: Tensor
    inverse: Tensor  # This is 1 over the standard deviation.
    scale: Tensor
    shift: Tensor

    @classmethod
    def of(cls, x: Tensor, sums: Sequence[Tensor], gamma: Tensor, beta: Tensor, epsilon: float) -> Self:
        mean, variance = functional.moments(sums[0], sums[1], x.shape[:-1].num_elements())
        inverse = tf.math.rsqrt(variance + epsilon)
        return cls(mean, inverse, gamma * inverse, beta - mean * gamma * inverse)


def batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, rectify: bool) -> Tensors:
    """Each direction passes over the map twice, to sum and to write. With `rectify`, those passes apply a ReLU too.

    Returns the result, and the sums of `x` and of its squares.
    """

    @with_own_gradient
    def forward(*inputs: Tensor) -> WithGradient:
        y, *sums = _norm_forward(*inputs, epsilon, rectify)
        return (y, *sums), lambda dy: _norm_backward(dy, sums, *inputs, epsilon, rectify)

    return forward(x, gamma, beta)


@once_for_each_shape
def _norm_forward(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, rectify: bool) -> Tensors:
    wide = tf.cast(x, tf.float32)
    sums = channel_sums(wide, wide * wide)
    table = _Table.of(x, sums, gamma, beta, epsilon)
    y = wide * table.scale + table.shift
    return tf.cast(tf.maximum(y, 0.0) if rectify else y, x.dtype), *sums  # Relu is slow to translate for XLA


@once_for_each_shape
def _norm_backward(
    dy: Tensor, sums: list[Tensor], x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, rectify: bool
) -> Tensors:
    def one_pass(dy: Tensor, x: Tensor, *own_sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient before the ReLU, the standardised map, and the scale."""
        # For a small map, a kernel that makes the table costs more than working it out again in each pass.
        table = _Table.of(x, own_sums if x.shape.num_elements() < _SMALL_MAP else sums, gamma, beta, epsilon)
        dy, x = tf.cast(dy, tf.float32), tf.cast(x, tf.float32)
        passed = tf.where(x * table.scale > -table.shift, dy, 0.0) if rectify else dy
        return passed, (x - table.mean) * table.inverse, table.scale

    inputs = barrier(dy, x, *sums)
    passed, unit, _ = one_pass(*inputs)
    d_beta, d_gamma, *inputs = barrier(*channel_sums(passed, passed * unit), *inputs)
    passed, unit, scale = one_pass(*inputs)
    dx = (passed - (d_beta + unit * d_gamma) * (1 / x.shape[:-1].num_elements())) * scale
    return tf.cast(dx, x.dtype), d_gamma, d_beta


@with_own_gradient
def relu(x: Tensor) -> WithGradient:
    """Its gradient reads the result alone, so cuDNN can apply it inside the convolution that comes before."""
    y = tf.nn.relu(x)

    def backward(dy: Tensor) -> Tensor:
        dy, same = barrier(dy, y)
        return tf.where(same > 0, dy, tf.zeros([], dy.dtype))

    return y, backward


def conv_batch_norm(x: Tensor, kernel: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensors:
    """Batch norm of a 1x1 convolution, whose own result never reaches memory.

    That result's statistics follow from the mean and covariance of `x`, which has a quarter of the bytes in a
    bottleneck. So they are known beforehand, and fold into the kernel. `x` must have half precision: its products are
    then exact in float32, where TF32's would spoil the covariance.

    Returns the result, and the batch's mean and unbiased variance.
    """
    count, (inputs, filters) = x.shape[:-1].num_elements(), kernel.shape[2:]

    def times(x: Tensor, matrix: Tensor) -> Tensor:
        return tf.nn.conv2d(x, tf.cast(matrix, x.dtype)[None, None], 1, "VALID")

    def rounded(matrix: Tensor) -> Tensor:
        """Round as `times` will. A bias that cancels the mean of a product has to allow for that rounding."""
        bits = ml_dtypes.finfo(x.dtype.as_numpy_dtype)
        return xla.reduce_precision(matrix, bits.nexp, bits.nmant)  # XLA may drop a cast there and back

    @with_own_gradient
    def forward(x: Tensor, matrix: Tensor, gamma: Tensor, beta: Tensor) -> WithGradient:
        rows, [matrix] = tf.reshape(x, [count, inputs]), barrier(matrix)
        centre = tf.reduce_mean(tf.cast(rows, tf.float32), 0)[:, None]
        covariance = contract(rows, rows, (0, 0)) * (1 / count) - centre * tf.transpose(centre)
        spread = contract(covariance, matrix, (1, 0))
        variance = tf.nn.relu(tf.reduce_sum(matrix * spread, 0))
        inverse = tf.math.rsqrt(variance + epsilon)
        scale = gamma * inverse
        folded = rounded(matrix * scale)

        def backward(dy: Tensor) -> Tensors:
            d_beta = tf.reduce_sum(tf.cast(dy, tf.float32), [0, 1, 2])
            d_folded = (
                contract(tf.reshape(x, [count, inputs]), tf.reshape(dy, [count, filters]), (0, 0)) - centre * d_beta
            )
            d_gamma = tf.reduce_sum(matrix * d_folded, 0) * inverse
            tilt = scale * inverse * d_gamma
            through_variance = rounded(contract(matrix * tilt, matrix, (1, 1)) * (-1 / count))
            shift = tf.reduce_sum(through_variance * centre, 0) + tf.reduce_sum(folded * d_beta, 1) * (1 / count)
            dx = times(dy, tf.transpose(folded)) + (times(x, through_variance) + tf.cast(-shift, x.dtype))
            return dx, d_folded * scale - spread * tilt, d_gamma, d_beta

        y = times(x, folded) + tf.cast(beta - tf.reduce_sum(folded * centre, 0), x.dtype)
        return (y, tf.reduce_sum(matrix * centre, 0), functional.unbiased(variance, count)), backward

    return forward(x, tf.reshape(kernel, [inputs, filters]), gamma, beta)


@with_own_gradient
def max_pool(x: Tensor) -> WithGradient:
    """The gradient is elementwise. XLA's own scatters, which is slow and gives no two runs the same bits.

    The window is 3x3, with stride 2 and padding 1. As in TensorFlow, the first of equal values gets the gradient.
    """
    batch, height, width, channels = x.shape
    rows, columns = -(-height // 2), -(-width // 2)
    padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=x.dtype.min)
    best, *others = (padded[:, top : top + height : 2, left : left + width : 2] for top, left in _WINDOW)
    winner = tf.zeros(best.shape, tf.int8)
    for place, other in enumerate(others, 1):
        winner, best = tf.where(other > best, tf.constant(place, tf.int8), winner), tf.maximum(best, other)

    def backward(dy: Tensor) -> Tensor:
        def share(top: int, left: int) -> Tensor:
            # A window's first row is the odd row of the window above it, and so for columns.
            up, back = int(top == 0), int(left == 0)
            own = tf.where(tf.equal(winner, 3 * top + left), dy, tf.zeros([], dy.dtype))
            return tf.pad(own[:, up:, back:], [[0, 0], [0, up], [0, back], [0, 0]])

        even_then_odd = (1,), (0, 2)
        cells = [
            [tf.add_n([share(top, left) for top in tops for left in lefts]) for lefts in even_then_odd]
            for tops in even_then_odd
        ]
        woven = tf.stack([tf.stack(row, 3) for row in cells], 2)
        return tf.reshape(woven, [batch, 2 * rows, 2 * columns, channels])[:, :height, :width]

    return best, backward


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, dtype: tf.DType) -> Tensor:
    """The gradient standardises `x` again, so that the forward pass keeps no second map."""

    @with_own_gradient
    def forward(x: Tensor, gamma: Tensor, beta: Tensor) -> WithGradient:
        mean = tf.reduce_mean(tf.cast(x, tf.float32), -1, keepdims=True)
        inverse = functional.inverse_deviation(tf.cast(x, tf.float32) - mean, epsilon)

        def one_pass(dy: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            return tf.cast(dy, tf.float32), (tf.cast(x, tf.float32) - mean) * inverse

        def backward(dy: Tensor) -> Tensors:
            inputs = barrier(dy, x)
            wide, unit = one_pass(*inputs)
            d_beta, d_gamma, *inputs = barrier(*channel_sums(wide, wide * unit), *inputs)
            wide, unit = one_pass(*inputs)
            shift, tilt = (tf.reduce_mean(each * gamma, -1, keepdims=True) for each in (wide, wide * unit))
            return tf.cast((wide * gamma - shift - unit * tilt) * inverse, x.dtype), d_gamma, d_beta

        return tf.cast((tf.cast(x, tf.float32) - mean) * inverse * gamma + beta, dtype), backward

    return forward(x, gamma, beta)


@with_own_gradient
def gelu(x: Tensor) -> WithGradient:
    def backward(dy: Tensor) -> Tensor:
        wide = tf.cast(x, tf.float32)
        slope = tf.math.erf(wide * 0.5**0.5) * 0.5 + 0.5 + wide * tf.exp(-0.5 * wide * wide) * (2 * math.pi) ** -0.5
        return tf.cast(tf.cast(dy, tf.float32) * slope, x.dtype)

    return functional.gelu(x), backward


@with_own_gradient
def gelu_tanh(x: Tensor) -> WithGradient:
    def backward(dy: Tensor) -> Tensor:
        wide = tf.cast(x, tf.float32)
        gate = tf.sigmoid((TANH_CUBIC * wide * wide + TANH_LINEAR) * wide)
        slope = gate + gate * (1 - gate) * wide * (3 * TANH_CUBIC * wide * wide + TANH_LINEAR)
        return tf.cast(tf.cast(dy, tf.float32) * slope, x.dtype)

    return functional.gelu_tanh(x), backward
