"""Cached features in memory, and the batches that training and evaluation take from them."""

import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.evaluation.cache.labels import SparseLabels
from resnet.inputs.pipeline import Batch, Sampler
from resnet.inputs.sampling import Purpose, uniform


class Part(NamedTuple):
    """Consecutive records. Only the readable ones have a row."""

    maps: np.ndarray
    labels: SparseLabels
    records: np.ndarray
    bad: dict[int, str]


@dataclass
class Features:
    """A row for each record. Those of unreadable records are zero."""

    maps: np.ndarray
    labels: SparseLabels
    bad: dict[int, str]
    done: int = 0  # This counts the records so far.
    cached: int = 0  # So many of them needed no computing.

    def add(self, part: Part) -> None:
        """The records that come next."""
        self.maps[part.records], self.labels[part.records] = part.maps, part.labels
        self.bad |= part.bad
        self.done += len(part.records) + len(part.bad)

    @property
    def is_complete(self) -> bool:
        return self.done == len(self.maps)

    def readable(self) -> np.ndarray:
        return np.setdiff1d(np.arange(self.done), list(self.bad))

    def rows(self, start: int, stop: int) -> Part:
        bad = {record: why for record, why in self.bad.items() if start <= record < stop}
        records = np.setdiff1d(np.arange(start, stop), list(bad))
        return Part(self.maps[records], self.labels[records], records, bad)

    def evaluation_batches(self, world: World, batch_size: int) -> Generator[Batch, None, None]:
        start, stop = (self.done * rank // world.size for rank in (world.rank, world.rank + 1))
        for first in range(start, stop, batch_size):
            part = self.rows(first, min(first + batch_size, stop))
            yield Batch(part.maps, part.labels.dense(), part.records, part.bad)

    def training_batches(
        self, sampler: Sampler, records_at: Callable[[np.ndarray], np.ndarray], seed: int
    ) -> Generator[Batch, None, None]:
        """Endless. Each sample is one of its mirror images; an unreadable record gives way to the next."""
        readable = self.readable()
        for number in itertools.count():
            positions = sampler.positions(number)
            records = readable[readable.searchsorted(records_at(positions)) % len(readable)]
            mirrors = (uniform(seed, Purpose.AUGMENT, positions, 1)[:, 0] * self.maps.shape[1]).astype(int)
            yield Batch(self.maps[records, mirrors], self.labels[records].dense(), records, {}, int(positions[0]))
