"""A second opinion on a label: the vote of the most similar pictures.

The head fits all pictures at once, and is too sure where similar pictures have different labels. A vote is not.
"""

import math
from dataclasses import dataclass

import numpy as np

from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.table import IGNORED, PRESENT, label_codes
from resnet.training.solving.features import standardise

_MOST_VOTERS = 30
# A vote's log weight rises with the correlation of the features, and falls with each other label that differs.
_PER_CORRELATION, _PER_DIFFERENCE = 8.0, 0.7
_LEAST_SHARE = 0.005  # Even a unanimous vote may be wrong.
_PICTURES_AT_A_TIME = 64


@dataclass(frozen=True)
class Neighbours:
    pooled: np.ndarray
    labels: SparseLabels
    positive_from: float
    units: np.ndarray  # A picture's copies and its group have no vote on it.

    def vote(self, pictures: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The log-odds that each picture has its class. They are 0 where no voter knows."""
        vectors, shares = standardise(self.pooled)[0].mean(axis=1), np.empty(len(pictures))
        for start in range(0, len(pictures), _PICTURES_AT_A_TIME):
            own = pictures[start : start + _PICTURES_AT_A_TIME]
            for place, correlations in enumerate(vectors[own] @ vectors.T / vectors.shape[1], start):
                shares[place] = self._share(pictures[place], classes[place], correlations)
        return np.asarray(np.log((shares + _LEAST_SHARE) / (1 - shares + _LEAST_SHARE)))

    def _share(self, picture: int, index: int, correlations: np.ndarray) -> float:
        voters = np.flatnonzero(self.units != self.units[picture])
        if len(voters) > (count := min(math.isqrt(len(voters)), _MOST_VOTERS)):
            voters = voters[np.argpartition(-correlations[voters], count)[:count]]
        codes = label_codes(self.labels[np.r_[picture, voters]].dense(), self.positive_from)
        own, theirs = codes[0], codes[1:]
        differs = (theirs != own) & (theirs != IGNORED) & (own != IGNORED)
        weights = _PER_CORRELATION * correlations[voters] - _PER_DIFFERENCE * (differs.sum(axis=1) - differs[:, index])
        if not (knows := theirs[:, index] != IGNORED).any():
            return 0.5
        return float(np.average(theirs[knows, index] == PRESENT, weights=np.exp(weights[knows] - weights[knows].max())))
