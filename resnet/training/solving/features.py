"""From pooled features to what the kernel head's classifier sees. Nothing that is kept may be one picture's."""

import math

import numpy as np

_EPSILON = 1e-6  # that of Layers.layer_norm
_MOST_PICTURES, _SEVERAL = 2000, 3  # for a mean and a deviation
_COPY = 1e-5  # a squared distance, as a share of the squared length
_SPREAD = 0.4  # of the exponents; with more, a few large features would drown the others
_LINEAR_SHARE = 0.28  # leaves it as large as the rest, as in a Gaussian kernel


def standardise(pooled: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The vectors as the head normalises them, and each channel's mean and scale."""
    sample = pooled[:: math.ceil(len(pooled) / _MOST_PICTURES)].astype(np.float64)
    # Copies count once, or the mean would be the picture that is listed most.
    products = sample[:, 0] @ sample[:, 0].T
    lengths = products.diagonal()
    sample = sample[~np.tril(lengths + lengths[:, None] - 2 * products <= _COPY * lengths, -1).any(axis=1)]
    mean, scale = np.zeros(pooled.shape[-1], np.float32), np.ones(pooled.shape[-1], np.float32)
    if len(sample) >= _SEVERAL:
        mean[:], deviation = sample.mean(axis=(0, 1)), sample.std(axis=(0, 1))
        scale /= deviation + 0.01 * deviation.mean() + _EPSILON  # a channel that hardly varies is not blown up
    units = (pooled - mean) * scale
    units -= units.mean(axis=-1, keepdims=True)
    units /= np.sqrt(np.einsum("...c,...c->...", units, units)[..., None] / units.shape[-1] + _EPSILON)
    return units, mean, scale


class RandomFeatures:
    """Exponentials of projections that depend on the two sizes alone.

    The directions are random rows of a Hartley transform, so they are orthogonal for any number of features. The part
    of the features that is linear in the input then lies in their span, where it can be given its own weight.
    """

    def __init__(self, channels: int, count: int) -> None:
        random, size = np.random.default_rng(0), max(channels, count)
        rows, signs = random.permutation(size)[:channels], random.choice(np.float32([-1, 1]), (channels, 1))
        wave = np.sqrt(2 / size) * np.cos(2 * np.pi * np.arange(size) / size - np.pi / 4)
        self._basis = signs * wave.astype(np.float32)[np.outer(rows, np.arange(count)) % size]
        self.directions = _SPREAD * math.sqrt(size / channels) * self._basis
        self.mean = math.exp(_SPREAD**2 / 2)
        self._scale = 1 / (_SPREAD**2 * math.sqrt(count))  # gives a picture's features a length near 1

    def __call__(self, units: np.ndarray) -> np.ndarray:
        """As prediction does, this averages over the mirror images."""
        total = sum(np.exp(each @ self.directions) for each in np.moveaxis(units, 1, 0))
        return self.weigh(total / units.shape[1] - self.mean)

    def weigh(self, rows: np.ndarray) -> np.ndarray:
        """Shrink the linear part, which would outweigh the rest. The map is symmetric, so it serves weights too."""
        return self._scale * (rows - (1 - _LINEAR_SHARE) * (rows @ self._basis.T) @ self._basis)
