"""Predictions and features as they are written."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from resnet.inference.listing import Entry
from resnet.inference.outputs import encode, one_line
from resnet.inference.selection import Prediction, Selector
from resnet.records.text import write_rows

ARRAYS = ("npy", "npz")


@dataclass(frozen=True)
class Format:
    kind: str
    selector: Selector | None = None  # It is None when features are written.
    flags_unfamiliar: bool = False

    @property
    def header(self) -> bytes:
        more = b",unfamiliar,unfamiliar_score" * self.flags_unfamiliar
        return b"path,rank,index,name,score%b\r\n" % more if self.kind == "csv" else b""

    def rows(
        self, entries: Sequence[Entry], features: np.ndarray, logits: np.ndarray, unfamiliar: Sequence[float | None]
    ) -> bytes:
        if self.kind in ARRAYS:
            return features.astype("<f4", copy=False).tobytes()
        if self.selector:
            labelled = zip(entries, self.selector.predictions(logits, unfamiliar), strict=True)
            return encode("".join(_PREDICTIONS[self.kind](entry.name, labels) for entry, labels in labelled))
        rows = zip(entries, features, strict=True)
        return encode("".join(_feature_line(*row, with_label=self.kind == "original") for row in rows))


def _as_text(path: str, labels: Prediction) -> str:
    cells = [one_line(path), *(f"{one_line(label.name)}: {label.score:.4f}" for label in labels)]
    mark = [f"[unfamiliar: {labels.unfamiliar_score:.2f}]"] if labels.unfamiliar else []
    return "\t".join(cells + mark) + "\n"


def _as_json(path: str, labels: Prediction) -> str:
    predictions = [{"index": label.index, "name": label.name, "score": label.score} for label in labels]
    flag = {"unfamiliar": labels.unfamiliar, "unfamiliar_score": labels.unfamiliar_score}
    line = {"path": path, "predictions": predictions} | ({"answers": labels.answers} if labels.answers else {})
    return json.dumps(line | ({} if labels.unfamiliar is None else flag)) + "\n"


def _as_csv(path: str, labels: Prediction) -> str:
    rows: list[tuple[object, ...]] = [
        (path, rank, label.index, label.name, label.score) for rank, label in enumerate(labels, start=1)
    ]
    flag = () if labels.unfamiliar is None else (str(labels.unfamiliar).lower(), labels.unfamiliar_score)
    text = io.StringIO()
    write_rows(text, ((*row, *flag) for row in rows or [(path, "", "", "", "")]))
    return text.getvalue()


def _as_original(path: str, labels: Prediction) -> str:
    lines = [f"{label.index} {one_line(label.name)}: {label.score:.3f}\n" for label in labels]
    return "".join([f"+++ the predictions of {one_line(path)} is:\n", *lines])


_PREDICTIONS: dict[str, Callable[[str, Prediction], str]] = {
    "text": _as_text,
    "jsonl": _as_json,
    "csv": _as_csv,
    "original": _as_original,
}


def _feature_line(entry: Entry, features: np.ndarray, with_label: bool) -> str:
    label = [entry.label.replace("\t", " ")] if with_label else []
    numbers = " ".join([f"{value:.9g}" for value in features.tolist()])  # Nine digits restore a float32 exactly.
    return "\t".join([*map(one_line, [entry.name, *label]), numbers]) + "\n"
