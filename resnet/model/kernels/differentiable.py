"""A convolution and a whole pre-activation block on the compiled kernels, with their gradients."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels.library import Kernels


def convolve(kernels: Kernels, x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        return kernels.convolve(x, kernel, stride), lambda dy: kernels.convolution_gradients(x, kernel, dy, stride)

    return apply(x, kernel)


def block(
    kernels: Kernels,
    x: Tensor,
    weights: Sequence[Sequence[Tensor]],
    strides: Sequence[int],
    projects: bool,
    epsilon: float,
) -> tuple[Tensor, list[list[Tensor]]]:
    """Each unit has gamma, beta and a kernel; the first is the shortcut's if the block `projects`.

    Returns the output, and each unit's mean and variance. The shortcut is added inside a kernel, in both directions.
    """

    @tf.custom_gradient
    def apply(x: Tensor, *flat: Tensor) -> tuple[list[Tensor], Callable[..., list[Tensor]]]:
        units = [_Unit(kernels, flat[3 * n : 3 * n + 3], stride, epsilon) for n, stride in enumerate(strides)]
        branch = units[projects:]
        shortcut = units[0].forward(x) if projects else x
        for unit in branch:
            x = unit.forward(x, shortcut if unit is branch[-1] else None)

        def backward(dy: Tensor, *unused: Tensor) -> list[Tensor]:
            d_shortcut = units[0].backward(dy) if projects else dy
            for unit in reversed(branch):
                dy = unit.backward(dy, d_shortcut if unit is branch[0] else None)
            return [dy, *(gradient for unit in units for gradient in unit.gradients)]

        return [x, *(moment for unit in units for moment in unit.moments)], backward

    y, *moments = apply(x, *(weight for unit in weights for weight in unit))
    return y, [moments[n : n + 2] for n in range(0, len(moments), 2)]


class _Unit:
    """Batch norm, ReLU and convolution. Only the input is kept for the backward pass."""

    def __init__(self, kernels: Kernels, weights: Sequence[Tensor], stride: int, epsilon: float) -> None:
        self._kernels = kernels
        self._gamma, self._beta, self._kernel = weights
        self._stride = stride
        self._epsilon = epsilon

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        self._x = x
        self._norm, *self.moments = self._kernels.measure(x, self._gamma, self._beta, self._epsilon)
        return self._kernels.convolve(x, self._kernel, self._stride, self._norm, addend)

    def backward(self, dy: Tensor, addend: Tensor | None = None) -> Tensor:
        d_active, d_kernel = self._kernels.convolution_gradients(self._x, self._kernel, dy, self._stride, self._norm)
        dx, d_gamma, d_beta = self._kernels.norm_gradients(self._x, self._norm, d_active, addend)
        self.gradients = d_gamma, d_beta, d_kernel
        return dx
