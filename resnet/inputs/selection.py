"""Random parts of a data set, which depend on nothing but its size: a held-out share, or its first so many."""

import hashlib
from typing import Any

import numpy as np

from resnet.errors import UserError
from resnet.inputs.order import records_at
from resnet.records import Dataset, Record

_SEED = 0  # not the run's, so that runs with different seeds are scored on the same records


class Selection(Dataset):
    """The records at `places` of a fixed shuffle, numbered from 0."""

    def __init__(self, whole: Dataset, places: range) -> None:
        vars(self).update(vars(whole))
        self.whole, self.places = whole, places
        self.numbers = records_at(np.arange(places.start, places.stop), len(whole), _SEED)
        self.fingerprint = hashlib.sha256(f"{order_of(self)} {len(places)}".encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, number: int) -> Record:
        return self.whole.read(self.numbers[number])

    def locate(self, number: int) -> str:
        return self.whole.locate(self.numbers[number])

    def label_counts(self, *how: Any, **named: Any) -> np.ndarray:
        return np.round(self.whole.label_counts(*how, **named) * (len(self) / len(self.whole))).astype(np.int64)


def order_of(dataset: Dataset) -> str:
    """The same for data sets that begin with the same records in the same order."""
    if isinstance(dataset, Selection):
        return f"{dataset.whole.fingerprint} shuffled, from {dataset.places.start}"
    return dataset.fingerprint


def hold_out(dataset: Dataset, fraction: float) -> tuple[Dataset, Dataset]:
    """The records to train on, and those to validate on."""
    kept = len(dataset) - max(1, round(fraction * len(dataset)))
    if kept < 1:
        raise UserError(f"--val_fraction={fraction} leaves none of {len(dataset)} record(s) to train on; lower it")
    return Selection(dataset, range(kept)), Selection(dataset, range(kept, len(dataset)))


def at_most(dataset: Dataset, count: int | None) -> Dataset:
    """A smaller count gives the beginning of what a larger one gives."""
    if count is None:
        return dataset
    if isinstance(dataset, Selection):
        return Selection(dataset.whole, dataset.places[:count])
    return Selection(dataset, range(min(count, len(dataset))))
