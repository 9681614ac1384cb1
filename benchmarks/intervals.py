"""How often the 95% interval covers the population's mAP.

usage: python benchmarks/intervals.py TRIALS [SCORES.npz...]

Without files, the scores are simulated. A file from `resnet evaluate --scores=npz` is taken for a population, and each
trial draws a small set from it, with replacement. As in mAP itself, only classes with a positive in that set count.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.evaluation.intervals import jackknife
from resnet.evaluation.table import ScoreTable

_MODELS = {"Weak": 1.2, "Middling": 2.4, "Near-perfect": 3.9}  # how far positives score above negatives, in deviations
_LEAST_POSITIVES = 40  # of a real class, for its AP to stand for a population's


class Population(NamedTuple):
    draw: Callable[[np.random.Generator], ScoreTable]
    average_precision: np.ndarray


@dataclass(frozen=True)
class Design:
    """A group's pictures have the same labels, and share half of the variance of their scores."""

    classes: int
    groups: int = 500
    size: int = 1
    positives: tuple[int, int] = (1, 5)  # groups that hold the rarest and the commonest class
    is_exact: bool = False  # else those are the means
    is_unequal: bool = False
    scores: str = "normal"  # or "ties", "wide" or "tails"

    def population(self, separation: float) -> Population:
        random = np.random.default_rng(0)
        spaced = np.linspace if self.positives[1] <= 5 else np.geomspace
        counts = np.round(spaced(*self.positives, self.classes)).astype(int)
        separations = separation + random.permutation(np.linspace(-0.6, 0.6, self.classes))

        def draw(random: np.random.Generator) -> ScoreTable:
            sizes = random.geometric(1 / self.size, self.groups) if self.is_unequal else self.size
            groups = np.repeat(np.arange(self.groups), sizes)
            chance = random.random((self.groups, self.classes))
            labels = (chance.argsort(axis=0) if self.is_exact else chance * self.groups)[groups] < counts
            own = random.standard_normal(labels.shape, "f")
            shared = random.standard_normal(chance.shape, "f")[groups]
            scores = self._scores((own + shared) / 2**0.5, labels, separations)
            return ScoreTable(scores, labels.astype(np.int8), ["picture"] * len(groups), groups)

        noise = np.sort(random.standard_normal(2_000_000))
        negatives, truth = self._scores(noise, np.False_, 0), []
        for share, distance in zip(counts / self.groups, separations, strict=True):
            positives = self._scores(noise[500::1000], np.True_, distance)
            hits, false = (1 - each.searchsorted(positives) / len(each) for each in (positives, negatives))
            truth.append(np.mean(share * hits / (share * hits + (1 - share) * false)))
        return Population(draw, np.array(truth))

    def _scores(self, noise: np.ndarray, labels: np.ndarray | np.bool_, separation: np.ndarray | float) -> np.ndarray:
        if self.scores == "wide":
            noise = noise * (1 + 0.5 * labels)
        if self.scores == "tails":
            noise = 2 * np.sinh(noise / 2.2)
        scores = noise + separation * labels
        return np.asarray(np.round(1.5 * scores) if self.scores == "ties" else scores, np.float32)


DESIGNS = {
    "3 classes of 1 to 5 positives": Design(3),
    "12 classes of 1 to 5": Design(12),
    "30 classes of exactly 1 to 5": Design(30, is_exact=True),
    "260 classes of 1 to 5": Design(260),
    "30 classes of 1 to 5, tied scores": Design(30, scores="ties"),
    "30 classes of 1 to 5, widely spread positives": Design(30, scores="wide"),
    "30 classes of 1 to 5, heavy tails": Design(30, scores="tails"),
    "30 classes of 1 to 100": Design(30, positives=(1, 100)),
    "8 classes of 20 to 150": Design(8, positives=(20, 150)),
    "150 groups of 3; 30 classes in 1 to 5 groups": Design(30, 150, 3),
    "70 unequal groups; 30 classes in 1 to 5": Design(30, 70, 7, is_unequal=True),
    "70 unequal groups; 100 classes in 1 to 25": Design(100, 70, 7, (1, 25), is_unequal=True),
    "50 groups of 10; 3 classes in 8 to 20": Design(3, 50, 10, (8, 20)),
    "12 groups of 30; 12 classes in 1 to 5": Design(12, 12, 30),
}


def coverage(population: Population, trials: int) -> float:
    random, covered = np.random.default_rng(1), []
    for _ in range(trials):
        found = jackknife(population.draw(random))
        if found.groups.any():
            low, high = found.interval()
            covered.append(low <= population.average_precision[found.groups > 0].mean() <= high)
    return float(np.mean(covered))


def real_population(path: str, groups: int, size: int) -> Population:
    """A group is `size` neighbouring rows."""
    saved = np.load(path)
    rows, common = len(saved["labels"]) // size * size, (saved["labels"] == 1).sum(axis=0) >= _LEAST_POSITIVES
    scores, labels = saved["logits"][:rows, common], saved["labels"][:rows, common]

    def draw(random: np.random.Generator) -> ScoreTable:
        drawn = (size * random.integers(rows // size, size=(groups, 1)) + np.arange(size)).ravel()
        return ScoreTable(scores[drawn], labels[drawn], ["picture"] * len(drawn), np.arange(len(drawn)) // size)

    return Population(draw, jackknife(ScoreTable(scores, labels, ["picture"] * rows)).average_precision)


def main(trials: str, *paths: str) -> None:
    def show(title: str, populations: list[Population]) -> None:
        cells = (
            f"{100 * coverage(each, int(trials)):.1f} ({each.average_precision.mean():.2f})" for each in populations
        )
        print("|", " | ".join([title, *cells]), "|", flush=True)

    print("|", " | ".join(["Coverage in % (true mAP)", *(paths or _MODELS)]), "|")
    for title, design in () if paths else DESIGNS.items():
        show(title, [design.population(separation) for separation in _MODELS.values()])
    for groups, size in ((80, 1), (300, 1), (80, 6)) if paths else ():
        show(f"{groups} groups of {size}", [real_population(path, groups, size) for path in paths])


if __name__ == "__main__":
    main(*sys.argv[1:])
