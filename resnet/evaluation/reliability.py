"""Whether scores can be read as probabilities: of the cases that score about 0.8, are 80% present?"""

from typing import NamedTuple

import numpy as np

from resnet.evaluation.activation import to_probability
from resnet.evaluation.table import IGNORED, PRESENT, ScoreTable

_BINS, _ROWS_AT_A_TIME = 10, 256


class Reliability(NamedTuple):
    """Each has an entry for every tenth of the range from 0 to 1 that holds a score."""

    cases: np.ndarray
    mean_score: np.ndarray
    share_present: np.ndarray

    @property
    def error(self) -> float:
        """This is the expected calibration error."""
        return float(self.cases @ np.abs(self.mean_score - self.share_present) / max(self.cases.sum(), 1))


def reliability(table: ScoreTable, activation: str) -> Reliability:
    """A case is a picture and a class. Under softmax, it is only a picture's best class."""
    sums = np.zeros((3, _BINS))
    for first in range(0, len(table.scores), _ROWS_AT_A_TIME):
        logits, labels = (each[first : first + _ROWS_AT_A_TIME] for each in (table.scores, table.labels))
        if activation == "softmax":
            best = logits.argmax(axis=1, keepdims=True)
            logits, labels = (np.take_along_axis(each, best, 1) for each in (logits, labels))
        scores, labels = to_probability(logits[labels != IGNORED]), labels[labels != IGNORED]
        bins = np.minimum(scores * _BINS, _BINS - 1).astype(int)
        sums += [np.bincount(bins, weights, _BINS) for weights in (None, scores, labels == PRESENT)]
    cases, scores, present = sums[:, sums[0] > 0]
    return Reliability(cases, scores / cases, present / cases)
