"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products for 16 outputs, not 144.

Every stage is a gather or a matrix product, so it runs at the processor's matrix rate.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from resnet.model.cpu.patches import gather, pixel_numbers, scatter, windows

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


class Tiling(NamedTuple):
    """Pixel numbers, with a column for each tile."""

    patches: np.ndarray  # what a tile reads
    tiles: np.ndarray  # what it gives


def tiling(shape: tf.TensorShape) -> Tiling:
    """The fewest tiles that cover a batch: a side of 14 takes 16 pixels alone, but only 15 in a mosaic."""
    numbers = pixel_numbers(shape)
    mosaics = (_mosaic(numbers, across) for across in range(1, len(numbers) + 1) if len(numbers) % across == 0)
    best = min([numbers, *mosaics], key=lambda grid: len(grid) * -(-grid.shape[1] // TILE) * -(-grid.shape[2] // TILE))
    columns = windows(best, _PATCH, TILE, 1).T, windows(best, TILE, TILE, 0).T
    # Rows that are a power of two apart evict each other from the cache, so an empty tile makes the count odd.
    return Tiling(*(np.pad(part, [(0, 0), (0, 1 - part.shape[1] % 2)], constant_values=-1) for part in columns))


def forward(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Stride 1 and padding 1."""
    channels, filters = kernel.shape[2:]
    patches, tiles = tiling(x.shape)
    inputs = _transform(_INPUT, gather(x, patches), channels)
    outputs = _transform(_OUTPUT, tf.matmul(inputs, _transform(_KERNEL, kernel, filters)), filters)
    places = np.argsort(tiles.ravel())[-x.shape[:3].num_elements() :].astype(np.int32)
    return tf.gather(tf.reshape(outputs, [-1, filters]), places.reshape(x.shape[:3]))


def backward(x: tf.Tensor, kernel: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The transforms of input and kernel are several times their size, so they are made again rather than kept."""
    channels, filters = kernel.shape[2:]
    patches, tiles = tiling(x.shape)
    d_products = _transform(_OUTPUT.T, gather(dy, tiles), filters)
    d_inputs = tf.matmul(d_products, _transform(_KERNEL, kernel, filters), transpose_b=True)
    d_kernels = tf.matmul(_transform(_INPUT, gather(x, patches), channels), d_products, transpose_a=True)
    dx = scatter(_transform(_INPUT.T, d_inputs, channels), patches, x.shape)
    return dx, tf.reshape(_transform(_KERNEL.T, d_kernels, filters), kernel.shape)


def _transform(matrix: np.ndarray, tensor: tf.Tensor, last_size: int) -> tf.Tensor:
    rows, columns = matrix.shape
    return tf.reshape(tf.matmul(matrix, tf.reshape(tensor, [columns, -1])), [rows, -1, last_size])


def _mosaic(numbers: np.ndarray, across: int) -> np.ndarray:
    """The batch as one image. The line of zeros between two neighbours pads both."""
    spaced = np.pad(numbers, [(0, 0), (0, 1), (0, 1)], constant_values=-1)
    _, height, width = spaced.shape
    return spaced.reshape(-1, across, height, width).swapaxes(1, 2).reshape(1, -1, across * width)[:, :-1, :-1]
