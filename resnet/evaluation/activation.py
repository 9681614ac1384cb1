"""From logits to the scores that users see."""

import numpy as np

from resnet.config.model import ModelSpec

_LARGEST = np.float32(1e30)


def ranking_scores(logits: np.ndarray, activation: str) -> np.ndarray:
    """The log-odds of each probability, finite and in float32. Unlike probabilities, they do not saturate into ties."""
    scores = np.fmin(np.fmax(logits, -_LARGEST, dtype=np.float32), _LARGEST)  # fmax turns NaN into the lowest score.
    return _softmax_log_odds(scores.astype(np.float64)) if activation == "softmax" else scores


def with_answer_odds(logits: np.ndarray, spec: ModelSpec) -> np.ndarray:
    """Do what `model.answers.answer_odds` does in a graph, so that each question's scores sum to 1."""
    logits = logits.copy() if spec.competing else logits
    for question in spec.competing:
        logits[:, question.classes] = ranking_scores(logits[:, question.classes], "softmax")
    return logits


def to_probability(scores: np.ndarray) -> np.ndarray:
    """The float64 probabilities of `ranking_scores`. Log-odds mean the same under either activation."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.negative(scores, dtype=np.float64)))


def to_log_odds(probability: float | np.ndarray) -> np.ndarray:
    """The inverse of `to_probability`. That of 1 is about where probabilities begin to round to 1."""
    below_one = np.minimum(probability, np.nextafter(1, 0))
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(below_one) - np.log1p(-below_one), np.float32)


def probabilities(logits: np.ndarray, activation: str) -> np.ndarray:
    return to_probability(ranking_scores(logits, activation))


def _softmax_log_odds(logits: np.ndarray) -> np.ndarray:
    """Each logit minus the log-sum-exp of the image's others."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    shares = np.exp(shifted)
    odds = shifted - np.log(np.maximum(shares.sum(axis=1, keepdims=True) - shares, 1))
    # Taking the best class's share from the sum would cancel all digits, so its rivals are summed on their own.
    rivals = shifted.copy()
    np.put_along_axis(rivals, shifted.argmax(axis=1, keepdims=True), -_LARGEST, axis=1)
    second = rivals.max(axis=1, keepdims=True)
    best = -second - np.log(np.exp(rivals - second).sum(axis=1, keepdims=True))
    return np.where(shifted == 0, best, odds).astype(np.float32)
