"""Convolution with symmetric padding."""

import tensorflow as tf


def padding(width: int, layout: str) -> list[list[int]]:
    return [[width, width] if axis in "HW" else [0, 0] for axis in layout]


def convolve(x: tf.Tensor, kernel: tf.Tensor, stride: int, layout: str) -> tf.Tensor:
    size = kernel.shape[0]
    if stride == 1 or size == 1:
        return tf.nn.conv2d(x, kernel, stride, "SAME", layout)
    return tf.nn.conv2d(tf.pad(x, padding(size // 2, layout)), kernel, stride, "VALID", layout)
