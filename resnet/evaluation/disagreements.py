"""Where a model and the labels disagree: likely wrong labels, and classes that are taken for each other."""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from resnet.evaluation.table import ABSENT, PRESENT, Column, ScoreTable

_MOST_IN_A_PAIRING = 10  # Only this many missed and false classes of an image are paired.
# The k-th suspect of a class, and of a kind, loses this times log(k) of its log-odds, so that none fills the list.
_CLASS_DAMPING, _KIND_DAMPING = 0.5, 1.0
_FEW_POSITIVES = 3
_OF_MODEL, _OF_VOTE = 0.8, 0.4  # Two opinions that rest on the same features are worth little more than one.
_MOST_WAITING = 200_000
_CANDIDATE = np.dtype(
    [("record", np.int64), ("class", np.int64), ("is_labelled", bool), ("margin", np.float32), ("logit", np.float32)]
)


class Suspect(NamedTuple):
    record: int
    class_index: int
    is_labelled: bool
    margin: float  # The logit lies this far on the wrong side of the class's threshold.
    logit: float


class Confusion(NamedTuple):
    missed: int
    predicted: int
    images: int


class SuspectRanking:
    """The `count` labels that are likeliest to be wrong, from columns of scores that may come in parts.

    False and missing labels are taken to be equally many. Present labels are usually few, so a larger share of them
    goes missing than of absent ones is added. A label's log-odds of being wrong are the model's plus that share's log.
    """

    def __init__(self, count: int, least_margin: float = 0, positives: np.ndarray | None = None) -> None:
        """`positives` counts each class's pictures, if the scores are left-out ones that were learnt from those."""
        self._count, self._least_margin, self._positives = count, least_margin, positives
        self._parts, self._waiting = [np.empty(0, _CANDIDATE)], 0
        self._labels = np.zeros(2)  # It counts the absent and the present ones.

    def add(self, column: Column, cut: float = 0) -> None:
        margins = np.where(column.is_present, -1, 1) * (column.scores - cut)
        self._labels += np.bincount(column.is_present, minlength=2)
        wrong = np.flatnonzero(margins > self._least_margin)
        if len(wrong):
            self._parts.append(found := np.empty(len(wrong), _CANDIDATE))
            found["record"], found["class"] = column.records[wrong], column.index
            found["is_labelled"], found["margin"] = column.is_present[wrong], margins[wrong]
            found["logit"] = column.scores[wrong]
            self._waiting += len(found)
        if self._waiting > _MOST_WAITING:
            self._best_of_each_kind()

    def likeliest(self, vote: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None) -> list[Suspect]:
        """`vote` takes the candidates' records and classes, and gives a second opinion's logits for them."""
        found, priority = self._best_of_each_kind()
        if vote:
            logits = _OF_MODEL * found["logit"] + _OF_VOTE * vote(found["record"], found["class"])
            priority = self._priorities(found, logits)
        kinds = found["is_labelled"].astype(int)
        priority += np.log(self._labels.clip(1))[kinds] - _KIND_DAMPING * np.log(_places(kinds, priority))
        return [Suspect(*each) for each in found[np.argsort(-priority, kind="stable")[: self._count]].tolist()]

    def _best_of_each_kind(self) -> tuple[np.ndarray, np.ndarray]:
        """Drop the others, which later columns can only push further down. Also return the priorities."""
        found = np.concatenate(self._parts)
        priority = self._priorities(found, found["logit"])
        is_kept = _places(found["is_labelled"], priority) <= self._count
        self._parts, self._waiting = [found[is_kept]], 0
        return found[is_kept], priority[is_kept]

    def _priorities(self, found: np.ndarray, logits: np.ndarray) -> np.ndarray:
        priority = np.where(found["is_labelled"], -1.0, 1.0) * logits
        if self._positives is not None:
            # A head that saw few other pictures of a class doubts the true ones too.
            others = (self._positives[found["class"]] - 1).clip(0) + 0.1
            priority += found["is_labelled"] * np.log(others / (others + _FEW_POSITIVES))
        return priority - _CLASS_DAMPING * np.log(_places(2 * found["class"] + found["is_labelled"], priority))


def _places(groups: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Each one's place within its group, from 1 for the highest priority."""
    order = np.lexsort((-priority, groups))
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(1, len(order) + 1) - groups[order].searchsorted(groups[order])
    return places


def suspects(table: ScoreTable, cuts: np.ndarray, count: int) -> list[Suspect]:
    """The labels that lie on the wrong side of `cuts`, the likeliest mistake first."""
    ranking = SuspectRanking(count)
    for column in table.columns():
        ranking.add(column, cuts[column.index])
    return ranking.likeliest()


def confusions(table: ScoreTable, activation: str, count: int) -> list[Confusion]:
    """The commonest pairs of a class that was missed and one that was falsely predicted in the same image."""
    pairs: collections.Counter[tuple[int, int]] = collections.Counter()
    for scores, labels in zip(table.scores, table.labels, strict=True):
        is_predicted = predicted(scores, activation)
        missed, false = (
            np.flatnonzero((labels == PRESENT) & ~is_predicted),
            np.flatnonzero((labels == ABSENT) & is_predicted),
        )
        surest = missed[np.argsort(scores[missed])], false[np.argsort(-scores[false])]
        pairs.update(itertools.product(*(each[:_MOST_IN_A_PAIRING].tolist() for each in surest)))
    return [Confusion(*pair, images) for pair, images in pairs.most_common(count)]


def predicted(scores: np.ndarray, activation: str) -> np.ndarray:
    """Given log-odds, mark each score of 0.5 or more, or under softmax the best class."""
    return scores == scores.max(axis=-1, keepdims=True) if activation == "softmax" else scores >= 0
