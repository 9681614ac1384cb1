"""How many planted label mistakes `resnet review` puts first, beside cleanlab's rankings of the same scores.

usage: python benchmarks/review.py MODEL_DIR|FEATURES.npz [DRAWS]

Each draw takes 600 pictures, adds 30 false labels, removes 30 true ones, and counts those in the first 60 rows.
A false label's class is drawn evenly, or else as often as the class occurs. cleanlab must be installed.
The file has `pooled`, which is [pictures, mirror images, channels], and `labels`, which is [pictures, classes].
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import ModelSpec
from resnet.config.review import ReviewConfig
from resnet.evaluation.activation import to_probability
from resnet.evaluation.cache.labels import SparseLabels
from resnet.review.neighbours import Neighbours
from resnet.review.subject import frozen_run, open_subject
from resnet.review.suspects import doubted_labels, left_out_spec
from resnet.training.solving import left_out_logits

_PICTURES, _PLANTED = 600, 30


class Data(NamedTuple):
    pooled: np.ndarray
    labels: np.ndarray
    texts: np.ndarray | None


def load(source: str) -> Data:
    """A run's training and validation pictures, one of each set of copies or group."""
    if source.endswith(".npz"):
        saved = np.load(source)
        return Data(saved["pooled"], saved["labels"], saved.get("texts"))
    subject = open_subject(ReviewConfig(model_dir=source), frozen_run(source), World())
    labelled = subject.labelled(World())
    assert labelled is not None
    rows = np.unique(labelled.rows["unit"], return_index=True)[1]
    labels = (labelled.labels[rows].dense() >= subject.positive_from).astype(np.float32)
    return Data(labelled.pooled[rows], labels, subject.texts(labelled.labels))


def found_by_each(data: Data, by_frequency: bool, seed: int) -> dict[str, list[int]]:
    from cleanlab.multilabel_classification import filter as issues
    from cleanlab.multilabel_classification import rank

    random = np.random.default_rng(seed)
    rows = random.choice(len(data.labels), _PICTURES, replace=False)
    occurs = data.labels[rows].any(axis=0)
    given, texts = data.labels[rows][:, occurs].copy(), None if data.texts is None else data.texts[occurs]
    chances = ((1.0 - given) * (given.mean(axis=0) if by_frequency else 1)).astype(float).ravel()
    false = random.choice(given.size, _PLANTED, replace=False, p=chances / chances.sum())
    missing = random.choice(np.flatnonzero(given), _PLANTED, replace=False)
    given.flat[false], given.flat[missing] = 1, 0

    labels, classes = SparseLabels.from_dense(given), given.shape[1]
    spec = left_out_spec(ModelSpec(class_num=classes), _PICTURES, is_single_label=False)
    blocks = list(left_out_logits(data.pooled[rows], labels, spec, PRESENT_FROM, None, texts))
    doubts = doubted_labels(blocks, Neighbours(data.pooled[rows], labels, PRESENT_FROM, np.arange(_PICTURES)), 500)
    ours = [each.picture * classes + each.class_index for each in doubts]
    scores, lists = np.empty(given.shape), [np.flatnonzero(row).tolist() for row in given]
    for block in blocks:
        scores[np.ix_(block.pictures, block.classes)] = to_probability(block.logits)
    quality = rank.get_label_quality_scores_per_class(lists, scores)
    is_issue = issues.find_multilabel_issues_per_class(lists, scores, n_jobs=1)
    rankings: dict[str, tuple[Sequence[int] | np.ndarray, int]] = {
        "review, labels": (ours, 1),
        "cleanlab, labels by quality": (np.argsort(quality, axis=None), 1),
        "cleanlab, its issues first": (np.argsort(quality - is_issue, axis=None), 1),
        # Here a mistake counts as found if its picture is among the first 60, whichever label is suspected.
        "review, pictures": (list(dict.fromkeys(cell // classes for cell in ours)), classes),
        "cleanlab, pictures": (np.argsort(rank.get_label_quality_scores(lists, scores)), classes),
    }
    return {
        name: [int(np.isin(planted // cells, order[: 2 * _PLANTED]).sum()) for planted in (false, missing)]
        for name, (order, cells) in rankings.items()
    }


def main(source: str, draws: str = "10") -> None:
    data = load(source)
    for by_frequency in (False, True):
        print("False labels of", "classes by their frequency" if by_frequency else "all classes alike")
        results = [found_by_each(data, by_frequency, seed) for seed in range(int(draws))]
        for name in results[0]:
            false, missing = np.transpose([each[name] for each in results])
            error = np.std(false + missing) / np.sqrt(max(len(results) - 1, 1))
            both = f"{np.mean(false + missing):4.1f} +- {error:.1f}"
            print(f"  {name:30}false {false.mean():4.1f}  missing {missing.mean():4.1f}  both {both}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
