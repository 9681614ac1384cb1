"""The weights of a new kernel head, in closed form from the training set's features."""

import logging

import numpy as np

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation.metrics import Scorer
from resnet.parts.heads.kernel import PROTOTYPES, STANDARDISE, UNIT_NORM
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.solving import calibration, ridge

log = logging.getLogger(__name__)
_SHARPNESS = 2.0  # the kernel is exp(sharpness x (correlation - 1))
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_FIRST_PENALTY = 0.3
_EPSILON = 1e-6  # that of Layers.layer_norm


def solve_head(pooled: np.ndarray, labels: np.ndarray, spec: ModelSpec, positive_from: float) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]."""
    mean, deviation = pooled.mean(axis=(0, 1)), pooled.std(axis=(0, 1))
    scale = 1 / (deviation + 0.01 * deviation.mean() + _EPSILON)  # a channel that hardly varies is not blown up
    units = _layer_norm((pooled - mean) * scale)
    chosen = np.linspace(0, len(units), min(spec.prototypes, len(units)), endpoint=False).astype(int)
    prototypes = _SHARPNESS * units[chosen].mean(axis=1).T

    def kernel(rows: np.ndarray) -> np.ndarray:
        """As prediction does, this averages over the mirror images."""
        mirrors = np.moveaxis(rows / rows.shape[-1], 1, 0)
        return np.mean([np.exp(each @ prototypes - np.float32(_SHARPNESS)) for each in mirrors], axis=0)

    is_known = labels >= 0
    frequency = np.where(is_known, labels, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
    # An unknown label counts as its class's frequency, which favours neither answer.
    targets = np.where(is_known, labels - frequency, 0)
    solver = ridge.solver_for(kernel, units, chosen, targets)
    solution = _best(solver, labels, positive_from)
    scores = solution.left_out + frequency
    slope, offset = calibration.to_logits(scores, labels[: len(scores)], spec.activation)
    unused = spec.prototypes - len(chosen)
    weights = {
        f"{STANDARDISE}/bias": -mean,
        f"{STANDARDISE}/gamma": scale,
        f"{UNIT_NORM}/gamma": np.ones_like(mean),
        f"{UNIT_NORM}/beta": np.zeros_like(mean),
        f"{PROTOTYPES}/kernel": np.pad(prototypes, [(0, 0), (0, unused)]),
        f"{PROTOTYPES}/bias": np.full(spec.prototypes, -_SHARPNESS),
        f"{CLASSIFIER}/kernel": np.pad(solution.coefficients * slope, [(0, unused), (0, 0)]),
        f"{CLASSIFIER}/bias": frequency * slope + offset,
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


def _layer_norm(x: np.ndarray) -> np.ndarray:
    x -= x.mean(axis=-1, keepdims=True)
    x /= np.sqrt(np.einsum("...c,...c->...", x, x)[..., None] / x.shape[-1] + _EPSILON)
    return x
