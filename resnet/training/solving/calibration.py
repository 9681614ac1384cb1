"""Turn a regression's scores into logits, by a slope and an offset that fit held-out scores (Platt, 1999)."""

from collections.abc import Iterable, Sequence

import numpy as np

_START = np.array([[8.0], [-4.0]])  # slope and offset that put a probability of a half at a score of a half
_SHARED_SPREAD, _OWN_SPREAD = np.array([[10.0], [5.0]]), np.array([[3.0], [1.0]])  # of the Gaussian priors
_ORDERED_START = (2.0, 4.0)  # the weights of an answer's own score, and of its distance from the expected grade
_SOFTMAX_SLOPES = np.geomspace(1, 40, 33)
_NEWTON_STEPS = 20
_LEAST_SLOPE = 0.5  # the ranking must survive
_SCORES_AT_A_TIME = 1 << 13  # so few stay in the processor's cache
Blocks = Iterable[tuple[np.ndarray, np.ndarray]]  # the same pictures' scores and labels, some classes at a time


def to_logits(blocks: Blocks, activation: str) -> tuple[np.ndarray, np.ndarray]:
    """Each class's slope and offset. A rare class stays near those that the first block's classes share."""
    if activation == "softmax":
        return np.array([_softmax_slope(blocks)]), np.zeros(1)
    shared, lines = None, []
    for scores, labels in blocks:
        if shared is None:
            shared = _logistic(scores.reshape(-1, 1), labels.reshape(-1, 1), _START, _SHARED_SPREAD)
        lines.append(_logistic(scores, labels, shared, _OWN_SPREAD))
    slopes, offsets = np.hstack(lines)
    return np.maximum(slopes, _LEAST_SLOPE), offsets


def to_answer_logits(scores: np.ndarray, labels: np.ndarray, grades: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Return the matrix and the offsets that turn one question's scores into the logits of a softmax.

    With `grades`, an answer's logit also falls with its squared distance from the grade that the scores expect.
    """
    count, is_known = scores.shape[1], labels.max(axis=1) > 0
    scores, labels = scores[is_known].astype(np.float64), labels[is_known].clip(0)
    values = (np.array(grades) - np.mean(grades)) / np.std(grades) if grades else np.zeros(count)
    # The expected grade's own square is the same for all answers, so the logits stay linear in the scores.
    terms = np.stack([scores, np.outer(scores @ values, values) - values**2 / 2], axis=-1)
    prior = np.append(_ORDERED_START if grades else (_START[0, 0], 0), np.zeros(count))
    precision = np.append([_SHARED_SPREAD[0, 0] ** -2] * 2, np.full(count, _OWN_SPREAD[1, 0] ** -2))

    def cost_and_chances(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = terms @ weights[:2] + weights[2:]
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return precision @ (weights - prior) ** 2 / 2 - (labels * logs).sum(), np.exp(logs)

    weights, length = prior, 1.0
    cost, chances = cost_and_chances(weights)
    for _ in range(2 * _NEWTON_STEPS):
        errors, weighted = chances - labels, chances[..., None] * terms
        gradient = np.append(np.einsum("nk,nkt->t", errors, terms), errors.sum(axis=0)) + precision * (weights - prior)
        means, mixed = np.hstack([weighted.sum(axis=1), chances]), weighted.sum(axis=0)
        squares = np.block([[np.einsum("nks,nkt->st", weighted, terms), mixed.T], [mixed, np.diag(chances.sum(0))]])
        trial = weights - length * np.linalg.solve(squares - means.T @ means + np.diag(precision), gradient)
        trial[:2] = np.maximum(trial[:2], (0 if grades else _LEAST_SLOPE, 0))
        if np.abs(trial - weights).max() < 1e-3:
            break
        if (tried := cost_and_chances(trial))[0] <= cost:
            weights, (cost, chances), length = trial, tried, 1.0
        else:
            length /= 2
    return weights[0] * np.eye(count) + weights[1] * np.outer(values, values), weights[2:] - weights[1] * values**2 / 2


def _softmax_slope(blocks: Blocks) -> float:
    """The one with the least cross-entropy."""
    log_sums, label_sums, labelled_scores = np.array(-np.inf), np.array(0.0), 0.0
    for scores, labels in blocks:
        best = scores.max(axis=1)
        below = scores - best[:, None]
        own = [slope * best + np.log(np.exp(slope * below).sum(axis=1)) for slope in _SOFTMAX_SLOPES]
        log_sums, label_sums = np.logaddexp(log_sums, own), label_sums + labels.clip(0).sum(axis=1)
        labelled_scores += (labels.clip(0) * scores).sum()
    return float(_SOFTMAX_SLOPES[(log_sums @ label_sums - _SOFTMAX_SLOPES * labelled_scores).argmin()])


def _logistic(scores: np.ndarray, labels: np.ndarray, prior: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """[slope, offset] of each column, by Newton's method. A step that does harm is not taken, and the next halved."""

    def cost(line: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return sums[0] + (((line - prior) / spread) ** 2).sum(axis=0) / 2

    line, length = prior * np.ones(scores.shape[1]), np.ones(scores.shape[1])
    sums = _loss_and_derivatives(scores, labels, line)
    for _ in range(_NEWTON_STEPS):
        gradient, (square, mixed, plain) = sums[1:3] + (line - prior) / spread**2, sums[3:]
        hessian = np.array([[square, mixed], [mixed, plain]]).T + np.diag(spread[:, 0] ** -2)
        step = np.linalg.solve(hessian, gradient.T[..., None])[..., 0].T
        if np.abs(step).max() < 1e-3:
            break
        trial = line - length * step
        trial_sums = _loss_and_derivatives(scores, labels, trial)
        is_better = cost(trial, trial_sums) <= cost(line, sums)
        line, sums = np.where(is_better, trial, line), np.where(is_better, trial_sums, sums)
        length = np.where(is_better, 1, length / 2)
    return line


def _loss_and_derivatives(scores: np.ndarray, labels: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Six sums over each column's known labels: the logistic loss, two of its gradient and three of its Hessian."""
    sums, count = np.zeros((6, scores.shape[1])), max(_SCORES_AT_A_TIME // scores.shape[1], 1)
    for start in range(0, len(scores), count):
        x, y = scores[start : start + count], labels[start : start + count]
        logits, is_known = line[0] * x + line[1], y >= 0
        odds = np.exp(-np.abs(logits))  # of the less likely answer, which cannot overflow
        chance = np.where(logits > 0, 1, odds) / (1 + odds)
        loss = is_known * (np.maximum(logits, 0) + np.log1p(odds) - y * logits)
        error, curvature = is_known * (chance - y), is_known * chance * (1 - chance)
        terms = loss, error * x, error, curvature * x * x, curvature * x, curvature
        sums += [term.sum(axis=0) for term in terms]
    return sums
