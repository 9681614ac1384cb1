"""A convolution and a whole pre-activation block on the compiled kernels, with their gradients."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels.ops import Features, Kernels


def convolve(kernels: Kernels, x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        return kernels.convolve(x, kernel, stride).values, lambda dy: kernels.gradients(x, kernel, dy, stride)

    return apply(x, kernel)


class Unit:
    """One use of batch norm, ReLU and convolution. Only the input is kept for the backward pass."""

    def __init__(self, kernels: Kernels, weights: Sequence[Tensor], stride: int, epsilon: float) -> None:
        """`weights` are gamma, beta and the kernel."""
        self.weights = weights
        self._kernels = kernels
        self._stride = stride
        self._epsilon = epsilon

    def forward(self, x: Features, addend: Tensor | None = None) -> Features:
        """Sets `statistics` to the mean and the Bessel-corrected variance."""
        gamma, beta, kernel = self.weights
        self._x = x.values
        self._norm, *self.statistics = self._kernels.norm(x, gamma, beta, self._epsilon)
        return self._kernels.convolve(x.values, kernel, self._stride, self._norm, addend)

    def backward(self, dy: Tensor, addend: Tensor | None = None) -> Tensor:
        """Sets `gradients` to those of the weights."""
        dx, *self.gradients = self._kernels.gradients(self._x, self.weights[-1], dy, self._stride, self._norm, addend)
        return dx


def block(projection: Unit | None, branch: Sequence[Unit], x: Features) -> Features:
    """The shortcut is added inside a kernel, in both directions."""
    units = [projection, *branch] if projection else branch

    @tf.custom_gradient
    def apply(values: Tensor, *weights: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        y = Features(values, x.moments)
        shortcut = projection.forward(y).values if projection else values
        for unit in branch:
            y = unit.forward(y, shortcut if unit is branch[-1] else None)
        return list(y), backward

    def backward(dy: Tensor, unused: Tensor) -> list[Tensor]:
        d_shortcut = projection.backward(dy) if projection else dy
        for unit in reversed(branch):
            dy = unit.backward(dy, d_shortcut if unit is branch[0] else None)
        return [dy, *(gradient for unit in units for gradient in unit.gradients)]

    return Features(*apply(x.values, *(weight for unit in units for weight in unit.weights)))
