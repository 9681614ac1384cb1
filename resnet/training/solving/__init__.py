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
from resnet.training.solving.features import RandomFeatures, standardise, steps_of
from resnet.training.solving.prior import NamePrior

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
    """The labels on the features, with the penalty and the share of the class names that score best."""

    def __init__(
        self,
        pooled: np.ndarray,
        labels: SparseLabels,
        spec: ModelSpec,
        positive_from: float,
        units: np.ndarray | None,
        texts: np.ndarray | None,
    ) -> None:
        units = np.arange(len(labels)) if units is None else units
        self.order = np.argsort(units)
        self.labels = labels[self.order]
        vectors, self.mean, self.scale = standardise(pooled[self.order])
        self._prior, is_named, width = None, np.zeros(labels.class_num, bool), 0
        if texts is not None and texts.any():
            width = texts.shape[1]
            self._prior = NamePrior(texts, vectors, steps_of(pooled, self.mean, self.scale)[:width])
            is_named = self._prior.is_named
        self.features = RandomFeatures(len(self.mean), spec.prototypes, intact=width)
        self.frequency = labels.frequencies()
        self.blocks = _class_blocks(self.frequency, is_named)
        targets = [functools.partial(_targets, self.labels, each, self.frequency[each]) for each in self.blocks]
        self._solver = ridge.solver_for(self.features, len(self.features.scales), vectors, targets, units[self.order])
        del vectors
        self._penalty, self._first = _best(self._solver, self.labels, self.blocks[0], positive_from)
        self._activation = spec.activation
        self._answers = [index for question in spec.questions for index in question.classes]
        self.answer_scores: dict[int, np.ndarray] = {}  # `scores` keeps those of the questions' classes here.
        if self._prior:
            classes, left_out = self.blocks[0], self._first.left_out
            given = self.labels[: len(left_out)].dense(classes)
            self._prior.choose_strength(left_out, given, classes, self.frequency, positive_from)

    def scores(self, coefficients: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each block's left-out scores with their labels, and fills in `coefficients` on the way."""
        for number, classes in enumerate(self.blocks):
            solution = self._solver(self._penalty, number) if number else self._first
            if coefficients is not None:
                coefficients[:, classes] = solution.coefficients()
                if self._prior:
                    self.features.add_linear(coefficients, classes, self._prior.weights(classes))
            span = slice(len(solution.left_out))
            scores = solution.left_out + self._expected(span, classes)
            for place in np.flatnonzero(np.isin(classes, self._answers)):
                self.answer_scores[classes[place]] = scores[:, place].copy()
            yield scores, self.labels[span].dense(classes)

    def all_scores(self, pooled: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yields the left-out scores of every picture, after their span in `order` and their classes."""
        vectors = standardise(pooled[self.order])[0]
        for number, classes in enumerate(self.blocks):
            solution = self._solver(self._penalty, number) if number else self._first
            for span, left_out in solution.all_left_out(vectors):
                yield span, classes, left_out + self._expected(span, classes)

    def _expected(self, span: slice, classes: np.ndarray) -> np.ndarray:
        """What the regression's scores are added to."""
        return self.frequency[classes] + (self._prior.scores(span, classes) if self._prior else 0)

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
    regression = _Regression(pooled, labels, spec, positive_from, units, texts)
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
    scores, given = next(_Regression(pooled, labels, spec, positive_from, units, texts).scores())
    return _mean_average_precision(scores, given, positive_from)


def solve_head(
    pooled: np.ndarray,
    labels: SparseLabels,
    spec: ModelSpec,
    positive_from: float,
    units: np.ndarray | None = None,
    texts: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """`pooled` is [pictures, mirror images, channels]. Pictures of one unit would flatter each other's scores.

    `texts` is from `class_texts`, of the backbone whose embedding is the first channels.
    """
    regression = _Regression(pooled, labels, spec, positive_from, units, texts)
    del pooled
    features, mean, scale, frequency = regression.features, regression.mean, regression.scale, regression.frequency
    coefficients = np.empty((len(features.scales), labels.class_num), np.float32)
    slope, offset = regression.calibrate(coefficients)
    coefficients *= features.scales[:, None] / FEATURE_SCALE
    for question in spec.questions:
        own = np.array(question.classes)
        scores = np.stack([regression.answer_scores[index] for index in own], axis=1)
        given = regression.labels[: len(scores)].dense(own)
        matrix, shift = calibration.to_answer_logits(scores, given, question.grades)
        coefficients[:, own] = coefficients[:, own] @ matrix
        slope[own], offset[own] = 1, frequency[own] @ matrix + shift - frequency[own]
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


def _class_blocks(frequency: np.ndarray, is_named: np.ndarray) -> list[np.ndarray]:
    """The first block stands for all in every choice, so it is a sample of the classes that occur, named ones first."""
    shuffled = np.random.default_rng(0).permutation(len(frequency))
    order = shuffled[np.lexsort((~is_named[shuffled], frequency[shuffled] == 0))]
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
