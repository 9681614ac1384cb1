"""Select some records of a data set, or a random sample that depends on nothing but its size."""

import hashlib
from typing import Any

import numpy as np

from resnet.inputs.sampling import records_at
from resnet.records import Dataset, Record

_SEED = 0  # It is not the run's seed, so that runs with different seeds are scored on the same records.


class Subset(Dataset):
    """It has the records with these `numbers`, numbered from 0."""

    def __init__(self, whole: Dataset, numbers: np.ndarray) -> None:
        vars(self).update(vars(whole))
        self.whole, self.numbers = whole, numbers
        self.fingerprint = hashlib.sha256(whole.fingerprint.encode() + numbers.astype("<i8").data).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, number: int) -> Record:
        return self.whole.read(self.numbers[number])

    def locate(self, number: int) -> str:
        return self.whole.locate(self.numbers[number])

    def label_counts(self, *how: Any, **named: Any) -> np.ndarray:
        return np.round(self.whole.label_counts(*how, **named) * (len(self) / len(self.whole))).astype(np.int64)


class Sample(Subset):
    """It has the records at `places` of a fixed shuffle."""

    def __init__(self, whole: Dataset, places: range) -> None:
        super().__init__(whole, records_at(np.arange(places.start, places.stop), len(whole), _SEED))
        self.places = places
        self.fingerprint = hashlib.sha256(f"{order_of(self)} {len(places)}".encode()).hexdigest()[:16]


def order_of(dataset: Dataset) -> str:
    """The result is the same for data sets that begin with the same records in the same order."""
    if isinstance(dataset, Sample):
        return f"{dataset.whole.fingerprint} shuffled, from {dataset.places.start}"
    return dataset.fingerprint


def at_most(dataset: Dataset, count: int | None) -> Dataset:
    """A smaller count gives the beginning of what a larger one gives."""
    if count is None:
        return dataset
    if isinstance(dataset, Sample):
        return Sample(dataset.whole, dataset.places[:count])
    return Sample(dataset, range(min(count, len(dataset))))
