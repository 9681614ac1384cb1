"""Which classes to name for an image: the top k, those past a threshold, or both."""

import itertools
import json
import logging
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from resnet.errors import UserError, suggestion
from resnet.evaluation.activation import probabilities, ranking_scores, to_log_odds, to_probability
from resnet.files import read_json
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained
from resnet.model.unfamiliar import LIMIT

log = logging.getLogger(__name__)
DEFAULT_TOP_K, _MOST_EXPLAINED = 5, 12
THRESHOLDS_FILE = "thresholds.json"
_FORMAT, _VERSION = "resnet-horovod-thresholds", 1
Thresholds = str | os.PathLike[str] | Mapping[str, float] | None  # This is a file, or a score for each class's name.


@dataclass(frozen=True)
class Label:
    index: int
    name: str
    score: float


class Prediction(list[Label]):
    """A picture's labels, best first."""

    def __init__(self, labels: Iterable[Label], answers: dict[str, str], unfamiliar_score: float | None) -> None:
        super().__init__(labels)
        self.answers = answers  # Each question has its best answer, whatever the thresholds are.
        self.unfamiliar_score = unfamiliar_score  # It is None if the model cannot flag pictures.
        self.unfamiliar = None if unfamiliar_score is None else not unfamiliar_score <= LIMIT

    def __repr__(self) -> str:
        return super().__repr__() + (f" (unfamiliar: {self.unfamiliar_score:.2f})" if self.unfamiliar else "")


class Selector:
    """Ranks and compares logits, since the scores of a sure model all round to 1."""

    def __init__(self, model: Pretrained, top_k: int | None, threshold: float | None, thresholds: Thresholds) -> None:
        self._names, self._activation, self._top_k = class_names(model.spec), model.spec.activation, top_k
        self._questions = {each: each.answers(self._names) for each in model.spec.questions}
        self._cuts = None if threshold is None else to_log_odds(threshold)
        if thresholds:
            self._cuts = cuts_of(thresholds, model, threshold)

    def facts(self) -> dict[str, object]:
        """What decides the labels. Saved journals are named after these keys and values."""
        return {"_names": self._names, "_activation": self._activation, "_top_k": self._top_k, "_cuts": self._cuts}

    def labels(self, logits: np.ndarray) -> list[list[Label]]:
        """Return the labels of each image in a batch, best first."""
        odds = ranking_scores(logits, self._activation)
        is_kept = np.ones(odds.shape, bool) if self._cuts is None else odds >= self._cuts
        top_k = self._top_k or (DEFAULT_TOP_K if self._cuts is None else None)
        if top_k and top_k < odds.shape[1]:  # Sorting thousands of classes would take longer than a small network.
            is_kept &= ~(odds < np.partition(np.where(is_kept, odds, -np.inf), -top_k)[:, -top_k, None])  # NaN shows.
        rows, classes = np.divmod(np.flatnonzero(is_kept), odds.shape[1])
        classes = classes[np.lexsort((-odds[rows, classes], rows))]  # Of equal scores, the lower class comes first.
        indices, scores = classes.tolist(), to_probability(odds[rows, classes]).tolist()
        found = [Label(index, self._names[index], score) for index, score in zip(indices, scores, strict=True)]
        edges = rows.searchsorted(np.arange(len(odds) + 1)).tolist()
        return [found[start:stop][:top_k] for start, stop in itertools.pairwise(edges)]

    def predictions(self, logits: np.ndarray, unfamiliar_scores: Iterable[float | None]) -> list[Prediction]:
        answers = (
            {each.name: names[row[list(each.classes)].argmax()] for each, names in self._questions.items()}
            for row in logits
        )
        return list(map(Prediction, self.labels(logits), answers, unfamiliar_scores))


class ExplainedSelector(Selector):
    """The classes that are named; else those that are predicted; else the best one."""

    def __init__(
        self,
        model: Pretrained,
        top_k: int | None,
        threshold: float | None,
        thresholds: Thresholds,
        classes: str | Sequence[str | int] | None,
    ) -> None:
        is_open = threshold is None and not (top_k or thresholds)
        super().__init__(model, top_k or _MOST_EXPLAINED, 0.5 if is_open else threshold, thresholds)
        if isinstance(classes, str):  # A name may hold a comma.
            classes = [classes] if classes in self._names else [name.strip() for name in classes.split(",")]
        self._named = [index_of(each, self._names) for each in classes or ()]

    def of_image(self, logits: np.ndarray) -> list[Label]:
        scores = probabilities(logits[None], self._activation)[0]
        chosen = self._named or [label.index for label in self.labels(logits[None])[0]] or [int(logits.argmax())]
        return [Label(index, self._names[index], float(scores[index])) for index in chosen]


