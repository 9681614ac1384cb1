"""How often thresholds for a least recall or precision hold on the population, and the coverage of paired intervals.

Usage: python benchmarks/targets.py [DRAWS]
Negatives score as a normal variable, and positives as one that is `gap` higher. In groups, half the variance is shared.
"""

import itertools
import math
import sys

import numpy as np

from resnet.evaluation.intervals import jackknife, paired_interval
from resnet.evaluation.table import Column, ScoreTable
from resnet.evaluation.targets import cut_for

_NEGATIVES_EACH = 4


def above(cut: float) -> float:
    return math.erfc(cut / math.sqrt(2)) / 2


def held(kind: str, target: float, positives: int, gap: float, group: int, draws: int) -> tuple[float, float]:
    """Return the share of draws that gave a threshold without a warning, and of those, the share that held."""
    random, outcomes = np.random.default_rng(0), []
    count = positives * (1 + _NEGATIVES_EACH)
    for _ in range(draws):
        groups = np.arange(count) // group
        is_present = (random.random(count) < 1 / (1 + _NEGATIVES_EACH))[groups]
        scores = (random.normal(size=count) + random.normal(size=count)[groups]) / math.sqrt(2) + gap * is_present
        targets = (target, 0) if kind == "recall" else (0, target)
        cut = cut_for(Column(0, np.arange(count), scores, is_present), groups, *targets)
        if not cut.problem:
            recall, false = above(cut.logit - gap), _NEGATIVES_EACH * above(cut.logit)
            outcomes.append((recall if kind == "recall" else recall / (recall + false)) >= target)
    return len(outcomes) / draws, float(np.mean(outcomes)) if outcomes else math.nan


def paired_coverage(pictures: int, classes: int, frequency: float, draws: int) -> float:
    """Two equally good models share most of their errors, so the true difference is 0."""
    random, covered = np.random.default_rng(0), 0
    for _ in range(draws):
        labels = (random.random((pictures, classes)) < frequency).astype(np.int8)
        shared = 2 * labels + 0.9 * random.normal(size=labels.shape)
        tables = (ScoreTable(shared + 0.4 * random.normal(size=labels.shape), labels, ["a"] * pictures) for _ in "ab")
        found = paired_interval(*(jackknife(table).summary() for table in tables))
        covered += bool(found and found[1] <= 0 <= found[2])
    return covered / draws


def main(draws: int = 2000) -> None:
    print("| Target | Positives | Gap | Group size | Assured | Held |", "|---|---|---|---|---|---|", sep="\n")
    cases = itertools.product(("recall", "precision"), (0.8, 0.95), (60, 200, 1000), (2.0, 4.0), (1, 4))
    for kind, target, positives, gap, group in cases:
        assured, share = held(kind, target, positives, gap, group, draws)
        print(f"| {kind} {target} | {positives} | {gap} | {group} | {assured:.0%} | {share:.1%} |")
    for case in ((100, 5, 0.2), (400, 17, 0.2), (300, 60, 0.01)):
        print("Paired interval on {} pictures of {} classes with a frequency of {}:".format(*case), end=" ")
        print(f"{paired_coverage(*case, draws // 5):.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
