"""Ridge regression, with each picture's leave-one-out prediction."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

FeatureMap = Callable[[np.ndarray], Iterable[np.ndarray]]  # gives the rows' features, some columns at a time
_BLOCK = 4096  # rows at a time, and those that are left out in turn when there are more rows than features


class Solution(NamedTuple):
    coefficients: Callable[[], np.ndarray]  # [features, classes]; only the best penalty's are needed
    left_out: np.ndarray  # [the first pictures, classes]


Solver = Callable[[float], Solution]  # takes the penalty


def solver_for(features: FeatureMap, count: int, rows: np.ndarray, targets: np.ndarray) -> Solver:
    """Each row has `count` features. The matrix to invert has the smaller of the two sizes."""
    if len(rows) <= count:
        return _dual(features, rows, targets)
    return _primal((np.hstack([*features(rows[at : at + _BLOCK])]) for at in range(0, len(rows), _BLOCK)), targets)


def _dual(features: FeatureMap, rows: np.ndarray, targets: np.ndarray) -> Solver:
    gram = np.zeros((len(rows), len(rows)), targets.dtype)
    for part in features(rows):
        gram += part @ part.T

    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram), dtype=gram.dtype))
        weights = inverse @ targets
        left_out = targets - weights / inverse.diagonal()[:, None]
        return Solution(lambda: np.concatenate([part.T @ weights for part in features(rows)]), left_out)

    return solve


def _primal(blocks: Iterator[np.ndarray], targets: np.ndarray) -> Solver:
    """Every picture's labels count, and memory grows with the features alone."""
    first = next(blocks)
    gram, moments = (first.T @ first).astype(np.float64), (first.T @ targets[:_BLOCK]).astype(np.float64)
    for number, block in enumerate(blocks, 1):
        gram += block.T @ block
        moments += block.T @ targets[number * _BLOCK : (number + 1) * _BLOCK]

    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
        coefficients = (inverse @ moments).astype(first.dtype)
        leverage = np.einsum("rp,rp->r", first @ inverse.astype(first.dtype), first)[:, None]
        return Solution(lambda: coefficients, (first @ coefficients - leverage * targets[:_BLOCK]) / (1 - leverage))

    return solve
