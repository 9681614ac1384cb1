"""The weights of a new kernel head, in closed form from the training set's features."""

import logging
import math

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation.metrics import Scorer
from resnet.parts.heads.kernel import EXPONENT_BIAS, PROTOTYPES, STANDARDISE, UNIT_NORM
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.solving import calibration, ridge
from resnet.training.solving.features import RandomFeatures, standardise

log = logging.getLogger(__name__)
_PENALTIES = (0.015, 0.05, 0.15, 0.5, 1.5, 5.0, 15.0)
_FIRST_PENALTY = 0.5


def solve_head(pooled: np.ndarray, labels: np.ndarray, spec: ModelSpec, positive_from: float) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]."""
    units, mean, scale = standardise(pooled)
    features = RandomFeatures(len(mean), spec.prototypes)
    is_known = labels >= 0
    frequency = np.where(is_known, labels, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    # An unknown label counts as its class's frequency, which favours neither answer.
    targets = np.where(is_known, labels - frequency, 0)
    solver = ridge.solver_for(features, spec.prototypes, units, targets.astype(np.float32))
    solution = _best(solver, labels, positive_from)
    scores = solution.left_out + frequency
    slope, offset = calibration.to_logits(scores, labels[: len(scores)], spec.activation)
    coefficients = features.weigh(solution.coefficients().T).T
    coefficients *= slope
    weights = {
        f"{STANDARDISE}/bias": -mean,
        f"{STANDARDISE}/gamma": scale,
        f"{UNIT_NORM}/gamma": np.ones_like(mean),
        f"{UNIT_NORM}/beta": np.zeros_like(mean),
        f"{PROTOTYPES}/kernel": features.directions * len(mean),
        f"{PROTOTYPES}/bias": np.full(spec.prototypes, EXPONENT_BIAS),
        f"{CLASSIFIER}/kernel": coefficients * math.exp(-EXPONENT_BIAS),
        f"{CLASSIFIER}/bias": frequency * slope + offset - features.mean * coefficients.sum(axis=0, dtype=np.float64),
    }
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
