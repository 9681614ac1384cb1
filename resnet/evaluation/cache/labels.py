"""The labels of many records, in memory that grows with the labels that are listed and not with the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_ENTRY = np.dtype([("class", np.int32), ("value", np.float32)])


@dataclass(frozen=True)
class SparseLabels:
    """Most of a record's labels are 0 (absent) or else -1 (ignored), so only those that differ are listed."""

    class_num: int
    usual: np.ndarray  # Each record's unlisted classes have this label, 0 or -1.
    entries: np.ndarray  # Each record has an array of _ENTRY here.

    @classmethod
    def blank(cls, count: int, class_num: int) -> Self:
        entries = np.empty(count, object)
        entries.fill(np.empty(0, _ENTRY))
        return cls(class_num, np.zeros(count, np.float32), entries)

    @classmethod
    def from_dense(cls, labels: np.ndarray) -> Self:
        sparse = cls.blank(*labels.shape)
        sparse.usual[(labels == -1).sum(axis=1) > (labels == 0).sum(axis=1)] = -1
        for record, row in enumerate(labels):
            classes = np.flatnonzero(row != sparse.usual[record])
            sparse.entries[record] = entries = np.empty(len(classes), _ENTRY)
            entries["class"], entries["value"] = classes, row[classes]
        return sparse

    @classmethod
    def joined(cls, parts: Sequence["SparseLabels"]) -> Self:
        usual, entries = (np.concatenate([getattr(part, name) for part in parts]) for name in ("usual", "entries"))
        return cls(parts[0].class_num, usual, entries)

    def __len__(self) -> int:
        return len(self.usual)

    def __getitem__(self, records: np.ndarray | slice) -> Self:
        return type(self)(self.class_num, self.usual[records], self.entries[records])

    def __setitem__(self, records: np.ndarray, labels: "SparseLabels") -> None:
        self.usual[records], self.entries[records] = labels.usual, labels.entries

    def listed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The record, class and value of each label that is not its record's usual one."""
        counts = np.fromiter(map(len, self.entries), np.int64, len(self))
        entries = np.frombuffer(b"".join(self.entries), _ENTRY)
        return np.repeat(np.arange(len(self)), counts), entries["class"], entries["value"]

    def dense(self, classes: np.ndarray | None = None) -> np.ndarray:
        """Return float32 [records, classes], with all classes unless some are named."""
        classes = np.arange(self.class_num) if classes is None else classes
        column_of = np.full(self.class_num, -1)
        column_of[classes] = np.arange(len(classes))
        rows, listed_classes, values = self.listed()
        columns = column_of[listed_classes]
        is_wanted = columns >= 0
        labels = np.repeat(self.usual[:, None], len(classes), axis=1)
        labels[rows[is_wanted], columns[is_wanted]] = values[is_wanted]
        return labels

    def frequencies(self) -> np.ndarray:
        """Each class's mean over the labels that are not ignored."""
        rows, classes, values = self.listed()
        known_changes = (values >= 0).astype(int) - (self.usual[rows] >= 0)
        known = np.count_nonzero(self.usual >= 0) + np.bincount(classes, known_changes, self.class_num)
        return np.bincount(classes, values.clip(0), self.class_num) / np.maximum(known, 1)
