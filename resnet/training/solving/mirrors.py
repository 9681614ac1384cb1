"""Whether a mirrored picture keeps its labels, as judged by a head that has seen no mirrored picture."""

from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.evaluation.metrics import Scorer
from resnet.training.solving.features import standardise

_MOST_PICTURES, _SHARPNESS, _PENALTY = 2000, 2.0, 0.1
_LOSS, _LOSS_BY_CHANCE = 0.05, 0.5  # in AP; the second shrinks with the root of a class's positives
_RECOGNISED = 0.75  # of the way from a guess's AP to 1; two classes that are taken for each other reach under a half


class Verdict(NamedTuple):
    """Classes that no picture has do not count."""

    changed: list[int]  # the classes that are recognised less well in mirrored pictures, or that could not be tried
    is_proven: bool  # there are none, and every class is recognised well enough to tell


def judge_mirrors(pooled: np.ndarray, labels: np.ndarray, positive_from: float) -> Verdict:
    """`pooled` is [pictures, mirror images, channels]. Each picture and its mirror image are scored by the others."""
    is_present = labels >= positive_from
    rows = _sample(is_present)
    units, labels = standardise(pooled[rows, :2].astype(np.float64))[0], labels[rows]
    known, positives = (labels >= 0).sum(axis=0).clip(1), is_present[rows].sum(axis=0)
    targets = np.where(labels >= 0, is_present[rows] - positives / known, 0)
    kernels = [np.exp(_SHARPNESS * (each @ units[:, 0].T / units.shape[-1] - 1)) for each in np.moveaxis(units, 1, 0)]
    inverse = np.linalg.inv(kernels[0] + _PENALTY * np.eye(len(rows)))
    coefficients = inverse @ targets

    def average_precision(kernel: np.ndarray) -> np.ndarray:
        own_share = (kernel * inverse).sum(axis=1) / inverse.diagonal()
        scorer = Scorer(labels.shape[1], "sigmoid", positive_from)
        scorer.add((kernel @ coefficients - own_share[:, None] * coefficients).astype(np.float32), labels)
        return scorer.finish(World()).average_precision

    plain, mirrored = map(average_precision, kernels)
    holds = plain - mirrored <= _LOSS + _LOSS_BY_CHANCE / np.sqrt(positives.clip(1))
    is_recognised = 1 - mirrored <= (1 - _RECOGNISED) * (1 - positives / known) + 1e-6
    occurs = is_present.any(axis=0)
    return Verdict(np.flatnonzero(occurs & ~holds).tolist(), bool((holds & is_recognised)[occurs].all()))


def _sample(is_present: np.ndarray) -> np.ndarray:
    """The classes take turns, so that a rare one is not missed. Pictures of no class count as one more."""
    classes, rows = np.nonzero(np.c_[is_present, ~is_present.any(axis=1)].T)
    turns = np.full(len(is_present), len(is_present))
    np.minimum.at(turns, rows, np.arange(len(rows)) - classes.searchsorted(classes))
    return np.argsort(turns, kind="stable")[:_MOST_PICTURES]
