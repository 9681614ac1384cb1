"""The weights of a new kernel head, in closed form from the training set's features."""

import functools
import logging
from collections.abc import Iterator

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.metrics import Scorer
from resnet.parts.heads.kernel import FEATURE_SCALE, PROTOTYPES, STANDARDISE, UNIT_NORM, WIDTH
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.solving import calibration, ridge
from resnet.training.solving.features import RandomFeatures, standardise

log = logging.getLogger(__name__)
_PENALTIES = (0.007, 0.02, 0.07, 0.2, 0.7, 2.0, 7.0)
_FIRST_PENALTY = 0.2
CLASSES_AT_A_TIME = 1024


def solve_head(
    pooled: np.ndarray, labels: SparseLabels, spec: ModelSpec, positive_from: float, units: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]. Pictures of one unit would flatter each other's scores."""
    units = np.arange(len(labels)) if units is None else units
    order = np.argsort(units)
    pooled, labels = pooled[order], labels[order]
    vectors, mean, scale = standardise(pooled)
    del pooled
    features = RandomFeatures(len(mean), spec.prototypes)
    frequency = labels.frequencies()
    blocks = _class_blocks(frequency)
    targets = [functools.partial(_targets, labels, classes, frequency[classes]) for classes in blocks]
    solver = ridge.solver_for(features, len(features.scales), vectors, targets, units[order])
    del vectors
    penalty, first = _best(solver, labels, blocks[0], positive_from)
    coefficients = np.empty((len(features.scales), labels.class_num), np.float32)

    def solve_each_block() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Fills in the coefficients, and yields the left-out scores with their labels, which are then let go."""
        for number, classes in enumerate(blocks):
            solution = solver(penalty, number) if number else first
            coefficients[:, classes] = solution.coefficients()
            yield solution.left_out + frequency[classes], labels[: len(solution.left_out)].dense(classes)

    slope, offset = np.empty((2, labels.class_num))
    solved = np.concatenate(blocks)
    slope[solved], offset[solved] = calibration.to_logits(solve_each_block(), spec.activation)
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
        solution, scorer = solver(_PENALTIES[index], 0), Scorer(len(classes), "sigmoid", positive_from)
        scorer.add(solution.left_out, labels[: len(solution.left_out)].dense(classes))
        return scorer.finish(World()).summary["mAP"], solution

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
