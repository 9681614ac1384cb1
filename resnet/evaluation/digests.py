"""Digests of the pictures and labels that were scored, which tell whether two scores are of the same set."""

import contextlib
import hashlib

import numpy as np

from resnet.comm.world import World
from resnet.records import BadRecord, Dataset

DIGESTS = ("pictures_digest", "labels_digest")


class Digester:
    """Adds up a hash of each picture, so that names, order and the number of ranks do not count."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._pictures = self._labels = 0

    def add(self, records: np.ndarray, codes: np.ndarray) -> None:
        """`codes` has a row of `label_codes` for each record."""
        for record, row in zip(records, codes, strict=True):
            with contextlib.suppress(BadRecord):
                digest = hashlib.sha256(self._dataset.read(record).image)
                self._pictures += int.from_bytes(digest.digest())
                digest.update(row.tobytes())
                self._labels += int.from_bytes(digest.digest())

    def finish(self, world: World) -> dict[str, str]:
        """Collective."""
        sums = map(sum, zip(*world.allgather((self._pictures, self._labels)), strict=True))
        return {name: f"{total % 2**64:016x}" for name, total in zip(DIGESTS, sums, strict=True)}
