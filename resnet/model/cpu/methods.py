"""Convolution and its two gradients, each by the method that is fastest for its shape."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from resnet.model import convolution
from resnet.model.cpu import patches, winograd

# Below these, Winograd's transforms cost about as much as the products that they save.
_LEAST_WINOGRAD_CHANNELS = 128
_LEAST_WINOGRAD_TILES = 32
_LEAST_WINOGRAD_SIDE = 3
# With few output pixels, oneDNN spends as long reordering a kernel as using it.
MOST_PRODUCT_PIXELS = 1024
_MOST_NARROW_COLUMNS = 64
HAS_AVX512 = "avx512f" in Path("/proc/cpuinfo").read_text()


def convolve(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
        def gradients(dy: Tensor) -> tuple[Tensor, Tensor]:
            with tf.control_dependencies([dy]):  # or what is made again would be made at once, and kept
                return backward(tf.identity(x), tf.identity(kernel), dy, stride)

        return forward(x, kernel, stride), gradients

    return apply(x, kernel)


def forward(x: Tensor, kernel: Tensor, stride: int) -> Tensor:
    if _suits_winograd(x, kernel, stride):
        return winograd.forward(x, kernel)
    if not _has_few_pixels(x, stride):
        return convolution.convolve(x, kernel, stride, "NHWC")
    batch, height, width, _ = x.shape
    y = tf.matmul(_window_rows(x, kernel.shape[0], stride), _as_matrix(kernel))
    return tf.reshape(y, [batch, -(-height // stride), -(-width // stride), kernel.shape[-1]])


def backward(x: Tensor, kernel: Tensor, dy: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the kernel."""
    if _suits_winograd(x, kernel, stride):
        return winograd.backward(x, kernel, dy)
    return _input_gradient(x, kernel, dy, stride), _kernel_gradient(x, kernel, dy, stride)


def _kernel_gradient(x: Tensor, kernel: Tensor, dy: Tensor, stride: int) -> Tensor:
    size = kernel.shape[0]
    if size > 1 and stride == 1 and not _has_few_pixels(x, stride):  # the rows would be many times the input
        return tf.raw_ops.Conv2DBackpropFilter(
            input=x, filter_sizes=kernel.shape, out_backprop=dy, strides=[1, 1, 1, 1], padding="SAME"
        )
    return tf.reshape(_sum_of_outer_products(_window_rows(x, size, stride), _as_matrix(dy)), kernel.shape)


def _input_gradient(x: Tensor, kernel: Tensor, dy: Tensor, stride: int) -> Tensor:
    size = kernel.shape[0]
    if _has_few_pixels(x, stride):
        d_rows = tf.matmul(_as_matrix(dy), _as_matrix(kernel), transpose_b=True)
        if (size, stride) == (1, 1):
            return tf.reshape(d_rows, x.shape)
        return patches.scatter(d_rows, _windows(x, size, stride), x.shape)
    margin = size // 2 if stride > 1 else 0  # with a stride, "SAME" pads unevenly
    batch, height, width, channels = x.shape
    dx = tf.raw_ops.Conv2DBackpropInput(
        input_sizes=[batch, height + 2 * margin, width + 2 * margin, channels],
        filter=kernel,
        out_backprop=dy,
        strides=[1, stride, stride, 1],
        padding="VALID" if margin else "SAME",
    )
    return tf.slice(dx, [0, margin, margin, 0], x.shape) if margin else dx


def _sum_of_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """The transpose of `a`, times `b`."""
    is_narrow = min(a.shape[1], b.shape[1]) <= _MOST_NARROW_COLUMNS
    if a.shape[1] > b.shape[1] and (HAS_AVX512 or not is_narrow):
        return tf.transpose(_sum_of_outer_products(b, a))
    if HAS_AVX512 or is_narrow:
        return tf.matmul(a, b, transpose_a=True)
    # With AVX2, oneDNN is slow over wide rows. This op stays with Eigen, which is not.
    return tf.raw_ops.BatchMatMulV3(x=a, y=b, Tout=a.dtype, adj_x=True)


def _window_rows(x: Tensor, size: int, stride: int) -> Tensor:
    """A row for each output pixel, with all that it reads."""
    pixels = x if (size, stride) == (1, 1) else patches.gather(x, _windows(x, size, stride))
    return tf.reshape(pixels, [-1, size * size * x.shape[-1]])


def _windows(x: Tensor, size: int, stride: int) -> np.ndarray:
    return patches.windows(patches.pixel_numbers(x.shape), size, stride, size // 2)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def _has_few_pixels(x: Tensor, stride: int) -> bool:
    return bool(x.shape[:3].num_elements() <= MOST_PRODUCT_PIXELS * stride**2)


def _suits_winograd(x: Tensor, kernel: Tensor, stride: int) -> bool:
    _, height, width, channels = x.shape
    return bool(
        (kernel.shape[0], stride) == (3, 1)
        and channels >= _LEAST_WINOGRAD_CHANNELS
        and min(height, width) >= _LEAST_WINOGRAD_SIDE
        and winograd.tiling(x.shape).tiles.shape[1] >= _LEAST_WINOGRAD_TILES
    )
