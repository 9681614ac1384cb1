"""Hashes of the pictures that a model and its starting weights were trained on, in seen.npz beside its checkpoints."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from resnet.images.perceptual import WORDS
from resnet.records.cache import read_arrays, write_arrays
from resnet.records.catalog import Catalog
from resnet.splits.copies import NEAR, Look, matches, near_pairs

SEEN_NAME = "seen.npz"
_PICTURE = np.dtype([("file", "<u8"), ("hash", "<u4", WORDS)])
_SAMPLE, _RADIUS_SHARE = 20_000, 0.7


@dataclass(frozen=True)
class Seen:
    pictures: np.ndarray = field(default_factory=lambda: np.empty(0, _PICTURE))
    radius: int = NEAR  # If pixels cannot be compared, hashes within this many bits count as copies.
    trained_on: str = ""  # This is the fingerprint of the run's training set.
    validation: str = ""  # This is the fingerprint of its validation set.
    left_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # These validation records were seen.

    def with_training_set(self, catalog: Catalog, fingerprint: str) -> Self:
        own = np.empty(len(catalog.rows), _PICTURE)
        own["file"], own["hash"] = catalog.rows["file"], catalog.rows["hash"]
        pictures = np.concatenate([own, self.pictures])
        pictures = pictures[np.unique(pictures["file"], return_index=True)[1]]  # Sorting hides the training order.
        radius = min(self.radius, _radius_for(catalog.rows[:_SAMPLE]))
        return dataclasses.replace(self, pictures=pictures, radius=radius, trained_on=fingerprint)

    def among(self, catalog: Catalog, look: Look, look_at_seen: Look) -> np.ndarray:
        """Return the numbers of the rows that are seen pictures or their copies."""
        return np.flatnonzero(matches(catalog.rows, self.pictures, look, look_at_seen, self.radius) >= 0)

    def write(self, folder: Path) -> None:
        write_arrays(folder / SEEN_NAME, **vars(self))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        saved: dict[str, Any] | None = read_arrays(folder / SEEN_NAME)
        return cls(**{name: each if each.ndim else each.item() for name, each in saved.items()}) if saved else None


def _radius_for(rows: np.ndarray) -> int:
    """Choose a radius well below the distance between this set's different pictures, which is small for X-rays."""
    pairs = near_pairs(rows["hash"])
    apart = pairs.bits[rows["unit"][pairs.first] != rows["unit"][pairs.second]]
    return int(_RADIUS_SHARE * (apart[len(rows) // 200] if len(apart) > len(rows) // 200 else NEAR))
