"""ROC AUC and precision-recall curves."""

import math

import numpy as np

from resnet.evaluation.table import Column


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
