"""Whether a mirrored picture keeps its labels, as judged by a head that has seen no mirrored picture."""

from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.evaluation import Scorer
from resnet.evaluation.cache.labels import SparseLabels
from resnet.training.solving import CLASSES_AT_A_TIME
from resnet.training.solving.features import standardise

_MOST_PICTURES, _SHARPNESS, _PENALTY = 2000, 2.0, 0.1
_LOSS, _LOSS_BY_CHANCE = 0.05, 0.5  # in AP; the second shrinks with the root of a class's positives
_RECOGNISED = 0.75  # of the way from a guess's AP to 1; two classes that are taken for each other reach under a half


class Verdict(NamedTuple):
    """Classes that no picture has do not count."""

    changed: list[int]  # the classes that are recognised less well in mirrored pictures, or that could not be tried
    is_proven: bool  # there are none, and every class is recognised well enough to tell


def judge_mirrors(pooled: np.ndarray, labels: SparseLabels, positive_from: float) -> Verdict:
    """`pooled` is [pictures, mirror images, channels]. Each picture and its mirror image are scored by the others."""
    pictures, classes, values = labels.listed()
    pictures, classes = pictures[values >= positive_from], classes[values >= positive_from]
    rows = _sample(pictures, classes, len(labels))
    units, labels = standardise(pooled[rows, :2].astype(np.float64))[0], labels[rows]
    kernels = [np.exp(_SHARPNESS * (each @ units[:, 0].T / units.shape[-1] - 1)) for each in np.moveaxis(units, 1, 0)]
    inverse = np.linalg.inv(kernels[0] + _PENALTY * np.eye(len(rows)))
    occurring, changed, is_proven = np.unique(classes), [], True
    for start in range(0, len(occurring), CLASSES_AT_A_TIME):
        block = occurring[start : start + CLASSES_AT_A_TIME]
        holds, is_recognised = _judge_classes(kernels, inverse, labels.dense(block), positive_from)
        changed += block[~holds].tolist()
        is_proven &= bool((holds & is_recognised).all())
    return Verdict(changed, is_proven)


def _judge_classes(
    kernels: list[np.ndarray], inverse: np.ndarray, labels: np.ndarray, positive_from: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each class, whether its AP holds in the mirror, and whether it is recognised there well enough to tell."""
    is_present = labels >= positive_from
    known, positives = (labels >= 0).sum(axis=0).clip(1), is_present.sum(axis=0)
    coefficients = inverse @ np.where(labels >= 0, is_present - positives / known, 0)

    def average_precision(kernel: np.ndarray) -> np.ndarray:
        own_share = (kernel * inverse).sum(axis=1) / inverse.diagonal()
        scorer = Scorer(labels.shape[1], "sigmoid", positive_from)
        scorer.add((kernel @ coefficients - own_share[:, None] * coefficients).astype(np.float32), labels)
        return scorer.finish(World()).average_precision

    plain, mirrored = map(average_precision, kernels)
    holds = plain - mirrored <= _LOSS + _LOSS_BY_CHANCE / np.sqrt(positives.clip(1))
    return holds, 1 - mirrored <= (1 - _RECOGNISED) * (1 - positives / known) + 1e-6


def _sample(pictures: np.ndarray, classes: np.ndarray, count: int) -> np.ndarray:
    """Of `count` pictures, given the picture and class of each present label.

    The classes take turns, so that a rare one is not missed. Pictures of no class count as one more.
    """
    bare = np.setdiff1d(np.arange(count), pictures)
    pictures, classes = np.r_[pictures, bare], np.r_[classes, np.full(len(bare), -1)]
    order = np.argsort(classes, kind="stable")
    pictures, classes = pictures[order], classes[order]
    turns = np.full(count, count)
    np.minimum.at(turns, pictures, np.arange(len(pictures)) - classes.searchsorted(classes))
    return np.argsort(turns, kind="stable")[:_MOST_PICTURES]
