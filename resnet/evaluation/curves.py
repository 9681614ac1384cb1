"""ROC AUC, precision-recall curves, and the bootstrap of mAP."""

import math

import numpy as np

from resnet.evaluation.table import Column, ScoreTable

USUAL_RESAMPLES, _LEAST_RESAMPLES = 1000, 200
_MOST_WORK = 3 * 10**9  # resamples x images x classes: some seconds
_MOST_WEIGHTS = 1 << 25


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


def affordable_resamples(table: ScoreTable) -> int:
    count = min(USUAL_RESAMPLES, _MOST_WORK // table.scores.size)
    return count if count >= _LEAST_RESAMPLES else 0


def resample(images: np.ndarray, number: int) -> np.ndarray:
    """As many, with replacement. Every model gets the same draws."""
    return np.random.default_rng(number).choice(images, len(images))


def bootstrap_map(table: ScoreTable, resamples: int) -> np.ndarray:
    """The mAP of each resample of the images. As in mAP itself, a class without a positive there is left out."""
    images, rows = table.readable(), len(table.scores)
    sums, classes = np.zeros((2, resamples))
    at_once = max(1, _MOST_WEIGHTS // rows)
    for first in range(0, resamples, at_once):
        numbers = range(resamples)[first : first + at_once]
        weights = np.stack([np.bincount(resample(images, n), minlength=rows) for n in numbers], axis=1, dtype=np.int32)
        for column in table.columns():
            if column.is_present.any():
                total, positives = _weighted_precision(column, weights)
                sums[numbers] += total / np.maximum(positives, 1)
                classes[numbers] += positives > 0
    return sums / np.maximum(classes, 1)


def interval(estimate: float, resampled: np.ndarray) -> tuple[float, float]:
    """The middle 95%, moved so that its median is the estimate. With rare classes nearly all resamples score higher."""
    low, median, high = np.percentile(resampled, [2.5, 50, 97.5]).tolist()
    return max(0.0, estimate + low - median), min(1.0, estimate + high - median)


def _weighted_precision(column: Column, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column of `weights`: the sum of the precisions at the positives, and their number."""
    falling = -np.unique(column.scores[column.is_present])[::-1]

    def at_each_cut(is_chosen: np.ndarray) -> np.ndarray:
        order = np.argsort(-column.scores[is_chosen])
        starts = np.append(0, (-column.scores[is_chosen][order]).searchsorted(falling, "right"))
        return np.add.reduceat(weights[column.records[is_chosen][order[: starts[-1]]]], starts[:-1])

    hits, predicted = at_each_cut(column.is_present), at_each_cut(np.ones_like(column.is_present)).cumsum(axis=0)
    return (hits * (hits.cumsum(axis=0) / np.maximum(predicted, 1))).sum(axis=0), hits.sum(axis=0)
