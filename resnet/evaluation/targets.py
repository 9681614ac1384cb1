"""Thresholds that reach a least recall or precision on new pictures, nine times in ten.

docs/metrics.md explains the margins, and benchmarks/targets.py checks them by simulation.
"""

import math
from typing import NamedTuple

import numpy as np

from resnet.evaluation.intervals import independent_share
from resnet.evaluation.table import Column, ScoreTable

_RISK = 0.1
_PRECISION_Z = 1.6  # This is more than the 1.28 of a single bound, since the best of many cuts is taken.


class Cut(NamedTuple):
    logit: float
    problem: str = ""  # This says why the target may not hold.


def tune_for_targets(table: ScoreTable, recall: np.ndarray, precision: np.ndarray) -> dict[int, Cut]:
    """Return a cut for each class with a target above 0. One without positives has NaN."""
    cuts = {}
    for column in table.columns():
        if recall[column.index] or precision[column.index]:
            groups = column.records if table.groups is None else table.groups[column.records]
            cuts[column.index] = cut_for(column, groups, recall[column.index], precision[column.index])
    return cuts


def cut_for(column: Column, groups: np.ndarray, recall: float, precision: float) -> Cut:
    """Where the two targets conflict, recall wins."""
    if not column.is_present.any():
        return Cut(math.nan, "no positives")
    if not recall:
        return _for_precision(column, groups, precision)
    highest = _for_recall(column.scores[column.is_present], groups[column.is_present], recall)
    if not precision or highest.problem:
        return highest
    lowest = _for_precision(column, groups, precision)
    if lowest.problem or lowest.logit > highest.logit:
        return Cut(highest.logit, "no threshold is sure to reach both targets, so it keeps only the recall")
    return Cut((lowest.logit + highest.logit) / 2)


def _for_recall(positives: np.ndarray, groups: np.ndarray, recall: float) -> Cut:
    """The share of new positives below the k-th lowest of n is a beta variable, whatever the scores' distribution."""
    share, rising = independent_share(groups), np.sort(positives)
    count = max(round(share * len(positives)), 1)
    misses = np.arange(count)
    ratios = np.log((count - misses) / (misses + 1) * (1 - recall) / recall)
    at_most = np.exp(count * math.log(recall) + np.cumsum(ratios) - ratios).cumsum()  # This is the binomial's CDF.
    if (allowed := int(np.count_nonzero(at_most <= _RISK)) - 1) >= 0:
        return Cut(_just_below(rising[int(allowed / share)]))
    needed = math.ceil(math.log(_RISK) / math.log(recall))
    return Cut(_just_below(rising[0]), f"too few positives: a recall of {recall:g} needs {needed} independent ones")


def _for_precision(column: Column, groups: np.ndarray, precision: float) -> Cut:
    """Take the lowest cut at which the lower bound of precision reaches the target."""
    order = np.argsort(-column.scores, kind="stable")
    falling, hits = column.scores[order], column.is_present[order].cumsum()
    last_of_ties = np.flatnonzero(np.append(falling[1:] < falling[:-1], True))
    share = independent_share(groups[order[: 2 * hits[-1]]])
    hits, predicted = share * hits[last_of_ties], share * (last_of_ties + 1)
    # This is the score test with a continuity correction.
    surplus = (hits - 0.5 - precision * predicted) / np.sqrt(predicted * precision * (1 - precision))
    if len(sure := np.flatnonzero(surplus >= _PRECISION_Z)):
        return Cut(_just_below(falling[last_of_ties[sure[-1]]]))
    best = last_of_ties[(hits / (predicted + 1)).argmax()]
    is_reached = (hits >= precision * predicted).any()
    why = "too few positives score high enough to be sure of" if is_reached else "no threshold reaches"
    return Cut(_just_below(falling[best]), f"{why} a precision of {precision:g}")


def _just_below(logit: float) -> float:
    """Another processor rounds the same picture's score otherwise."""
    return float(logit) - 1e-4 * max(abs(float(logit)), 1)
