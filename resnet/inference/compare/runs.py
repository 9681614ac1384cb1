"""What a comparison reads of one run."""

import contextlib
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.checkpoints.history import CHANGES, METRICS_FILE, History, read_history
from resnet.config.declare import declarations
from resnet.config.inputs import ML_IMAGES
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.evaluation.digests import DIGESTS
from resnet.files import read_json
from resnet.inference.report.settings import effective
from resnet.inference.scoring import saved_settings

log = logging.getLogger(__name__)
FIGURES = ("mAP", "top1", "micro_f1", "macro_f1")
SPLITS = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class ScoredSet:
    images: int
    source: str
    fold: int | None
    pictures: str | None  # the digests, which the results of earlier releases lack
    labels: str | None


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    settings: dict[str, Any]
    history: History
    scores: dict[str, float]  # such as "val/mAP"
    sets: dict[str, ScoredSet]  # by split


def read_run(name: str, checkpoint: str) -> Run | None:
    folder = Path(name).expanduser()
    if not os.path.exists(folder):  # noqa: PTH110 (false, not an error, for any odd path)
        raise UserError(f"{name} does not exist; give the --model_dir of each run")
    if not folder.is_dir() or not (saved := saved_settings(name)):
        log.warning("WARNING: leaving out %s, which is no run's folder", name)
        return None
    history = read_history(folder / METRICS_FILE)
    # A release that lacked a setting behaved as its default does.
    settings = {key: each.default for key, each in declarations(TrainConfig).items()} | dict(ML_IMAGES) | saved
    settings.setdefault(CHANGES, None)
    by_step = history.comparable_scores()
    step = (max(by_step, key=by_step.__getitem__) if checkpoint == "best" else max(by_step)) if by_step else None
    scores = {
        f"val/{figure}": value
        for figure in FIGURES
        for at, value in zip(*history.series(f"val/{figure}"), strict=True)
        if at == step
    }
    reached = max((line["step"] for line in (*history.training, *history.validation)), default=0)
    if reached < settings["max_iter"] and not settings["early_stopping"]:
        log.warning("WARNING: %s has made only %d of its %d steps", name, reached, settings["max_iter"])
    sets = {} if step is None else {"val": _validation_set(folder, settings, history, step)}
    if test := _evaluated(folder, "test", checkpoint):
        if step not in (None, test["step"]):
            log.warning("WARNING: %s has test scores of step %s, but validation's of %d", name, test["step"], step)
        scores |= {f"test/{figure}": float(test[figure]) for figure in FIGURES if figure in test}
        sets["test"] = ScoredSet(test.get("images", 0), test.get("records", "?"), None, *map(test.get, DIGESTS))
    return Run(name, dict.fromkeys(settings) | effective(settings), history, scores, sets)


def _validation_set(folder: Path, settings: dict[str, Any], history: History, step: int) -> ScoredSet:
    line = next(line for line in history.validation if line["step"] == step)
    digests = [line.get(key) for key in DIGESTS]
    again = _evaluated(folder, "val")
    if (
        not any(digests)
        and again
        and again["step"] == step
        and math.isclose(again["mAP"], line["val/mAP"], rel_tol=1e-4)
    ):
        digests = [again.get(key) for key in DIGESTS]
    return ScoredSet(line.get("val/images", 0), settings["data_dir"], settings["fold"], *digests)


def _evaluated(folder: Path, split: str, checkpoint: str = "last") -> dict[str, Any]:
    """What `resnet evaluate` wrote, if it has."""
    for below in (f"{split}/checkpoint={checkpoint}", split, ""):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if (found := read_json(folder / "evaluation" / below / "metrics.json"))["split"] == split:
                return {**found, "step": found["step"], "mAP": float(found["mAP"])}
    return {}
