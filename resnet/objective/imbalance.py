"""Weights for the positive labels of each class, from how often the training set has it."""

import numpy as np

_POWERS = {"sqrt": 0.5, "balanced": 1.0}
_LARGEST_WEIGHT = 100.0  # beyond this, one picture would decide a step


def positive_weights(kind: str, counts: np.ndarray) -> tuple[float, ...]:
    """The average positive label keeps a weight of 1, so that the same rates suit. Empty if there are no labels."""
    if not counts.any():
        return ()
    # Counts may come from a sample, so a class that has none is taken to be as rare as the rarest.
    weights = np.maximum(counts, counts[counts > 0].min()) ** -_POWERS[kind]
    return tuple(np.minimum(weights * counts.sum() / (weights * counts).sum(), _LARGEST_WEIGHT).tolist())
