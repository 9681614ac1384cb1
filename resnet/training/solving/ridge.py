"""Ridge regression, with each picture's prediction when it is left out, along with its copies and its group."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

FeatureMap = Callable[[np.ndarray], Iterable[np.ndarray]]  # gives the rows' features, some columns at a time
_BLOCK = 4096  # rows at a time, and those that are left out in turn when there are more rows than features


class Solution(NamedTuple):
    coefficients: Callable[[], np.ndarray]  # [features, classes]; only the best penalty's are needed
    left_out: np.ndarray  # [the first pictures, classes]


Solver = Callable[[float], Solution]  # takes the penalty


def solver_for(features: FeatureMap, count: int, rows: np.ndarray, targets: np.ndarray, units: np.ndarray) -> Solver:
    """Each row has `count` features, and `units` rise. The matrix to invert has the smaller of the two sizes."""
    if len(rows) <= count:
        return _dual(features, rows, targets, units)
    blocks = (np.hstack([*features(rows[at : at + _BLOCK])]) for at in range(0, len(rows), _BLOCK))
    return _primal(blocks, targets, units[:_BLOCK])


def _shared(units: np.ndarray) -> list[slice]:
    """The units of several rows."""
    edges = np.flatnonzero(np.r_[True, units[1:] != units[:-1], True]).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop - start > 1]


def _dual(features: FeatureMap, rows: np.ndarray, targets: np.ndarray, units: np.ndarray) -> Solver:
    gram = np.zeros((len(rows), len(rows)), targets.dtype)
    for part in features(rows):
        gram += part @ part.T

    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram), dtype=gram.dtype))
        weights = inverse @ targets
        left_out = targets - weights / inverse.diagonal()[:, None]
        for unit in _shared(units):
            left_out[unit] = targets[unit] - np.linalg.solve(inverse[unit, unit], weights[unit])
        return Solution(lambda: np.concatenate([part.T @ weights for part in features(rows)]), left_out)

    return solve


def _primal(blocks: Iterator[np.ndarray], targets: np.ndarray, units: np.ndarray) -> Solver:
    """Every picture's labels count, and memory grows with the features alone."""
    first = next(blocks)
    gram, moments = (first.T @ first).astype(np.float64), (first.T @ targets[:_BLOCK]).astype(np.float64)
    for number, block in enumerate(blocks, 1):
        gram += block.T @ block
        moments += block.T @ targets[number * _BLOCK : (number + 1) * _BLOCK]

    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
        coefficients = (inverse @ moments).astype(first.dtype)
        spread, errors = first @ inverse.astype(first.dtype), targets[:_BLOCK] - first @ coefficients
        left_out = targets[:_BLOCK] - errors / (1 - np.einsum("rp,rp->r", spread, first)[:, None])
        for unit in _shared(units):
            leverage = spread[unit] @ first[unit].T
            left_out[unit] = targets[unit] - np.linalg.solve(np.eye(len(leverage)) - leverage, errors[unit])
        return Solution(lambda: coefficients, left_out)

    return solve
