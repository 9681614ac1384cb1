"""Exact average precision and best F1 of each class, over scores that are spread among ranks.

A precision-recall curve bends only at the scores of positives. So ranks exchange those alone, each counts
its own negatives at or above every one of them, and the counts are summed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from resnet.comm.world import World


@dataclass(frozen=True)
class Ranking:
    """One entry a class; NaN for a class without positives."""

    average_precision: np.ndarray
    best_f1: np.ndarray
    best_cut: np.ndarray  # It lies halfway between the lowest score that the best F1 accepts and the next below.


def rank_classes(
    classes: np.ndarray, scores: np.ndarray, negatives: Iterable[np.ndarray], class_num: int, world: World
) -> Ranking:
    """Each rank gives its positives as `classes` and `scores`, and its negatives from `ScoreSpool.drain`."""
    classes, scores = (np.concatenate(parts) for parts in zip(*world.allgather((classes, scores)), strict=True))
    scores = scores[np.lexsort((scores, classes))]
    counts = np.bincount(classes, minlength=class_num)
    ends = np.cumsum(counts)
    spans = {int(index): slice(int(ends[index] - counts[index]), int(ends[index])) for index in np.flatnonzero(counts)}

    false_positives, next_below = _place_among_negatives(scores, spans, negatives)
    false_positives = world.sum(false_positives)

    average_precision, best_f1, accepted, refused = np.full((4, class_num), np.nan)
    for index, span in spans.items():
        own = scores[span]
        hits = len(own) - own.searchsorted(own)
        predicted = hits + false_positives[span]
        f1 = 2 * hits / (predicted + len(own))
        best = int(f1.argmax())
        average_precision[index], best_f1[index] = (hits / predicted).mean(), f1[best]
        accepted[index], refused[index] = own[best], next_below[span][best]
    refused = np.max(world.allgather(refused.astype(np.float32)), axis=0)
    return Ranking(average_precision, best_f1, np.where(np.isinf(refused), accepted - 1, (accepted + refused) / 2))


def _place_among_negatives(
    scores: np.ndarray, spans: dict[int, slice], negatives: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """For each positive, count the negatives of its class that score as much or more, and find the next below."""
    at_or_above = np.zeros(len(scores), np.int64)
    next_below = np.full(len(scores), -np.inf, np.float32)
    classes, places = np.empty((2, len(scores)), np.int64)
    for index, span in spans.items():
        classes[span] = index
    for block in negatives:
        for index, span in spans.items():
            places[span] = block[index].searchsorted(scores[span])
        at_or_above += block.shape[1] - places
        np.maximum(next_below, block[classes, places - 1], out=next_below, where=places > 0)
    return at_or_above, next_below
