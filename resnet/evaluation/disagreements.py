"""Where a model and the labels disagree: likely wrong labels, and classes that are taken for each other."""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from resnet.evaluation.table import ABSENT, PRESENT, ScoreTable

_MOST_IN_A_PAIRING = 10  # Only this many missed and false classes of an image are paired.


class Suspect(NamedTuple):
    record: int
    class_index: int
    is_labelled: bool
    margin: float  # The logit lies this far on the wrong side of the class's threshold.


class Confusion(NamedTuple):
    missed: int
    predicted: int
    images: int


def suspects(table: ScoreTable, cuts: np.ndarray, count: int) -> list[Suspect]:
    """The likeliest first. A class's k-th counts 1 / sqrt(k) of its margin, so that no class fills the list."""
    ranked: list[tuple[float, Suspect]] = []
    for column in table.columns():
        margins = np.where(column.is_present, -1, 1) * (column.scores - cuts[column.index])
        wrong = np.flatnonzero(margins > 0)
        for k, place in enumerate(wrong[np.argsort(-margins[wrong], kind="stable")[:count]].tolist(), 1):
            priority = margins[place] / k**0.5
            if len(ranked) >= count and priority <= ranked[count - 1][0]:
                break
            found = Suspect(int(column.records[place]), column.index, bool(column.is_present[place]), margins[place])
            ranked.append((priority, found))
        ranked = sorted(ranked, key=lambda pair: -pair[0])[:count]
    return [found for _, found in ranked]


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
