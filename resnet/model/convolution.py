"""Convolution with symmetric padding, as TensorFlow's own op."""

import tensorflow as tf

_WIDEST_VECTOR = 16  # floats


def padding(width: int, layout: str) -> list[list[int]]:
    return [[width, width] if axis in "HW" else [0, 0] for axis in layout]


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, layout: str) -> tf.Tensor:
    size = kernel.shape[0]
    if size == 1 and stride > 1 and layout == "NHWC" and x.shape[-1] % _WIDEST_VECTOR:
        # oneDNN gives a wrong kernel gradient for a strided 1x1 over channels that do not fill a vector.
        x, stride = x[:, ::stride, ::stride], 1
    if stride == 1 or size == 1:
        return tf.nn.conv2d(x, kernel, stride, "SAME", layout)
    return tf.nn.conv2d(tf.pad(x, padding(size // 2, layout)), kernel, stride, "VALID", layout)
