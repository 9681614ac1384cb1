"""Which pictures to label next.

The kernel head is a Gaussian process, whose variance depends only on which pictures have labels. So each choice is the
picture that lowers the variance of all unlabelled ones most, after the earlier choices (Cohn, Ghahramani and Jordan,
1996). That makes the choices typical, and unlike each other. A picture's variance counts by the model's doubt of it.
"""

import numpy as np

from resnet.training.solving.features import standardise

_PENALTY = 0.2  # This is the solver's usual one.
_MOST_LABELLED, _MOST_CANDIDATES = 4096, 6144  # These bound the matrices at 150 MB each.


def doubt_of(probabilities: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Each picture's sum of the variances of its labels. A class that has few labelled pictures counts more."""
    return np.asarray((probabilities * (1 - probabilities)) @ (1 / (positives + 1)))


def choose(labelled: np.ndarray, unlabelled: np.ndarray, doubt: np.ndarray, count: int) -> list[int]:
    """Return rows of `unlabelled`, the most useful first. Both arrays are [pictures, mirror images, channels]."""
    random, doubt = np.random.default_rng(0), doubt + 1e-9
    # A sample that is drawn by the weights stands for a large pool, and then needs none of its own.
    rows = np.sort(np.argsort(random.exponential(size=len(doubt)) / doubt)[:_MOST_CANDIDATES])
    weights = np.maximum(doubt[rows], doubt.sum() / _MOST_CANDIDATES if len(rows) < len(doubt) else 0)
    weights = (weights / weights.mean()).astype(np.float32)
    covariance = _covariance(labelled[random.permutation(len(labelled))[:_MOST_LABELLED]], unlabelled[rows])
    variances, gains = covariance.diagonal().copy(), np.einsum("ij,ij,j->i", covariance, covariance, weights)
    # The covariance after k choices is the first one less factors[:k].T @ factors[:k].
    factors = np.zeros((min(count, len(rows)), len(rows)), np.float32)
    chosen: list[int] = []
    for number in range(len(factors)):
        worth, earlier = gains / (variances + _PENALTY), factors[:number]
        worth[chosen] = -np.inf
        chosen.append(best := int(worth.argmax()))
        factor = (covariance[best] - earlier[:, best] @ earlier) / np.sqrt(variances[best] + _PENALTY)
        weighted = weights * factor
        gains += factor * (factor * (factor @ weighted) - 2 * (covariance @ weighted - earlier @ weighted @ earlier))
        variances -= factor**2
        factors[number] = factor
    return rows[chosen].tolist()


def _covariance(labelled: np.ndarray, unlabelled: np.ndarray) -> np.ndarray:
    """Of the unlabelled pictures' scores, once the labelled ones are known."""
    vectors = standardise(np.concatenate([labelled, unlabelled]))[0].mean(axis=1)
    known, unknown = vectors[: len(labelled)], vectors[len(labelled) :]
    between, covariance = _kernel(known, unknown), _kernel(unknown, unknown)
    covariance -= between.T @ np.linalg.solve(_kernel(known, known) + _PENALTY * np.eye(len(known), dtype="f"), between)
    return covariance


def _kernel(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The head's random features come near this."""
    correlations = ones @ others.T / ones.shape[1]
    correlations *= (correlations + 1) / 2
    return np.asarray(correlations)
