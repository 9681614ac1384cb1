"""Convolution with symmetric padding, by the method that is fastest for its shape."""

import tensorflow as tf

from resnet.model import winograd

# Below these, Winograd's transforms cost more than the products that they save.
_LEAST_WINOGRAD_CHANNELS = 128
_LEAST_WINOGRAD_TILES = 16
_LEAST_WINOGRAD_SIDE = 3
_WIDEST_VECTOR = 16  # floats


def padding(width: int, layout: str) -> list[list[int]]:
    return [[width, width] if axis in "HW" else [0, 0] for axis in layout]


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, layout: str, may_use_winograd: bool = False) -> tf.Tensor:
    size = kernel.shape[0]
    if may_use_winograd and (size, stride) == (3, 1) and _suits_winograd(x):
        return winograd.convolve(x, kernel)
    if size == 1 and stride > 1 and layout == "NHWC" and x.shape[-1] % _WIDEST_VECTOR:
        # oneDNN gives a wrong kernel gradient for a strided 1x1 over channels that do not fill a vector.
        x, stride = x[:, ::stride, ::stride], 1
    if stride == 1 or size == 1:
        return tf.nn.conv2d(x, kernel, stride, "SAME", layout)
    return tf.nn.conv2d(tf.pad(x, padding(size // 2, layout)), kernel, stride, "VALID", layout)


def _suits_winograd(x: tf.Tensor) -> bool:
    if x.dtype != tf.float32 or not x.shape.is_fully_defined():
        return False
    batch, height, width, channels = x.shape
    return (
        channels >= _LEAST_WINOGRAD_CHANNELS
        and min(height, width) >= _LEAST_WINOGRAD_SIDE
        and winograd.tile_count(batch, height, width) >= _LEAST_WINOGRAD_TILES
    )