def index_of(name: str | int, names: Sequence[str]) -> int:
    """Take a class's name or its number."""
    if name in names:
        return names.index(name)
    if str(name).isdecimal() and len(str(name)) < 10 and int(name) < len(names):
        return int(name)
    raise UserError(f"the model has no class {name!r}{suggestion(str(name), names) or '; check the name'}")


def cuts_of(thresholds: Thresholds, model: Pretrained, untuned: float | None = None) -> np.ndarray:
    """Return each class's threshold as a logit. One that a mapping leaves out gets `untuned`, or else 0.5."""
    if not isinstance(thresholds, Mapping):
        return read_thresholds(Path(thresholds or ""), model, untuned)
    names = class_names(model.spec)
    scores, places = np.full(len(names), 0.5 if untuned is None else untuned), dict(zip(names, itertools.count()))
    for name, value in thresholds.items():
        if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
            raise UserError(f"the threshold of {name!r} is {value!r}; use a number from 0 to 1")
        scores[places[name] if name in places else index_of(name, names)] = value
    return to_log_odds(scores)


def thresholds_as_json(
    thresholds: np.ndarray,
    model: Pretrained,
    logits: np.ndarray | None = None,
    problems: Mapping[int, str] | None = None,
    **about: object,
) -> str:
    """`problems` has each class with a target, and says why that may not hold."""
    columns = {"threshold": thresholds} | ({} if logits is None else {"logit": logits})
    classes: list[dict[str, object]] = [
        {"name": name} | {key: None if np.isnan(each[index]) else float(each[index]) for key, each in columns.items()}
        for index, name in enumerate(class_names(model.spec))
    ]
    for index, problem in (problems or {}).items():
        classes[index] |= {"meets_target": not problem} | ({"problem": problem} if problem else {})
    header = {"format": _FORMAT, "version": _VERSION, "activation": model.spec.activation, "step": model.step}
    return json.dumps(header | {"model": model.digest} | about | {"classes": classes}, indent=1) + "\n"


def thresholds_file(path: Path) -> Path:
    """--thresholds may name the folder of an evaluation."""
    return path / THRESHOLDS_FILE if path.is_dir() else path


def read_thresholds(path: Path, model: Pretrained, untuned: float | None = None) -> np.ndarray:
    """Return logits. A class that had no positives to tune on gets the score `untuned`, or else the shared logit."""
    cure = "give the thresholds.json that `resnet evaluate` wrote for this model"
    try:
        saved = read_json(thresholds_file(path))
        if (saved["format"], saved["version"]) != (_FORMAT, _VERSION):
            raise UserError(f"{path} is {saved['format']!r}, version {saved['version']!r}; {cure}")
        names, activation, step = [entry["name"] for entry in saved["classes"]], saved["activation"], saved["step"]
        values = [entry["threshold"] for entry in saved["classes"]]
        logits = np.array([entry.get("logit") for entry in saved["classes"]], np.float64).reshape(len(values))
        shared = float(saved.get("shared_logit", 0))  # A logit of 0 is a score of 0.5.
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); {cure}") from None
    except (ValueError, KeyError, TypeError, OverflowError):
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
    elif saved.get("model") and model.digest and saved["model"] != model.digest:
        log.warning("WARNING: %s was tuned for another model; %s", path, cure)
    if untuned is None:
        untuned = float(to_probability(np.array(shared)))
        logits[[value is None for value in values]] = shared
    thresholds = np.array([untuned if value is None else value for value in values], np.float64)
    return _as_logits(thresholds, logits, path, model)


def _as_logits(thresholds: np.ndarray, logits: np.ndarray, path: Path, model: Pretrained) -> np.ndarray:
    """A saved logit only adds digits to its threshold. Older files have none, and people edit thresholds."""
    has_logit = ~np.isnan(logits)
    rounded = to_probability(np.nan_to_num(logits))
    agrees = has_logit & np.isclose(rounded, thresholds, rtol=1e-12, atol=0)
    warnings = {
        "differs from its logit, which is ignored; edit both, or delete the logit": has_logit & ~agrees,
        "is 1 and has no logit, so every score that rounds to 1 passes; evaluate again": ~has_logit & (thresholds == 1),
    }
    for warning, applies in warnings.items():
        if applies.any():
            first, more = class_names(model.spec)[applies.argmax()], applies.sum() - 1
            log.warning("%s: the threshold of %r%s %s", path, first, f" (and {more} more)" if more else "", warning)
    return np.where(agrees, logits, to_log_odds(thresholds))
