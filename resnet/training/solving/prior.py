"""Class names as a prior: a picture's likeness to each name, added to the regression's score for that class."""

import logging

import numpy as np

from resnet.comm.world import World
from resnet.evaluation import Scorer

log = logging.getLogger(__name__)
# Left-out scores always ask for a little too much of the names, so stronger priors are not offered.
_STRENGTHS = (0.0, 0.25, 0.5, 1.0, 1.5, 2.0, 3.0)
_LEAST_WEIGHT, _MOST_WEIGHT = 0.01, 10


class NamePrior:
    """It is linear in the embedding, which is the first channels of the head's vectors. So a head can absorb it."""

    def __init__(self, texts: np.ndarray, vectors: np.ndarray, steps: np.ndarray) -> None:
        """`steps` says how much of each channel of the embedding one unit of `vectors` stands for."""
        self._embeddings = vectors[..., : len(steps)].mean(axis=1)
        self._weights = (texts * steps).T.astype(np.float32)
        self._weights -= self._weights.mean(axis=0)  # The vectors have lost their mean, which must not count.
        self.is_named = np.linalg.norm(texts, axis=1) > 0
        self._strengths = np.ones(len(texts), np.float32)

    def weights(self, classes: np.ndarray) -> np.ndarray:
        """[the embedding's channels, classes]"""
        return self._weights[:, classes] * self._strengths[classes]

    def scores(self, rows: slice, classes: np.ndarray) -> np.ndarray:
        return self._embeddings[rows] @ self.weights(classes)

    def choose_strength(
        self, left_out: np.ndarray, labels: np.ndarray, classes: np.ndarray, frequency: np.ndarray, positive_from: float
    ) -> None:
        """Take the weakest of the strengths that do best on the first pictures' left-out scores for these classes."""
        is_judged = self.is_named[classes] & (labels >= positive_from).any(axis=0)
        left_out, labels = left_out[:, is_judged], labels[:, is_judged]
        likeness = self._embeddings[: len(left_out)] @ self._weights[:, classes[is_judged]]
        strength = 1.0  # This serves where no label can tell.
        if is_judged.any():
            strength = max(_STRENGTHS, key=lambda each: _merit(left_out + each * likeness, labels, positive_from))
        # A class that no picture has can only gain.
        self._strengths[:] = np.where(frequency > 0, strength, max(strength, _STRENGTHS[1]))
        if strength:
            log.info("The names of %d classes are a prior, with a strength of %g", self.is_named.sum(), strength)
        else:
            log.info("The class names do not raise leave-one-out scores, so only classes without pictures use them")


def _merit(scores: np.ndarray, labels: np.ndarray, positive_from: float) -> float:
    """An mAP in which rare classes count little: leaving out one of their few pictures wrongs the regression."""
    scorer = Scorer(labels.shape[1], "sigmoid", positive_from)
    scorer.add(scores, labels)
    found = scorer.finish(World())
    return float(np.average(found.average_precision, weights=(found.positives - 1).clip(_LEAST_WEIGHT, _MOST_WEIGHT)))
