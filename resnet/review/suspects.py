"""The likely wrong labels of a set, from the scores that each picture gets when it is left out."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from resnet.config.labels import is_present
from resnet.config.model import ModelSpec
from resnet.evaluation.activation import to_probability
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.disagreements import Suspect, SuspectRanking
from resnet.evaluation.table import IGNORED, PRESENT, Column, label_codes
from resnet.parts.heads.kernel import KERNEL, usual_prototypes
from resnet.review.neighbours import Neighbours
from resnet.training.solving import LeftOut

_MOST_TO_INVERT = 8192
# Beyond that many pictures, each costs the square of the features. A ranking needs fewer than the best scores do.
_FEATURES_OF_A_LARGE_SET = 4096
_VOTED_ON = 1000  # The neighbours vote on at least so many suspects of each kind.
# A label is listed unless the head gives it 80%, since the scores of a class that is often left out are low.
_LEAST_MARGIN = -np.log(4)
Decided = Collection[tuple[int, int]]  # A person has judged these pictures and classes before.


class Doubt(NamedTuple):
    picture: int
    class_index: int
    is_labelled: bool
    score: float  # This is the left-out probability that the class is present.
    instead: int | None = None  # In a single-label set, it is the likeliest other class.


def left_out_spec(spec: ModelSpec, pictures: int, is_single_label: bool) -> ModelSpec:
    """Whatever head the model has, only a kernel head can leave each picture out without being trained again."""
    prototypes = usual_prototypes(pictures, spec.class_num, _MOST_TO_INVERT)
    if pictures > _MOST_TO_INVERT:
        prototypes = min(prototypes, _FEATURES_OF_A_LARGE_SET)
    activation = "softmax" if is_single_label else "sigmoid"
    return dataclasses.replace(spec, head=KERNEL, prototypes=prototypes, random_features=True, activation=activation)


def positives_of(labels: SparseLabels, positive_from: float) -> np.ndarray:
    _, classes, values = labels.listed()
    return np.bincount(classes[is_present(values, positive_from)], minlength=labels.class_num)


def doubted_labels(blocks: Iterable[LeftOut], neighbours: Neighbours, count: int, decided: Decided = ()) -> list[Doubt]:
    """Of a multi-label set. An unknown label is not wrong."""
    positive_from = neighbours.positive_from
    ranking = SuspectRanking(max(count, _VOTED_ON), _LEAST_MARGIN, positives_of(neighbours.labels, positive_from))
    passed: dict[int, list[int]] = {}
    for picture, index in decided:
        passed.setdefault(index, []).append(picture)
    for block in blocks:
        codes = label_codes(block.labels, positive_from)
        for index, logits, given in zip(block.classes.tolist(), block.logits.T.copy(), codes.T.copy(), strict=True):
            if index in passed:
                given[np.isin(block.pictures, passed[index])] = IGNORED
            known = given != IGNORED
            ranking.add(Column(index, block.pictures[known], logits[known], given[known] == PRESENT))
    return _doubts(ranking.likeliest(neighbours.vote)[:count])


def doubted_classes(blocks: Iterable[LeftOut], labels: SparseLabels, count: int, decided: Decided = ()) -> list[Doubt]:
    """Of a single-label set, in which a wrong label is one mistake and not two."""
    given, rival = np.full((2, len(labels)), -1)
    own, best, others = np.full((3, len(labels)), -np.inf)  # The last is the log-sum-exp of the other classes' logits.
    for pictures, classes, logits, block_labels in blocks:
        rows, columns = np.nonzero(block_labels > 0)
        given[pictures[rows]], own[pictures[rows]] = classes[columns], logits[rows, columns]
        rivals = np.where(block_labels > 0, -np.inf, logits)
        others[pictures] = np.logaddexp(others[pictures], np.logaddexp.reduce(rivals, axis=1))
        is_better = rivals.max(axis=1) > best[pictures]
        best[pictures[is_better]] = rivals.max(axis=1)[is_better]
        rival[pictures[is_better]] = classes[rivals.argmax(axis=1)[is_better]]
    # Among many classes even the right one is seldom likely, so a picture is listed only if another class comes near.
    is_open = (given >= 0) & (best - own > _LEAST_MARGIN)
    is_open[[picture for picture, index in decided if given[picture] == index]] = False
    ranking = SuspectRanking(count, _LEAST_MARGIN, positives_of(labels, 1))
    for index in np.unique(given[is_open]).tolist():
        pictures = np.flatnonzero(is_open & (given == index))
        ranking.add(Column(index, pictures, own[pictures] - best[pictures], np.ones(len(pictures), bool)))
    scores = to_probability(own - others)
    return [
        each._replace(score=scores[each.picture].item(), instead=rival[each.picture].item())
        for each in _doubts(ranking.likeliest())
    ]


def _doubts(suspects: Iterable[Suspect]) -> list[Doubt]:
    return [Doubt(*each[:3], to_probability(np.array(each.logit)).item()) for each in suspects]
