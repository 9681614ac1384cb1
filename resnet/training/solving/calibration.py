"""Turn a regression's scores into logits, by a slope and an offset that fit held-out scores (Platt, 1999)."""

import numpy as np

_START = np.array([[8.0], [-4.0]])  # slope and offset that put a probability of a half at a score of a half
_SHARED_SPREAD, _OWN_SPREAD = np.array([[10.0], [5.0]]), np.array([[3.0], [1.0]])  # of the Gaussian priors
_NEWTON_STEPS = 20
_LEAST_SLOPE = 0.5  # the ranking must survive


def to_logits(scores: np.ndarray, labels: np.ndarray, activation: str) -> tuple[np.ndarray, np.ndarray]:
    """Each class's slope and offset. A rare class stays near those that all classes share."""
    if activation == "softmax":
        slope = min(np.geomspace(1, 40, 33), key=lambda slope: _cross_entropy(slope * scores, labels))
        return np.array([slope]), np.zeros(1)
    shared = _logistic(scores.reshape(-1, 1), labels.reshape(-1, 1), _START, _SHARED_SPREAD)
    slopes, offsets = _logistic(scores, labels, shared, _OWN_SPREAD)
    return np.maximum(slopes, _LEAST_SLOPE), offsets


def _cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    return float((labels.clip(0) * (np.logaddexp.reduce(logits, axis=1, keepdims=True) - logits)).sum())


def _logistic(scores: np.ndarray, labels: np.ndarray, prior: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """[slope, offset] of each column, by Newton's method. A step that does harm is not taken, and the next halved."""
    is_known = labels >= 0

    def cost(line: np.ndarray) -> np.ndarray:
        logits = line[0] * scores + line[1]
        data = (is_known * (np.logaddexp(0, logits) - labels * logits)).sum(axis=0)
        return data + (((line - prior) / spread) ** 2).sum(axis=0) / 2

    line, length = prior * np.ones(scores.shape[1]), np.ones(scores.shape[1])
    lowest = cost(line)
    for _ in range(_NEWTON_STEPS):
        chance = (1 + np.tanh((line[0] * scores + line[1]) / 2)) / 2
        error, curvature = is_known * (chance - labels), is_known * chance * (1 - chance)
        gradient = np.array([(error * scores).sum(axis=0), error.sum(axis=0)]) + (line - prior) / spread**2
        square, mixed, plain = ((curvature * scores**power).sum(axis=0) for power in (2, 1, 0))
        hessian = np.array([[square, mixed], [mixed, plain]]).T + np.diag(spread[:, 0] ** -2)
        step = np.linalg.solve(hessian, gradient.T[..., None])[..., 0].T
        if np.abs(step).max() < 1e-3:
            break
        trial = line - length * step
        is_better = (now := cost(trial)) <= lowest
        line, lowest = np.where(is_better, trial, line), np.minimum(now, lowest)
        length = np.where(is_better, 1, length / 2)
    return line
