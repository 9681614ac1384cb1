"""How many labels the order of `resnet review --unlabelled` saves against a random order.

usage: python benchmarks/labelling.py MODEL_DIR|FEATURES.npz [DRAWS [ROUNDS]]

Each draw holds out a third of the labelled pictures for scoring, and begins with the labels of 100 others. Each round
solves the head, and reveals the labels of 100 more. The saving compares the pictures that both orders need for one mAP.
"""

import sys

import numpy as np
from review import Data, load

from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import ModelSpec
from resnet.evaluation import Scorer
from resnet.evaluation.activation import probabilities
from resnet.evaluation.cache.labels import SparseLabels
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.variables import variable_shapes
from resnet.review.choosing import choose, doubt_of
from resnet.review.suspects import left_out_spec
from resnet.training.solving import solve_head

_STEP, _BATCH = 100, 256


def logits_of(data: Data, known: np.ndarray, rows: np.ndarray) -> np.ndarray:
    # Only the head runs, so any backbone with as many channels will do.
    blank = ModelSpec(architecture="v1.5", depth=18, width=data.pooled.shape[-1] // 16, class_num=data.labels.shape[1])
    spec = left_out_spec(blank, len(known), is_single_label=False)
    labels = SparseLabels.from_dense(data.labels[known])
    weights = {name: np.zeros(shape, np.float32) for name, shape in variable_shapes(spec).items()}
    weights |= solve_head(data.pooled[known], labels, spec, PRESENT_FROM, texts=data.texts)
    means, maxima = np.split(data.pooled[rows], 2, axis=-1)
    maps = np.stack([maxima, 2 * means - maxima], axis=2)[:, :, None]  # These have that mean and that maximum.
    head = Network(spec, weights, Backend(head_only=True))
    return np.concatenate([head.infer(maps[start : start + _BATCH])[1] for start in range(0, len(maps), _BATCH)])


def mean_average_precision(logits: np.ndarray, labels: np.ndarray) -> float:
    scorer = Scorer(labels.shape[1], "sigmoid")
    scorer.add(logits, labels)
    return float(100 * scorer.finish(World()).summary["mAP"])


def curves(data: Data, counts: np.ndarray, random_counts: np.ndarray, seed: int) -> tuple[list[float], list[float]]:
    """The mAP at each count of labelled pictures, in the chosen order and in a random one."""
    held_out, pool = np.split(np.random.default_rng(seed).permutation(len(data.labels)), [len(data.labels) // 3])
    truth, known, chosen = data.labels[held_out], pool[:_STEP], []
    for count in counts:
        rest = np.setdiff1d(pool, known)
        scored, guessed = np.split(logits_of(data, known, np.r_[held_out, rest]), [len(held_out)])
        chosen.append(mean_average_precision(scored, truth))
        if count < counts[-1]:
            doubt = doubt_of(probabilities(guessed, "sigmoid"), data.labels[known].sum(axis=0))
            known = np.r_[known, rest[choose(data.pooled[known], data.pooled[rest], doubt, _STEP)]]
    return chosen, [mean_average_precision(logits_of(data, pool[:count], held_out), truth) for count in random_counts]


def main(source: str, draws: str = "5", rounds: str = "5") -> None:
    data, counts = load(source), _STEP * np.arange(1, int(rounds) + 2)
    random_counts = np.unique(np.r_[counts, counts[-1] * np.array([5, 6, 8]) // 4].clip(max=len(data.labels) * 2 // 3))
    chosen, random = map(
        np.array, zip(*(curves(data, counts, random_counts, n) for n in range(int(draws))), strict=True)
    )

    def saving(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Beyond the random order's last count, it is too low."""
        return np.asarray(1 - counts / np.interp(own, np.maximum.accumulate(others), random_counts))

    overall, each = saving(chosen.mean(axis=0), random.mean(axis=0)), np.array(list(map(saving, chosen, random)))
    print("labelled  mAP chosen  mAP random  saved  (least and most of a draw)")
    for row, count in list(enumerate(counts))[1:]:
        scores = f"{chosen[:, row].mean():10.1f}  {random[:, row].mean():10.1f}"
        print(f"{count:8}  {scores}  {overall[row]:5.0%}  ({each[:, row].min():.0%} to {each[:, row].max():.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
