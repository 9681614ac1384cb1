"""A mosaic is a sample that shows several pictures, and has the labels of all.

A batch's rows are its samples' own pictures, and then the further ones of each mosaic among them.
"""

from typing import NamedTuple

import numpy as np

from resnet.config.inputs import InputConfig
from resnet.inputs.order import Purpose, uniform

# The further pictures come from a stretch of the stream that no run reaches, so they follow the sampler too.
_FAR = 1 << 62
_LIKELY = 0.5


class Layout(NamedTuple):
    """Each array has an entry for each picture of the batch."""

    positions: np.ndarray  # Its position in the stream chooses its record and its crop.
    samples: np.ndarray  # This sample shows it.
    tiles: np.ndarray  # Its place in that sample is given as top, left, bottom and right.

    @property
    def shapes(self) -> np.ndarray:
        return self.tiles[:, 2:] - self.tiles[:, :2]


def lay_out(config: InputConfig, positions: np.ndarray, shape: tuple[int, int]) -> Layout:
    samples, tiles = np.arange(len(positions)), np.tile((0, 0, *shape), (len(positions), 1))
    if not config.mosaic:
        return Layout(positions, samples, tiles)
    mosaics = np.flatnonzero(uniform(config.random_seed, Purpose.MOSAIC, positions, 1) < config.mosaic)
    tiles[mosaics], *further = config.tiles[shape]
    others = _FAR + len(further) * positions[mosaics, None] + np.arange(len(further))
    return Layout(
        np.append(positions, others),
        np.append(samples, mosaics.repeat(len(further))),
        np.concatenate([tiles, np.tile(further, (len(mosaics), 1))]),
    )


def unite(labels: np.ndarray, layout: Layout, count: int) -> np.ndarray:
    """Give each of `count` samples the highest confidence that any of its tiles has.

    A class that is unknown in one tile may be there, so it stays unknown unless another tile likely has it.
    """
    if len(labels) == count:
        return labels
    united, mosaics = labels[:count].copy(), np.unique(layout.samples[count:])
    tiles = np.concatenate([united[mosaics, None], labels[count:].reshape(len(mosaics), -1, labels.shape[1])], axis=1)
    highest, lowest = tiles.max(axis=1), tiles.min(axis=1)
    united[mosaics] = np.where((lowest < 0) & (highest < _LIKELY), lowest, highest)
    return united
