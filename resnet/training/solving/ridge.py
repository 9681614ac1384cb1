"""Kernel ridge regression, with each picture's leave-one-out prediction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Kernel = Callable[[np.ndarray], np.ndarray]  # rows of features, to their similarity with each prototype
_BLOCK = 4096  # rows at a time, and those that are left out in turn when not all are prototypes
_JITTER = 1e-5  # copies of one picture make the system singular


class Solution(NamedTuple):
    coefficients: np.ndarray  # [prototypes, classes]
    left_out: np.ndarray  # [the first pictures, classes]


Solver = Callable[[float], Solution]  # takes the penalty


def solver_for(kernel: Kernel, rows: np.ndarray, prototypes: np.ndarray, targets: np.ndarray) -> Solver:
    """`prototypes` has the numbers of the rows that the kernel compares with."""
    if len(prototypes) == len(rows):
        return _exact(kernel(rows), targets)
    return _nystroem(kernel, rows, prototypes, targets)


def _exact(gram: np.ndarray, targets: np.ndarray) -> Solver:
    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram)))
        coefficients = inverse @ targets
        return Solution(coefficients, targets - coefficients / inverse.diagonal()[:, None])

    return solve


def _nystroem(kernel: Kernel, rows: np.ndarray, prototypes: np.ndarray, targets: np.ndarray) -> Solver:
    """Every picture's labels count, and memory grows with the prototypes alone."""
    count = len(prototypes)
    gram, moments = np.zeros((count, count)), np.zeros((count, targets.shape[1]))
    for start in range(0, len(rows), _BLOCK):
        block = kernel(rows[start : start + _BLOCK]).astype(np.float64)
        gram += block.T @ block
        moments += block.T @ targets[start : start + _BLOCK]
    among, first = kernel(rows[prototypes]), kernel(rows[:_BLOCK]).astype(np.float64)
    norm = (among + among.T) / 2 + _JITTER * np.eye(count)

    def solve(penalty: float) -> Solution:
        inverse = np.linalg.inv(gram + penalty * norm)
        coefficients = inverse @ moments
        leverage = np.einsum("rp,rp->r", first @ inverse, first)[:, None]
        return Solution(coefficients, (first @ coefficients - leverage * targets[:_BLOCK]) / (1 - leverage))

    return solve
