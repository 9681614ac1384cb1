"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for 16 outputs, not 144.

Every stage is a gather or a matrix product, so it runs at the processor's matrix rate.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from resnet.model.patches import gather, pixel_numbers, scatter

TILE = 4
_PATCH = TILE + 2
_POINTS = (0, 1, -1, 0.5, -2)  # with infinity; these round less than the usual 0, 1, -1, 2, -2


def _evaluation(coefficients: int) -> np.ndarray:
    """Evaluates a polynomial at each point."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _in_two_dimensions(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


# Correlation is the transpose of polynomial multiplication: evaluate, multiply, interpolate.
_INPUT = _in_two_dimensions(np.linalg.inv(_evaluation(_PATCH)).T)
_KERNEL = _in_two_dimensions(_evaluation(3))
_OUTPUT = _in_two_dimensions(_evaluation(TILE).T)


def tile_count(batch: int, height: int, width: int) -> int:
    return batch * -(-height // TILE) * -(-width // TILE)


@tf.custom_gradient
def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]]:
    """NHWC, stride 1, padding 1, with a known shape."""
    grid = tuple(x.shape[:3])
    channels, filters = kernel.shape[2:]
    patches, tiles = pixel_numbers(grid, _PATCH, TILE, 1).T, pixel_numbers(grid, TILE, TILE, 0).T
    inputs = _transform(_INPUT, gather(x, patches), channels)
    outputs = _transform(_OUTPUT, tf.matmul(inputs, _transform(_KERNEL, kernel, filters)), filters)
    y = tf.gather(tf.reshape(outputs, [-1, filters]), _places(*grid))

    def backward(dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        d_products = _transform(_OUTPUT.T, gather(dy, tiles), filters)
        # The transformed kernel is four times the size of the kernel, so it is made again rather than kept.
        with tf.control_dependencies([dy]):
            kernels = _transform(_KERNEL, tf.identity(kernel), filters)
        d_patches = _transform(_INPUT.T, tf.matmul(d_products, kernels, transpose_b=True), channels)
        d_kernel = _transform(_KERNEL.T, tf.matmul(inputs, d_products, transpose_a=True), filters)
        return scatter(d_patches, patches, x.shape), tf.reshape(d_kernel, kernel.shape)

    return y, backward


def _transform(matrix: np.ndarray, tensor: tf.Tensor, last_size: int) -> tf.Tensor:
    rows, columns = matrix.shape
    return tf.reshape(tf.matmul(matrix, tf.reshape(tensor, [columns, -1])), [rows, -1, last_size])


@functools.cache
def _places(batch: int, height: int, width: int) -> np.ndarray:
    """Where each pixel lies among the tiles' outputs."""
    numbers = pixel_numbers((batch, height, width), TILE, TILE, 0).T.ravel()
    return np.argsort(numbers)[-batch * height * width :].astype(np.int32).reshape(batch, height, width)
