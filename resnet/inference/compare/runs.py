"""What a comparison reads of one run."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.checkpoints.history import CHANGES, METRICS_FILE, History, read_history
from resnet.config.declare import declarations
from resnet.config.fit import STEP_FLAGS
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.files import read_json
from resnet.inference.scoring import saved_settings

log = logging.getLogger(__name__)
FIGURES = ("mAP", "top1", "micro_f1", "macro_f1")


@dataclass(frozen=True)
class Run:
    name: str
    settings: dict[str, Any]
    history: History
    scores: dict[str, float]  # such as "val/mAP"


def read_run(name: str, checkpoint: str) -> Run | None:
    folder = Path(name).expanduser()
    if not os.path.exists(folder):  # noqa: PTH110 (false, not an error, for any odd path)
        raise UserError(f"{name} does not exist; give the --model_dir of each run")
    if not folder.is_dir() or not (saved := saved_settings(name)):
        log.warning("WARNING: leaving out %s, which is no run's folder", name)
        return None
    history = read_history(folder / METRICS_FILE)
    # A release that lacked a setting behaved as its default does.
    settings = {key: each.default for key, each in declarations(TrainConfig).items()} | saved
    settings.setdefault(CHANGES, None)
    if settings["max_iter"] == 0:
        settings |= dict.fromkeys({*STEP_FLAGS, "batch_size", "global_batch_size", "test_interval"} - {"max_iter"})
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
    return Run(name, settings, history, scores | _test_scores(folder, step))


def _test_scores(folder: Path, step: int | None) -> dict[str, float]:
    for path in (folder / "evaluation/test/metrics.json", folder / "evaluation/metrics.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if (found := read_json(path))["split"] == "test":
                if step not in (None, found["step"]):
                    log.warning("WARNING: %s is of step %s, but the validation score of %d", path, found["step"], step)
                return {f"test/{figure}": float(found[figure]) for figure in FIGURES if figure in found}
    return {}
