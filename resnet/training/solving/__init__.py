"""The weights of a new kernel head, in closed form from the training set's features."""

import functools
import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation import Scorer
from resnet.evaluation.cache.labels import SparseLabels
from resnet.parts.heads.kernel import FEATURE_SCALE, PROTOTYPES, STANDARDISE, UNIT_NORM, WIDTH
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.solving import calibration, ridge
from resnet.training.solving.features import RandomFeatures, standardise

log = logging.getLogger(__name__)
_PENALTIES = (0.007, 0.02, 0.07, 0.2, 0.7, 2.0, 7.0)
_FIRST_PENALTY = 0.2
CLASSES_AT_A_TIME = 1024


class LeftOut(NamedTuple):
    """Some classes' logits, each picture being scored by the head that the others give."""

    pictures: np.ndarray  # rows of `pooled`; those of a large set come in several parts
    classes: np.ndarray
    logits: np.ndarray  # [pictures, classes]
    labels: np.ndarray  # [pictures, classes]


class _Regression:
    """The labels on the features, with the penalty that scores best."""

    def __init__(
        self, pooled: np.ndarray, labels: SparseLabels, spec: ModelSpec, positive_from: float, units: np.ndarray | None
    ) -> None:
        units = np.arange(len(labels)) if units is None else units
        self.order = np.argsort(units)
        self.labels = labels[self.order]
        vectors, self.mean, self.scale = standardise(pooled[self.order])
        self.features = RandomFeatures(len(self.mean), spec.prototypes)
        self.frequency = labels.frequencies()
        self.blocks = _class_blocks(self.frequency)
        targets = [functools.partial(_targets, self.labels, each, self.frequency[each]) for each in self.blocks]
        self._solver = ridge.solver_for(self.features, len(self.features.scales), vectors, targets, units[self.order])
        del vectors
        self._penalty, self._first = _best(self._solver, self.labels, self.blocks[0], positive_from)
        self._activation = spec.activation

    def scores(self, coefficients: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each block's left-out scores with their labels, and fills in `coefficients` on the way."""
        for number, classes in enumerate(self.blocks):
            solution = self._solver(self._penalty, number) if number else self._first
            if coefficients is not None:
                coefficients[:, classes] = solution.coefficients()
            yield solution.left_out + self.frequency[classes], self.labels[: len(solution.left_out)].dense(classes)

    def all_scores(self, pooled: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yields the left-out scores of every picture, after their span in `order` and their classes."""
        vectors = standardise(pooled[self.order])[0]
        for number, classes in enumerate(self.blocks):
            solution = self._solver(self._penalty, number) if number else self._first
            for span, left_out in solution.all_left_out(vectors):
                yield span, classes, left_out + self.frequency[classes]

    def calibrate(self, coefficients: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each class's slope and offset, from scores to logits."""
        slope, offset = np.empty((2, self.labels.class_num))
        solved = np.concatenate(self.blocks)
        slope[solved], offset[solved] = calibration.to_logits(self.scores(coefficients), self._activation)
        return slope, offset


def left_out_logits(
    pooled: np.ndarray,
    labels: SparseLabels,
    spec: ModelSpec,
    positive_from: float,
    units: np.ndarray | None = None,
    texts: np.ndarray | None = None,
) -> Iterator[LeftOut]:
    """What `solve_head` calibrates its head on, a block of classes at a time. Each class is in one block."""
    regression = _Regression(pooled, labels, spec, positive_from, units)
    slope, offset = regression.calibrate()
    for span, classes, scores in regression.all_scores(pooled):
        logits = (scores * slope[classes] + offset[classes]).astype(np.float32)
        yield LeftOut(regression.order[span], classes, logits, regression.labels[span].dense(classes))


def left_out_map(
    pooled: np.ndarray,
    labels: SparseLabels,
    spec: ModelSpec,
    positive_from: float,
    units: np.ndarray | None = None,
    texts: np.ndarray | None = None,
) -> float:
    """The mAP of `left_out_logits`, on the block of classes that stands for all. Calibration keeps each ranking."""
    scores, given = next(_Regression(pooled, labels, spec, positive_from, units).scores())
    return _mean_average_precision(scores, given, positive_from)


def solve_head(
    pooled: np.ndarray, labels: SparseLabels, spec: ModelSpec, positive_from: float, units: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]. Pictures of one unit would flatter each other's scores."""
    regression = _Regression(pooled, labels, spec, positive_from, units)
    del pooled
    features, mean, scale, frequency = regression.features, regression.mean, regression.scale, regression.frequency
    coefficients = np.empty((len(features.scales), labels.class_num), np.float32)
    slope, offset = regression.calibrate(coefficients)
    coefficients *= features.scales[:, None] / FEATURE_SCALE
    coefficients *= slope
    weights = {
        f"{STANDARDISE}/bias": -mean,
        f"{STANDARDISE}/gamma": scale,
        f"{UNIT_NORM}/gamma": np.ones_like(mean),
        f"{UNIT_NORM}/beta": np.zeros_like(mean),
        f"{CLASSIFIER}/kernel": coefficients,
        f"{CLASSIFIER}/bias": frequency * slope + offset,
    }
    for number, block in enumerate(np.hsplit(features.directions, features.directions.shape[1] // WIDTH)):
        weights |= {f"{PROTOTYPES}/{number}/kernel": block * len(mean), f"{PROTOTYPES}/{number}/bias": np.zeros(WIDTH)}
    return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def _class_blocks(frequency: np.ndarray) -> list[np.ndarray]:
    """The first block stands for all when the penalty is chosen, so it is a random sample of the classes that occur."""
    shuffled = np.random.default_rng(0).permutation(len(frequency))
    order = shuffled[np.argsort(frequency[shuffled] == 0, kind="stable")]
    return [np.sort(order[start : start + CLASSES_AT_A_TIME]) for start in range(0, len(order), CLASSES_AT_A_TIME)]


def _targets(labels: SparseLabels, classes: np.ndarray, frequency: np.ndarray, rows: slice) -> np.ndarray:
    """An unknown label counts as its class's frequency, which favours neither answer."""
    given = labels[rows].dense(classes)
    return np.where(given >= 0, given - frequency.astype(np.float32), 0)


def _best(
    solver: ridge.Solver, labels: SparseLabels, classes: np.ndarray, positive_from: float
) -> tuple[float, ridge.Solution]:
    """Climb to the penalty with the best mAP of the first block, each picture being scored by the others' head."""

    def attempt(index: int) -> tuple[float, ridge.Solution]:
        solution = solver(_PENALTIES[index], 0)
        given = labels[: len(solution.left_out)].dense(classes)
        return _mean_average_precision(solution.left_out, given, positive_from), solution

    best = start = _PENALTIES.index(_FIRST_PENALTY)
    score, solution = attempt(best)
    for direction in (-1, 1):
        while 0 <= best + direction < len(_PENALTIES) and (tried := attempt(best + direction))[0] > score:
            best, (score, solution) = best + direction, tried
        if best != start:
            break
    sample = f" on {len(classes):,} of the classes" if len(classes) < labels.class_num else ""
    log.info("Solved the head: a penalty of %g gives a leave-one-out mAP of %.4f%s", _PENALTIES[best], score, sample)
    return _PENALTIES[best], solution


def _mean_average_precision(scores: np.ndarray, labels: np.ndarray, positive_from: float) -> float:
    scorer = Scorer(labels.shape[1], "sigmoid", positive_from)
    scorer.add(scores, labels)
    return scorer.finish(World()).summary["mAP"]
