"""Thresholds that hold on other images: each class's own, drawn towards one that all classes share."""

from typing import NamedTuple

import numpy as np

from resnet.evaluation.table import PRESENT, ScoreTable

_CANDIDATES = 400


class Tuned(NamedTuple):
    logits: np.ndarray  # A class without positives has NaN.
    shared: float


def tune(table: ScoreTable, own: np.ndarray, positives: np.ndarray, prior: float) -> Tuned:
    """`own` has each class's logit with the best F1. The shared one counts as much as `prior` positives."""
    shared = shared_threshold(table)
    trust = positives / np.maximum(positives + prior, 1e-9)
    return Tuned(trust * own + (1 - trust) * shared, shared)


def shared_threshold(table: ScoreTable) -> float:
    """The logit with the best sum of micro and macro F1."""
    rows = range(0, len(table.scores), 1024)
    found = np.concatenate([table.scores[r : r + 1024][table.labels[r : r + 1024] == PRESENT] for r in rows])
    if not len(found):
        return 0.0
    cuts = np.unique(np.quantile(found, np.linspace(0, 1, _CANDIDATES), method="lower"))
    all_hits, all_predicted, f1_sum = np.zeros((3, len(cuts)))
    classes, below = 0, np.full(len(cuts), -np.inf)
    for column in table.columns():
        scores, present = np.sort(column.scores), np.sort(column.scores[column.is_present])
        places = scores.searchsorted(cuts)
        hits, predicted = len(present) - present.searchsorted(cuts), len(scores) - places
        all_hits, all_predicted = all_hits + hits, all_predicted + predicted
        below = np.maximum(below, np.append(-np.inf, scores)[places])
        if len(present):
            f1_sum, classes = f1_sum + 2 * hits / (predicted + len(present)), classes + 1
    best = (2 * all_hits / (all_predicted + len(found)) + f1_sum / classes).argmax()
    return float((cuts[best] + below[best]) / 2 if np.isfinite(below[best]) else cuts[best] - 1)
