"""Which classes to name for an image: the top k, those past a threshold, or both."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from resnet.errors import UserError
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained

log = logging.getLogger(__name__)
DEFAULT_TOP_K = 5
UNTUNED_THRESHOLD = 0.5
_FORMAT, _VERSION = "resnet-horovod-thresholds", 1


@dataclass(frozen=True)
class Label:
    index: int
    name: str
    score: float


def select(
    scores: np.ndarray, names: Sequence[str], top_k: int | None, threshold: float | np.ndarray | None
) -> list[Label]:
    """One image's labels, best first."""
    if threshold is None:
        kept, top_k = np.arange(len(scores)), top_k or DEFAULT_TOP_K
    else:
        kept = np.flatnonzero(scores >= threshold)
    best = kept[np.argsort(-scores[kept], kind="stable")[:top_k]]
    return [Label(index, names[index], float(scores[index])) for index in best.tolist()]


def thresholds_as_json(thresholds: np.ndarray, model: Pretrained) -> str:
    classes = [
        {"name": name, "threshold": None if math.isnan(value) else value}
        for name, value in zip(class_names(model.spec), thresholds.tolist(), strict=True)
    ]
    header = {"format": _FORMAT, "version": _VERSION, "activation": model.spec.activation, "step": model.step}
    return json.dumps(header | {"classes": classes}, indent=1) + "\n"


def read_thresholds(path: Path, model: Pretrained, untuned: float | None = None) -> np.ndarray:
    """A class that had no positives to tune on gets the threshold `untuned`."""
    cure = "give the thresholds.json that `resnet evaluate` wrote for this model"
    try:
        saved = json.loads((path / "thresholds.json" if path.is_dir() else path).read_bytes())
        if (saved["format"], saved["version"]) != (_FORMAT, _VERSION):
            raise UserError(f"{path} is {saved['format']!r}, version {saved['version']!r}; {cure}")
        names, activation, step = [entry["name"] for entry in saved["classes"]], saved["activation"], saved["step"]
        values = [entry["threshold"] for entry in saved["classes"]]
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); {cure}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is not a file of thresholds; {cure}") from None

    spec = model.spec
    if (len(names), activation) != (spec.class_num, spec.activation):
        raise UserError(
            f"{path} is for {len(names)} {activation} classes, the model has {spec.class_num} {spec.activation}; {cure}"
        )
    for index, (name, own, value) in enumerate(zip(names, class_names(spec), values, strict=True)):
        if str(index) not in (name, own) and name != own:
            raise UserError(f"class {index} is {name!r} in {path} but {own!r} in the model; {cure}")
        if value is not None and not (type(value) in (int, float) and 0 <= value <= 1):
            raise UserError(f"{path}: the threshold of {name!r} is {value!r}; use a number from 0 to 1")
    if step != model.step:
        log.warning("%s was tuned at step %s, but the model is at step %s; evaluate it again", path, step, model.step)
    untuned = UNTUNED_THRESHOLD if untuned is None else untuned
    return np.array([untuned if value is None else value for value in values], np.float64)
