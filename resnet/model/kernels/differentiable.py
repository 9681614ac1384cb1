"""Single layers on the compiled kernels, with their gradients."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels.ops import Kernels, as_map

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
            with tf.control_dependencies([d_bias]):  # or it would be left until last, and every dy kept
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
