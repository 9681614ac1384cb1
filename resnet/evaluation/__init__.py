"""Multi-label and single-label metrics: scikit-learn's figures, on any number of ranks, in bounded memory.

Digests of the pictures and labels that were scored tell whether two scores are of the same set.
"""

import contextlib
import hashlib
import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np

from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.evaluation.activation import ranking_scores
from resnet.evaluation.ranking import rank_classes
from resnet.evaluation.spool import ScoreSpool
from resnet.records import BadRecord, Dataset

log = logging.getLogger(__name__)
_TOPS = (1, 5, 10)
DIGESTS = ("pictures_digest", "labels_digest")


@dataclass(frozen=True)
class Scores:
    """The arrays have one entry a class. Those marked * are NaN for a class without positives."""

    summary: dict[str, float]
    positives: np.ndarray
    average_precision: np.ndarray  # *
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    best_f1: np.ndarray  # *
    threshold_logits: np.ndarray  # * Predicting a class from this logit up gives best_f1.
    digests: dict[str, str]  # `evaluate` fills in the digests of the pictures and labels.


class Scorer:
    """Collects one rank's predictions. A label of -1 is ignored; one of `positive_from` or more is present."""

    def __init__(
        self, class_num: int, activation: str, positive_from: float = PRESENT_FROM, cuts: np.ndarray | None = None
    ) -> None:
        """`cuts` has the log-odds from which each class is predicted, in place of 0 or of softmax's best class."""
        self._cuts = cuts
        self._class_num, self._activation, self._positive_from = class_num, activation, np.float32(positive_from)
        self._negatives = ScoreSpool(class_num)
        self._positive_classes = [np.empty(0, np.int32)]
        self._positive_scores = [np.empty(0, np.float32)]
        self._counts = np.zeros((3, class_num), np.int64)  # The rows count hits, predictions and positives.
        self._images = np.zeros(2, np.int64)  # It counts all images, and those with a non-finite logit.
        # Images by (k, hits, predicted, present). Whole numbers add up the same however the images are shared out.
        self._outcomes: Counter[tuple[int, ...]] = Counter()

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        logits, labels = np.asarray(logits), np.asarray(labels, np.float32)
        if not logits.shape == labels.shape == (len(logits), self._class_num):
            raise ValueError(f"logits {logits.shape} and labels {labels.shape} must be [n, {self._class_num}]")
        self._images += len(logits), int(np.count_nonzero(~np.isfinite(logits).all(axis=1)))
        present = labels >= self._positive_from
        scores = ranking_scores(logits, self._activation)
        scores[labels < 0] = -np.inf
        top, is_known = _top_classes(scores, max(_TOPS))
        self._count_images(np.take_along_axis(present, top, axis=1) & is_known, is_known, present.sum(axis=1))

        rows, classes = np.divmod(np.flatnonzero(present), self._class_num)
        if self._cuts is not None:
            predicted = (scores >= self._cuts) & (labels >= 0)
        elif self._activation == "softmax":
            predicted = np.zeros_like(present)
            np.put_along_axis(predicted, top[:, :1], is_known[:, :1], axis=1)
        else:
            predicted = scores >= 0
        np.add.at(self._counts[0], classes, predicted[rows, classes])
        self._counts[1] += predicted.sum(axis=0, dtype=np.int32)
        np.add.at(self._counts[2], classes, 1)

        self._positive_classes.append(classes.astype(np.int32))
        self._positive_scores.append(scores[rows, classes])
        scores[rows, classes] = -np.inf
        self._negatives.append(scores)

    def finish(self, world: World) -> Scores:
        """Every rank calls this once, and gets the same scores."""
        classes, scores = np.concatenate(self._positive_classes), np.concatenate(self._positive_scores)
        ranking = rank_classes(classes, scores, self._negatives.drain(), self._class_num, world)
        counts = world.sum(self._counts)
        images, not_finite = world.sum(self._images)
        outcomes = sum(world.allgather(self._outcomes), Counter[tuple[int, ...]]())
        if not_finite and world.is_root:
            log.warning("%d of %d images got a score that is not finite; the figures mean little", not_finite, images)

        occurs = counts[2] > 0
        per_class = _rates(*counts)
        summary = {"mAP": _mean(ranking.average_precision[occurs]), "images": int(images)}
        summary |= {f"micro_{name}": float(rate) for name, rate in _rates(*counts.sum(axis=1)).items()}
        summary |= {f"macro_{name}": _mean(rates[occurs]) for name, rates in per_class.items()}
        summary |= _per_image_summary(outcomes, with_accuracy=self._activation == "softmax")
        return Scores(
            summary=summary,
            positives=counts[2],
            average_precision=ranking.average_precision,
            best_f1=ranking.best_f1,
            threshold_logits=ranking.best_cut,
            digests={},
            **per_class,
        )

    def _count_images(self, is_hit: np.ndarray, is_known: np.ndarray, present: np.ndarray) -> None:
        for k in _TOPS:
            columns = (is_hit[:, :k].sum(axis=1), is_known[:, :k].sum(axis=1), present)
            self._outcomes.update((k, *row) for row in np.stack(columns, axis=1).tolist())


def _top_classes(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's k best classes, the lower index first in a tie, and whether each place could be filled."""
    remaining, rows = scores.copy(), np.arange(len(scores))
    top, is_known = np.empty((len(scores), k), np.int64), np.empty((len(scores), k), bool)
    for place in range(k):
        best = top[:, place] = remaining.argmax(axis=1)
        is_known[:, place] = remaining[rows, best] > -np.inf
        remaining[rows, best] = -np.inf
    return top, is_known


def _rates(hits: np.ndarray, predicted: np.ndarray, present: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(present, 1),
        "f1": 2 * hits / np.maximum(predicted + present, 1),
    }


def _per_image_summary(outcomes: Counter[tuple[int, ...]], with_accuracy: bool) -> dict[str, float]:
    table = np.array([(*outcome, images) for outcome, images in sorted(outcomes.items())], np.int64).reshape(-1, 5)
    summary: dict[str, float] = {}
    for k in _TOPS:
        _, hits, predicted, present, images = table[table[:, 0] == k].T
        if k > 1:
            rates = _rates(hits, predicted, present)
            summary |= {f"top{k}_{name}": _mean(values, images) for name, values in rates.items()}
        if with_accuracy and k <= 5:
            summary[f"top{k}"] = _mean(hits[present > 0] > 0, images[present > 0])
    return summary


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    return float(np.average(values, weights=weights)) if len(values) else 0.0


class Digester:
    """Adds up a hash of each picture, so that names, order and the number of ranks do not count."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._pictures = self._labels = 0

    def add(self, records: np.ndarray, codes: np.ndarray) -> None:
        """`codes` has a row of `label_codes` for each record."""
        for record, row in zip(records, codes, strict=True):
            with contextlib.suppress(BadRecord):
                digest = hashlib.sha256(self._dataset.read(record).image)
                self._pictures += int.from_bytes(digest.digest())
                digest.update(row.tobytes())
                self._labels += int.from_bytes(digest.digest())

    def finish(self, world: World) -> dict[str, str]:
        """All ranks call this, and get the same digests."""
        sums = map(sum, zip(*world.allgather((self._pictures, self._labels)), strict=True))
        return {name: f"{total % 2**64:016x}" for name, total in zip(DIGESTS, sums, strict=True)}
