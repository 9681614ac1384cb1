"""Convolution with symmetric padding, by the method that is fastest for its shape."""

import tensorflow as tf

from resnet.model import patches, winograd

# Below these, Winograd's transforms cost about as much as the products that they save.
_LEAST_WINOGRAD_CHANNELS = 128
_LEAST_WINOGRAD_TILES = 32
_LEAST_WINOGRAD_SIDE = 3
# With few output pixels, oneDNN spends as long reordering a kernel as using it.
_MOST_PRODUCT_PIXELS = 1024
_WIDEST_VECTOR = 16  # floats


def padding(width: int, layout: str) -> list[list[int]]:
    return [[width, width] if axis in "HW" else [0, 0] for axis in layout]


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, layout: str, tuned_for_cpu: bool = False) -> tf.Tensor:
    size = kernel.shape[0]
    if tuned_for_cpu and x.dtype == tf.float32 and x.shape.is_fully_defined():
        if (size, stride) == (3, 1) and _suits_winograd(*x.shape):
            return winograd.convolve(x, kernel)
        if x.shape[:3].num_elements() <= _MOST_PRODUCT_PIXELS * stride**2:
            return as_product(x, kernel, stride)
    if size == 1 and stride > 1 and layout == "NHWC" and x.shape[-1] % _WIDEST_VECTOR:
        # oneDNN gives a wrong kernel gradient for a strided 1x1 over channels that do not fill a vector.
        x, stride = x[:, ::stride, ::stride], 1
    if stride == 1 or size == 1:
        return tf.nn.conv2d(x, kernel, stride, "SAME", layout)
    return tf.nn.conv2d(tf.pad(x, padding(size // 2, layout)), kernel, stride, "VALID", layout)


def as_product(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    batch, height, width, channels = x.shape
    size, filters = kernel.shape[0], kernel.shape[-1]
    if (size, stride) != (1, 1):
        x = patches.windows(x, size, stride)
    y = tf.matmul(tf.reshape(x, [-1, size * size * channels]), tf.reshape(kernel, [-1, filters]))
    return tf.reshape(y, [batch, -(-height // stride), -(-width // stride), filters])


def _suits_winograd(batch: int, height: int, width: int, channels: int) -> bool:
    return (
        channels >= _LEAST_WINOGRAD_CHANNELS
        and min(height, width) >= _LEAST_WINOGRAD_SIDE
        and winograd.tile_count(batch, height, width) >= _LEAST_WINOGRAD_TILES
    )
