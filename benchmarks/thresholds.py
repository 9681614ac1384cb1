"""F1 of three kinds of threshold on images that had no part in tuning them, and the suspects among planted faults.

usage: python benchmarks/thresholds.py SCORES.npz [PRIOR...]

The file comes from `resnet evaluate --scores=npz`. Its images are halved at random: one half tunes, the other scores.
"""

import sys
from collections.abc import Sequence

import numpy as np

from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.evaluation import Scorer, Scores
from resnet.evaluation.disagreements import suspects
from resnet.evaluation.table import ScoreTable
from resnet.evaluation.thresholds import tune

_ROUNDS, _FLIPPED, _TOP = 20, 0.05, 100


def scores_of(logits: np.ndarray, labels: np.ndarray, cuts: np.ndarray | None = None) -> Scores:
    scorer = Scorer(logits.shape[1], "sigmoid", cuts=cuts)
    scorer.add(logits, labels)
    return scorer.finish(World())


def held_out_f1(logits: np.ndarray, labels: np.ndarray, priors: Sequence[float], seed: int) -> list[list[float]]:
    tuning, scoring = np.array_split(np.random.default_rng(seed).permutation(len(logits)), 2)
    own, table = scores_of(logits[tuning], labels[tuning]), ScoreTable(logits[tuning], labels[tuning], [])
    kinds = [np.zeros(logits.shape[1]), np.nan_to_num(own.threshold_logits)]
    for prior in priors:
        tuned = tune(table, own.threshold_logits, own.positives, prior)
        kinds.append(np.nan_to_num(tuned.logits, nan=tuned.shared))
    summaries = (scores_of(logits[scoring], labels[scoring], cuts).summary for cuts in kinds)
    return [[summary["micro_f1"], summary["macro_f1"]] for summary in summaries]


def planted_share(logits: np.ndarray, labels: np.ndarray, seed: int) -> float:
    is_flipped = (np.random.default_rng(seed).random(labels.shape) < _FLIPPED) & (labels >= 0)
    table = ScoreTable(logits, np.where(is_flipped, 1 - labels, labels), [])
    found = suspects(table, np.zeros(labels.shape[1]), _TOP)
    return float(np.mean([is_flipped[one.record, one.class_index] for one in found]))


def main(path: str, *given: str) -> None:
    saved, priors = np.load(path), list(map(float, given)) or [EvaluateConfig.threshold_prior]
    logits, labels = saved["logits"], saved["labels"]
    means = 100 * np.mean([held_out_f1(logits, labels, priors, seed) for seed in range(_ROUNDS)], axis=0)
    for name, (micro, macro) in zip(["0.5", "own", *(f"prior {prior:g}" for prior in priors)], means, strict=True):
        print(f"{name:12}micro F1 {micro:.1f}  macro F1 {macro:.1f}")
    shares = [planted_share(logits, labels, seed) for seed in range(_ROUNDS)]
    print(f"flipped among the first {_TOP} suspects: {np.mean(shares):.0%}, at least {min(shares):.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
