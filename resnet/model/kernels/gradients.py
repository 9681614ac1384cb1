"""Layers and whole blocks on the compiled kernels, with their gradients. Normalised activations are never stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels.ops import Features, Kernels, Norm, as_map

Differentiable = tuple[Tensor, Callable[[Tensor], list[Tensor]]]


def convolve(kernels: Kernels, x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor) -> Differentiable:
        return kernels.convolve(x, kernel, stride).values, lambda dy: kernels.gradients(x, kernel, dy, stride)

    return apply(x, kernel)


def dense(kernels: Kernels, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor, bias: Tensor) -> Differentiable:
        def backward(dy: Tensor) -> list[Tensor]:
            d_bias = tf.raw_ops.BiasAddGrad(out_backprop=dy)
            with tf.control_dependencies([d_bias]):  # Otherwise it runs last, and every dy is kept until then.
                return [*kernels.gradients(x, kernel, dy, 1), d_bias]

        return kernels.convolve(x, kernel, 1, bias=bias).values, backward

    return tf.reshape(apply(as_map(x), as_map(kernel), bias), [*x.shape[:-1], kernel.shape[1]])


def layer_norm(kernels: Kernels, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, gamma: Tensor, beta: Tensor) -> Differentiable:
        y = kernels.layer_norm(x, gamma, beta, epsilon)
        return y, lambda dy: kernels.layer_norm_gradients(x, gamma, dy, epsilon)

    return apply(x, gamma, beta)


def gelu(kernels: Kernels, x: Tensor) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor) -> Differentiable:
        return kernels.gelu(x), lambda dy: [kernels.gelu_gradient(x, dy)]

    return apply(x)


def attention(kernels: Kernels, qkv: Tensor, heads: int) -> Tensor:
    @tf.custom_gradient
    def apply(qkv: Tensor) -> Differentiable:
        return kernels.attention(qkv, heads), lambda dy: [kernels.attention_gradient(qkv, dy, heads)]

    return apply(qkv)


@dataclass
class BatchNorm:
    """One use of batch norm. The passes fill in the later fields."""

    gamma: Tensor
    beta: Tensor
    epsilon: float
    moving: Sequence[Tensor] | None = None  # This mean and variance replace the batch's.
    statistics: Sequence[Tensor] = ()  # These become the batch's mean and Bessel-corrected variance.
    gradients: Sequence[Tensor] = ()  # These become the gradients of gamma and beta.

    def of(self, kernels: Kernels, x: Features) -> Norm:
        moments = tf.stack(self.moving) if self.moving else x.moments
        table, *self.statistics = kernels.norm(Features(x.values, moments), self.gamma, self.beta, self.epsilon)
        return Norm(table, bool(self.moving))


@dataclass
class Convolution:
    """One use of a kernel, perhaps after batch norm and ReLU. Only the input is kept for the backward pass."""

    kernels: Kernels
    kernel: Tensor
    stride: int
    gradient: Tensor = field(init=False)

    def forward(self, x: Features, before: BatchNorm | None, measures: bool, addend: Tensor | None = None) -> Features:
        self._x, self._before, self._norm = x.values, before, before.of(self.kernels, x) if before else None
        return self.kernels.convolve(x.values, self.kernel, self.stride, self._norm, addend, measures=measures)

    def backward(self, dy: Tensor, addend: Tensor | None = None) -> Tensor:
        dx, *d_norm, self.gradient = self.kernels.gradients(self._x, self.kernel, dy, self.stride, self._norm, addend)
        if self._before:
            self._before.gradients = d_norm
        return dx


Unit = tuple[BatchNorm, Convolution]


def preactivation_block(projection: Unit | None, branch: Sequence[Unit], x: Features) -> Features:
    """The shortcut is added inside a kernel, in both directions."""
    units, measures = [projection, *branch] if projection else branch, not branch[0][0].moving

    @tf.custom_gradient
    def apply(values: Tensor, *weights: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        y = Features(values, x.moments)
        shortcut = projection[1].forward(y, projection[0], measures=False).values if projection else values
        for number, (norm, convolution) in enumerate(branch, start=1):
            y = convolution.forward(y, norm, measures, shortcut if number == len(branch) else None)
        return list(y), backward

    def backward(dy: Tensor, unused: Tensor) -> list[Tensor]:
        return [_back_through(branch, dy, projection[1].backward(dy) if projection else dy), *_gradients_of(units)]

    y = Features(*apply(x.values, *_weights_of(units)))
    return y if measures else Features(y.values)


def residual_block(projection: Unit | None, branch: Sequence[Unit], x: Tensor, shortcut: Tensor) -> Tensor:
    """Each norm follows its convolution, so it is applied by the next one, or by the join."""
    units, (last_norm, last) = [projection, *branch] if projection else branch, branch[-1]
    kernels, measures, is_forked = last.kernels, not last_norm.moving, shortcut is x

    @tf.custom_gradient
    def apply(x: Tensor, shortcut: Tensor, *weights: Tensor) -> Differentiable:
        y, before, shortcut_norm = Features(x), None, None
        for norm, convolution in branch:
            y, before = convolution.forward(y, before, measures), norm
        if projection:
            projected = projection[1].forward(Features(shortcut), None, measures)
            shortcut, shortcut_norm = projected.values, projection[0].of(kernels, projected)
        summands = y.values, last_norm.of(kernels, y), shortcut, shortcut_norm
        joined = kernels.join(*summands)

        def backward(dy: Tensor) -> list[Tensor]:
            d_branch, d_gamma, d_beta, d_shortcut, *d_norm = kernels.join_gradients(*summands, joined, dy)
            last_norm.gradients = d_gamma, d_beta
            if projection:
                projection[0].gradients, d_shortcut = d_norm, projection[1].backward(d_shortcut)
            dx = _back_through(branch, d_branch, d_shortcut if is_forked else None)
            return [dx, None if is_forked else d_shortcut, *_gradients_of(units)]

        return joined, backward

    return apply(x, shortcut, *_weights_of(units))


def norm_pool(kernels: Kernels, norm: BatchNorm, x: Tensor) -> Tensor:
    """Batch norm, ReLU and max-pool."""

    @tf.custom_gradient
    def apply(x: Tensor, *weights: Tensor) -> Differentiable:
        used = norm.of(kernels, Features(x))
        return kernels.max_pool(x, used), lambda dy: kernels.max_pool_gradients(x, used, dy)

    return apply(x, norm.gamma, norm.beta)


def _back_through(branch: Sequence[Unit], dy: Tensor, addend: Tensor | None) -> Tensor:
    for _, convolution in reversed(branch[1:]):
        dy = convolution.backward(dy)
    return branch[0][1].backward(dy, addend)


def _weights_of(units: Sequence[Unit]) -> list[Tensor]:
    return [weight for norm, convolution in units for weight in (norm.gamma, norm.beta, convolution.kernel)]


def _gradients_of(units: Sequence[Unit]) -> list[Tensor]:
    return [gradient for norm, convolution in units for gradient in (*norm.gradients, convolution.gradient)]
