"""Windows of an NHWC batch as one gather, which turns a convolution into a matrix product."""

import functools

import numpy as np
import tensorflow as tf


@functools.cache
def pixel_numbers(grid: tuple[int, int, int], side: int, stride: int, margin: int) -> np.ndarray:
    """A row for each window of a (batch, height, width) grid: its pixels' numbers, or -1 outside the image.

    There is a window for every `stride` pixels, and it starts `margin` before them.
    """
    numbers = np.arange(np.prod(grid), dtype=np.int32).reshape(grid)
    edges = [
        (0, 0),
        *((margin, max(0, (length - 1) // stride * stride + side - margin - length)) for length in grid[1:]),
    ]
    views = np.lib.stride_tricks.sliding_window_view(np.pad(numbers, edges, constant_values=-1), (side, side), (1, 2))
    return views[:, ::stride, ::stride].reshape(-1, side * side)


def gather(x: tf.Tensor, numbers: np.ndarray) -> tf.Tensor:
    """Pixels by number; -1 is a pixel of zeros."""
    pixels = tf.concat([tf.zeros([1, x.shape[-1]], x.dtype), tf.reshape(x, [-1, x.shape[-1]])], 0)
    return tf.gather(pixels, numbers + 1)


def scatter(values: tf.Tensor, numbers: np.ndarray, shape: tf.TensorShape) -> tf.Tensor:
    """The transpose of `gather`: add each value to its pixel."""
    return tf.reshape(tf.math.unsorted_segment_sum(values, numbers, shape[:3].num_elements()), shape)


def windows(x: tf.Tensor, side: int, stride: int) -> tf.Tensor:
    """With padding of (side - 1) / 2. Its gradient is dense, where that of `gather` would be sparse."""
    numbers = pixel_numbers(tuple(x.shape[:3]), side, stride, side // 2)
    return tf.custom_gradient(lambda x: (gather(x, numbers), lambda dy: scatter(dy, numbers, x.shape)))(x)
