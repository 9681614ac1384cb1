"""The files of an evaluation. Each names its split and its checkpoint."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resnet.evaluation import Scores
from resnet.evaluation.activation import to_probability
from resnet.evaluation.disagreements import Suspect
from resnet.evaluation.intervals import Jackknife
from resnet.evaluation.table import ScoreTable
from resnet.files import atomic_writer, write_atomically
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained
from resnet.records.text import write_table

log = logging.getLogger(__name__)
SCORE_FILES = ("scores.csv", "scores.npz")
JACKKNIFE_FILE = "jackknife.json"
INTERVALS = ("AP_low", "AP_high", "precision_low", "precision_high", "recall_low", "recall_high")
_MOST_SCORES_UNASKED = 5 * 10**6


class ClassRow(NamedTuple):
    """Precision, recall and F1 are at the cuts that the Scorer had."""

    number: int
    name: str
    positives: int
    ap: float
    precision: float
    recall: float
    f1: float
    best_f1: float
    logit: float  # This is the threshold as a logit.
    auc: float
    intervals: Sequence[float] = (math.nan,) * 6  # These are the INTERVALS.

    def shown(self, missing: str) -> list[str]:
        """AP, AUC, precision, recall, F1 and the threshold. One that would show as 0 or 1 is given as its logit."""
        figures = (self.ap, self.auc, self.precision, self.recall, self.f1, score_of(self.logit))
        cells = [missing if math.isnan(value) else f"{value:.3f}" for value in figures]
        return [*cells[:-1], f"logit {self.logit:.4g}"] if cells[-1] in ("0.000", "1.000") else cells

    def with_intervals(self) -> list[str]:
        """As `shown`, with the intervals of AP, precision and recall in brackets."""
        cells = self.shown("")
        for place, low, high in zip((0, 2, 3), self.intervals[::2], self.intervals[1::2], strict=True):
            cells[place] += "" if math.isnan(low) else f" ({low:.2f}\N{EN DASH}{high:.2f})"
        return cells

    def as_mapping(self) -> dict[str, Any]:
        """The keys are columns of classes.csv."""
        keys = ("index", "name", "positives", "AP", "precision", "recall", "f1", "best_f1", "threshold", "AUC")
        return dict(zip((*keys, *INTERVALS), (*self[:8], score_of(self.logit), self.auc, *self.intervals), strict=True))


def score_of(logit: float) -> float:
    return math.nan if math.isnan(logit) else float(to_probability(np.array(logit)))


def class_rows(
    scores: Scores, names: Sequence[str], logits: np.ndarray, auc: np.ndarray, intervals: np.ndarray | None = None
) -> list[ClassRow]:
    columns = (scores.average_precision, scores.precision, scores.recall, scores.f1, scores.best_f1, logits, auc)
    ends = np.full((len(names), len(INTERVALS)), np.nan) if intervals is None else intervals
    rows = zip(names, scores.positives.tolist(), *(each.tolist() for each in (*columns, ends)), strict=True)
    return [ClassRow(index, *row) for index, row in enumerate(rows)]


def interval_text(metrics: Mapping[str, Any]) -> str:
    if "mAP_low" not in metrics:
        return ""
    text = (
        f"The 95% interval of mAP on many more such pictures is {metrics['mAP_low']:.3f} to {metrics['mAP_high']:.3f}."
    )
    if metrics["mAP"] > metrics["mAP_high"]:
        text += " It lies below the mAP of these, since a class with few positives gets too high an AP."
    return text


@dataclass(frozen=True)
class Results:
    folder: Path
    model: Pretrained
    split: str
    table: ScoreTable

    def write_metrics(self, metrics: Mapping[str, Any]) -> str:
        write_atomically(self.folder / "metrics.json", json.dumps(metrics, indent=2) + "\n")
        return "metrics.json"

    def write_classes(self, rows: Sequence[ClassRow], used: Sequence[float | str]) -> str:
        """`used` has the score at which each class's precision, recall and F1 were counted."""
        cells = ([*row.as_mapping().values(), at] for row, at in zip(rows, used, strict=True))
        return self._write("classes.csv", [*rows[0].as_mapping(), "counted_at"], cells)

    def write_jackknife(self, found: Jackknife | None) -> None:
        """`compare` pairs two runs by this file."""
        write_atomically(self.folder / JACKKNIFE_FILE, json.dumps(found and found.summary()) + "\n")

    def write_suspects(self, suspects: Sequence[Suspect]) -> str:
        names, table = class_names(self.model.spec), self.table
        cells = (
            [
                *(rank, table.names[record], names[index], "present" if is_labelled else "absent"),
                *(score_of(table.scores[record, index]), round(float(margin), 3)),
            ]
            for rank, (record, index, is_labelled, margin, _) in enumerate(suspects, 1)
        )
        return self._write("suspects.csv", ["rank", "image", "class", "label", "score", "margin"], cells)

    def write_scores(self, kind: str | None) -> str | None:
        names, table = class_names(self.model.spec), self.table
        if kind is None and table.scores.size > _MOST_SCORES_UNASKED:
            log.info("There are %s scores; --scores=npz would write them", f"{table.scores.size:,}")
        elif kind == "npz":
            about = {"split": self.split, "step": -1 if self.model.step is None else self.model.step}
            arrays = {"images": table.names, "class_names": names, "logits": table.scores, "labels": table.labels}
            with atomic_writer(self.folder / "scores.npz") as file:
                np.savez(
                    file, allow_pickle=False, **{key: np.asarray(value) for key, value in (arrays | about).items()}
                )
            return "scores.npz"
        elif kind != "none":
            rows = ([table.names[n], *to_probability(table.scores[n]).tolist()] for n in table.readable())
            return self._write("scores.csv", ["image", *names], rows)
        return None

    def _write(self, name: str, header: Sequence[str], rows: Iterator[list[Any]]) -> str:
        about = [self.split, self.model.step]
        cells = ([*("" if cell != cell else cell for cell in row), *about] for row in rows)  # NaN is blank.
        write_table(self.folder / name, [*header, "split", "step"], cells)
        return name
