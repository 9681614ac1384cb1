"""From pooled features to what the kernel head's classifier sees. Nothing that is kept may be one picture's."""

import math
from collections.abc import Iterator

import numpy as np

from resnet.parts.heads.kernel import WIDTH, layout

_EPSILON = 1e-6  # that of Layers.layer_norm
_MOST_PICTURES, _SEVERAL = 2000, 3  # for a mean and a deviation
_COPY = 1e-5  # a squared distance, as a share of the squared length
_PAIRS_AT_A_TIME = 8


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
    units = pooled - mean
    units *= scale
    units -= units.mean(axis=-1, keepdims=True)
    units /= np.sqrt(np.einsum("...c,...c->...", units, units)[..., None] / units.shape[-1] + _EPSILON)
    return units, mean, scale


def steps_of(pooled: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """How much of each pooled channel one unit of a standardised vector stands for, in a usual picture."""
    sample = pooled[:: math.ceil(len(pooled) / _MOST_PICTURES), 0]
    return np.median(((sample - mean) * scale).std(axis=-1)) / scale


class RandomFeatures:
    """Projections and their products, whose dot product is near (r + r^2) / 2 for vectors with a correlation of r.

    The directions depend on the sizes alone. They are shuffled rows of a Hartley transform, which are orthogonal.
    Even if there are fewer of them than channels, they lose nothing of the first `intact` channels.
    """

    def __init__(self, channels: int, features: int, intact: int = 0) -> None:
        count, self._pairs = layout(channels, features)
        if intact and count * WIDTH < channels:
            share, rest = count * WIDTH / channels, _directions(channels - intact, count * WIDTH - intact)
            self.directions = np.zeros((channels, count * WIDTH), np.float32)
            self.directions[:intact, :intact] = math.sqrt(share) * np.eye(intact)
            self.directions[intact:, intact:] = math.sqrt(share * rest.shape[0] / rest.shape[1]) * rest
        else:
            self.directions = _directions(channels, count * WIDTH)
        sizes = np.array([count, len(self._pairs)]) * WIDTH
        self.scales = np.repeat((2 * sizes.clip(1)) ** -0.5, sizes).astype(np.float32)

    def add_linear(self, coefficients: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> None:
        """Make those classes' scores grow by the intact channels times `weights`."""
        rows = self.directions[: len(weights)]
        coefficients[: rows.shape[1], classes] += rows.T @ weights / (rows[0] @ rows[0] * self.scales[0])

    def __call__(self, units: np.ndarray) -> Iterator[np.ndarray]:
        """Some columns at a time. As prediction does, this averages over the mirror images."""
        projected = (units.reshape(-1, units.shape[-1]) @ self.directions).reshape(*units.shape[:2], -1)
        yield projected.mean(axis=1) * self.scales[0]
        blocks = projected.reshape(*units.shape[:2], -1, WIDTH)
        for start in range(0, len(self._pairs), _PAIRS_AT_A_TIME):
            pairs = self._pairs[start : start + _PAIRS_AT_A_TIME]
            products = np.empty((len(units), len(pairs), WIDTH), blocks.dtype)
            for place, (one, other) in enumerate(pairs):
                np.einsum("rmw,rmw->rw", blocks[:, :, one], blocks[:, :, other], out=products[:, place])
            products *= self.scales[-1] / units.shape[1]
            yield products.reshape(len(units), -1)


def _directions(channels: int, count: int) -> np.ndarray:
    random, size = np.random.default_rng(0), max(channels, count)
    rows, columns = random.permutation(size)[:channels], random.permutation(size)[:count]
    wave = np.sqrt(2 / channels) * np.cos(2 * np.pi * np.arange(size) / size - np.pi / 4)
    signs = random.choice(np.array([-1, 1], np.float32), (channels, 1))
    return signs * wave.astype(np.float32)[np.outer(rows, columns) % size]
