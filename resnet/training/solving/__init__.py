"""The weights of a new kernel head, in closed form from the training set's features."""

import logging

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation.metrics import Scorer
from resnet.parts.heads.kernel import FEATURE_SCALE, PROTOTYPES, STANDARDISE, UNIT_NORM, WIDTH
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.solving import calibration, ridge
from resnet.training.solving.features import RandomFeatures, standardise

log = logging.getLogger(__name__)
_PENALTIES = (0.007, 0.02, 0.07, 0.2, 0.7, 2.0, 7.0)
_FIRST_PENALTY = 0.2


def solve_head(
    pooled: np.ndarray, labels: np.ndarray, spec: ModelSpec, positive_from: float, units: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]. Pictures of one unit would flatter each other's scores."""
    units = np.arange(len(labels)) if units is None else units
    order = np.argsort(units)
    (vectors, mean, scale), labels = standardise(pooled[order]), labels[order]
    features = RandomFeatures(len(mean), spec.prototypes)
    is_known = labels >= 0
    frequency = np.where(is_known, labels, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    # An unknown label counts as its class's frequency, which favours neither answer.
    targets = np.where(is_known, labels - frequency, 0)
    solver = ridge.solver_for(features, len(features.scales), vectors, targets.astype(np.float32), units[order])
    solution = _best(solver, labels, positive_from)
    scores = solution.left_out + frequency
    slope, offset = calibration.to_logits(scores, labels[: len(scores)], spec.activation)
    coefficients = solution.coefficients()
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


def _best(solver: ridge.Solver, labels: np.ndarray, positive_from: float) -> ridge.Solution:
    """Climb to the penalty with the best mAP, each picture being scored by the head that the others give."""
    tried: dict[int, tuple[float, ridge.Solution]] = {}

    def score(index: int) -> float:
        if not 0 <= index < len(_PENALTIES):
            return -1
        if index not in tried:
            solution, scorer = solver(_PENALTIES[index]), Scorer(labels.shape[1], "sigmoid", positive_from)
            scorer.add(solution.left_out.astype(np.float32), labels[: len(solution.left_out)])
            tried[index] = scorer.finish(World()).summary["mAP"], solution
        return tried[index][0]

    best = _PENALTIES.index(_FIRST_PENALTY)
    direction = -1 if score(best - 1) > score(best) else 1
    while score(best + direction) > score(best):
        best += direction
    log.info("Solved the head: a penalty of %g gives a leave-one-out mAP of %.4f", _PENALTIES[best], score(best))
    return tried[best][1]
