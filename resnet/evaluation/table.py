"""Every image's scores and labels in one table on rank 0, and the curves that are drawn from a column of it."""

import math
import os
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from resnet.comm.world import World
from resnet.config.labels import is_present
from resnet.evaluation.activation import ranking_scores
from resnet.evaluation.spool import BLOCK_SCORES, temporary_storage

PRESENT, ABSENT, IGNORED = 1, 0, -1
_Rows = tuple[np.ndarray, Sequence[str], np.ndarray, np.ndarray]  # These are records, names, scores and labels.


@dataclass(frozen=True)
class Column:
    """One class, on the images whose label for it is known."""

    index: int
    records: np.ndarray
    scores: np.ndarray
    is_present: np.ndarray


@dataclass(frozen=True)
class ScoreTable:
    """A row for each record. All labels of an unreadable one are ignored, and it has no name."""

    scores: np.ndarray  # These are log-odds.
    labels: np.ndarray
    names: list[str]
    groups: np.ndarray | None = None  # Pictures of one group share a number. Without groups it is None.

    def readable(self) -> np.ndarray:
        return np.flatnonzero(list(map(bool, self.names)))

    def columns(self) -> Iterator[Column]:
        width = max(1, BLOCK_SCORES // len(self.scores))
        for first in range(0, self.scores.shape[1], width):
            strips = (np.ascontiguousarray(each[:, first : first + width].T) for each in (self.scores, self.labels))
            for index, (scores, labels) in enumerate(zip(*strips, strict=True), first):
                known = np.flatnonzero(labels != IGNORED)
                yield Column(index, known, scores[known], labels[known] == PRESENT)


def label_codes(labels: np.ndarray, positive_from: float) -> np.ndarray:
    return np.where(labels < 0, IGNORED, is_present(labels, positive_from)).astype(np.int8)


class TableMaker:
    """The other ranks keep their rows in a temporary file until the end, since ranks do not score in step."""

    def __init__(self, shape: tuple[int, int], activation: str, positive_from: float, world: World) -> None:
        self._activation, self._positive_from, self._world = activation, positive_from, world
        self._waiting, self._batches = tempfile.SpooledTemporaryFile(4 * BLOCK_SCORES), 0  # noqa: SIM115
        self._table = None
        if world.is_root:
            self._table = ScoreTable(_array(shape, np.float32), _array(shape, np.int8), [""] * shape[0])
            self._table.labels[:] = IGNORED

    def add(self, records: np.ndarray, names: Sequence[str], logits: np.ndarray, labels: np.ndarray) -> None:
        rows = records, names, ranking_scores(logits, self._activation), label_codes(labels, self._positive_from)
        if self._table:
            self._put(rows)
            return
        with temporary_storage():
            pickle.dump(rows, self._waiting)
        self._batches += 1

    def finish(self) -> ScoreTable | None:
        """All ranks call this, and only rank 0 gets the table."""
        with self._waiting:
            self._waiting.seek(0)
            for number in range(max(self._world.allgather(self._batches))):
                own = pickle.load(self._waiting) if number < self._batches else None
                for rows in filter(None, self._world.gather(own)):
                    self._put(rows)
        return self._table

    def _put(self, rows: _Rows) -> None:
        assert self._table is not None
        records, names, self._table.scores[rows[0]], self._table.labels[rows[0]] = rows
        for record, name in zip(records.tolist(), names, strict=True):
            self._table.names[record] = name


def _array(shape: tuple[int, int], kind: type) -> np.ndarray:
    if shape[0] * shape[1] <= BLOCK_SCORES:
        return np.zeros(shape, kind)
    with temporary_storage(), tempfile.TemporaryFile() as file:
        # A mapped file that finds the disk full would kill the process.
        os.posix_fallocate(file.fileno(), 0, shape[0] * shape[1] * np.dtype(kind).itemsize)
        return np.memmap(file, kind, "r+", shape=shape)


def roc_auc(column: Column) -> float:
    """The chance that a positive outscores a negative, with a tie as a half. NaN without both."""
    positives, negatives = column.scores[column.is_present], np.sort(column.scores[~column.is_present])
    if not (len(positives) and len(negatives)):
        return math.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean() / 2 / len(negatives))


def precision_recall(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """At the score of each positive, from the highest down."""
    positives = np.sort(column.scores[column.is_present])
    cuts = np.unique(positives)[::-1]
    hits = len(positives) - positives.searchsorted(cuts)
    return hits / (len(column.scores) - np.sort(column.scores).searchsorted(cuts)), hits / len(positives)
