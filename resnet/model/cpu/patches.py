"""Windows of an NHWC batch as one gather, which turns a convolution into a matrix product."""

import numpy as np
import tensorflow as tf


def pixel_numbers(shape: tf.TensorShape) -> np.ndarray:
    return np.arange(shape[:3].num_elements(), dtype=np.int32).reshape(shape[:3])


def windows(numbers: np.ndarray, side: int, stride: int, margin: int) -> np.ndarray:
    """A row for each window of a (batch, height, width) grid: its pixels' numbers, or -1 outside the image.

    There is a window for every `stride` pixels, and it starts `margin` before them.
    """
    after = [max(0, (length - 1) // stride * stride + side - margin - length) for length in numbers.shape[1:]]
    padded = np.pad(numbers, [(0, 0), (margin, after[0]), (margin, after[1])], constant_values=-1)
    views = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
    return views[:, ::stride, ::stride].reshape(-1, side * side)


def gather(x: tf.Tensor, numbers: np.ndarray) -> tf.Tensor:
    """Pixels by number; -1 is a pixel of zeros."""
    pixels = tf.reshape(x, [-1, x.shape[-1]])
    if numbers.min() >= 0:
        return tf.gather(pixels, numbers)
    return tf.gather(tf.concat([tf.zeros([1, x.shape[-1]], x.dtype), pixels], 0), numbers + 1)


def scatter(values: tf.Tensor, numbers: np.ndarray, shape: tf.TensorShape) -> tf.Tensor:
    """The transpose of `gather`: add each value to its pixel."""
    values = tf.reshape(values, [*numbers.shape, shape[-1]])
    return tf.reshape(tf.math.unsorted_segment_sum(values, numbers, shape[:3].num_elements()), shape)
