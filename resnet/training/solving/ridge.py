"""Ridge regression, with each picture's prediction when it is left out, along with its copies and its group.

The classes share the matrix that is inverted and nothing else, so a caller solves for some of them at a time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from resnet.training.solving.gram import Gram

FeatureMap = Callable[[np.ndarray], Iterable[np.ndarray]]  # gives the rows' features, some columns at a time
Targets = Callable[[slice], np.ndarray]  # gives those rows' targets, for one block of classes
ROWS_AT_A_TIME = 4096  # and those that are left out in turn when there are more rows than features
_COLUMNS_AT_A_TIME = 512


class Solution(NamedTuple):
    coefficients: Callable[[], np.ndarray]  # [features, classes]; only the best penalty's are needed
    left_out: np.ndarray  # [the first pictures, classes]
    # This yields all pictures' left-out scores, a span at a time. It takes the rows again, since the solver keeps none.
    all_left_out: Callable[[np.ndarray], Iterable[tuple[slice, np.ndarray]]]


Solver = Callable[[float, int], Solution]  # takes the penalty, and the number of a block of classes


def solver_for(
    features: FeatureMap, count: int, rows: np.ndarray, targets: Sequence[Targets], units: np.ndarray
) -> Solver:
    """Each row has `count` features, and `units` rise. The matrix to invert has the smaller of the two sizes."""
    return (_dual if len(rows) <= count else _primal)(features, rows, targets, units)


def _dual(features: FeatureMap, rows: np.ndarray, targets: Sequence[Targets], units: np.ndarray) -> Solver:
    gram = Gram(len(rows), rows.dtype)
    for part in features(rows):
        gram.add(part)

    def solve(penalty: float, block: int) -> Solution:
        inverse, wanted = gram.inverse(penalty), targets[block](slice(None))
        weights = (inverse @ wanted).astype(rows.dtype)
        left_out = wanted - weights / inverse.diagonal()[:, None].astype(rows.dtype)
        for unit in _shared(units):
            left_out[unit] = wanted[unit] - np.linalg.solve(inverse[unit, unit], weights[unit])

        def coefficients() -> np.ndarray:
            return np.concatenate([part.T @ weights for part in features(rows)])

        return Solution(coefficients, left_out, lambda _: [(slice(0, len(left_out)), left_out)])

    return solve


def _primal(features: FeatureMap, rows: np.ndarray, targets: Sequence[Targets], units: np.ndarray) -> Solver:
    """Every picture's labels count, and memory does not grow with the pictures."""
    head = slice(ROWS_AT_A_TIME)
    first = np.hstack([*features(rows[head])])
    gram, moments = Gram(first.shape[1], np.float64), [first.T @ each(head) for each in targets]
    gram.add(first.T)
    for start in range(ROWS_AT_A_TIME, len(rows), ROWS_AT_A_TIME):
        span = slice(start, start + ROWS_AT_A_TIME)
        part = np.hstack([*features(rows[span])])
        gram.add(part.T)
        for moment, each in zip(moments, targets, strict=True):
            moment += part.T @ each(span)
    leverages: dict[float, _Leverage] = {}  # of the last penalty alone

    def solve(penalty: float, block: int) -> Solution:
        inverse, wanted = gram.inverse(penalty), targets[block](head)
        if penalty not in leverages:
            leverages.clear()
            leverages[penalty] = _leverage(first, inverse.astype(first.dtype), units[head])
        coefficients = (inverse @ moments[block]).astype(first.dtype)
        left_out = _left_out(first, leverages[penalty], coefficients, wanted)

        def all_left_out(rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
            inverse = gram.inverse(penalty).astype(first.dtype)
            for span in _whole_units(units):
                if span.stop - span.start > ROWS_AT_A_TIME:
                    others = _without(span, rows, features, targets[block], gram.inverse(penalty), moments[block])
                    yield from ((part, np.hstack([*features(rows[part])]) @ others) for part in _parts(span))
                    continue
                own, wanted = np.hstack([*features(rows[span])]), targets[block](span)
                yield span, _left_out(own, _leverage(own, inverse, units[span]), coefficients, wanted)

        return Solution(lambda: coefficients, left_out, all_left_out)

    return solve


class _Leverage(NamedTuple):
    """How much each row's own target moves its prediction, and those of its unit."""

    alone: np.ndarray  # It is 0 for the rows of a shared unit.
    shared: list[tuple[slice, np.ndarray]]


def _leverage(features: np.ndarray, inverse: np.ndarray, units: np.ndarray) -> _Leverage:
    shared, is_alone = _shared(units), np.ones(len(units), bool)
    for unit in shared:
        is_alone[unit] = False
    alone, own = np.zeros(len(units), features.dtype), features[is_alone] if shared else features
    # The inverse is symmetric, so half of it gives a row's product with itself.
    for start in range(0, len(inverse), _COLUMNS_AT_A_TIME):
        strip = slice(start, start + _COLUMNS_AT_A_TIME)
        spread = 2 * (own[:, :start] @ inverse[:start, strip]) + own[:, strip] @ inverse[strip, strip]
        alone[is_alone] += np.einsum("rp,rp->r", spread, own[:, strip])
    spreads = np.split(features[~is_alone] @ inverse, np.cumsum([unit.stop - unit.start for unit in shared], dtype=int))
    return _Leverage(alone, [(unit, each @ features[unit].T) for unit, each in zip(shared, spreads[:-1], strict=True)])


def _left_out(features: np.ndarray, leverage: _Leverage, coefficients: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    errors = wanted - features @ coefficients
    left_out = wanted - errors / (1 - leverage.alone[:, None])
    for unit, matrix in leverage.shared:
        left_out[unit] = wanted[unit] - np.linalg.solve(np.eye(len(matrix)) - matrix, errors[unit])
    return left_out


def _without(
    unit: slice, rows: np.ndarray, features: FeatureMap, targets: Targets, inverse: np.ndarray, moments: np.ndarray
) -> np.ndarray:
    """The coefficients that the other rows give, for a unit that is too large to hold at once."""
    gram, moments = np.zeros_like(inverse), moments.astype(np.float64)
    for part in _parts(unit):
        own = np.hstack([*features(rows[part])])
        gram += own.T @ own
        moments -= own.T @ targets(part)
    return np.linalg.solve(np.eye(len(inverse)) - inverse @ gram, inverse @ moments).astype(rows.dtype)


def _parts(span: slice) -> Iterator[slice]:
    return (
        slice(start, min(start + ROWS_AT_A_TIME, span.stop)) for start in range(span.start, span.stop, ROWS_AT_A_TIME)
    )


def _whole_units(units: np.ndarray) -> Iterator[slice]:
    """Spans that divide no unit. Only one that is a single unit may have more than ROWS_AT_A_TIME rows."""
    start = 0
    while start < len(units):
        limit = start + ROWS_AT_A_TIME
        stop = len(units) if limit >= len(units) else int(units.searchsorted(units[limit]))
        stop = max(stop, int(units.searchsorted(units[start], "right")))
        yield slice(start, stop)
        start = stop


def _shared(units: np.ndarray) -> list[slice]:
    """The units of several rows."""
    edges = np.flatnonzero(np.r_[True, units[1:] != units[:-1], True]).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges) if stop - start > 1]
