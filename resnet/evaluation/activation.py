"""From logits to the scores that users see."""

import numpy as np

_LARGEST = np.float32(1e30)


def ranking_scores(logits: np.ndarray, activation: str) -> np.ndarray:
    """Finite float32 values in the order of the probabilities, which unlike those do not saturate into ties."""
    scores = np.fmin(np.fmax(logits, -_LARGEST, dtype=np.float32), _LARGEST)  # fmax turns NaN into the lowest score
    if activation != "softmax":
        return scores
    shifted = scores.astype(np.float64) - scores.max(axis=1, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))).astype(np.float32)


def to_probability(scores: np.ndarray, activation: str) -> np.ndarray:
    """The float64 probabilities of `ranking_scores`."""
    scores = scores.astype(np.float64)
    return np.exp(scores if activation == "softmax" else -np.logaddexp(0, -scores))


def probabilities(logits: np.ndarray, activation: str) -> np.ndarray:
    return to_probability(ranking_scores(logits, activation), activation)
