"""The model folder of a fit. Its top always holds the best run so far, so every other command can read it.

The frozen run trains at the top. If an unfrozen run follows, each of the two also has a folder of its own.
"""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.history import METRICS_FILE
from resnet.checkpoints.lock import write_in
from resnet.config.fit import FitRequest, for_unfrozen_run, keeps_frozen
from resnet.config.inference import EvaluateConfig, ReportConfig
from resnet.errors import UserError
from resnet.evaluation.cache import store
from resnet.files import atomic_writer
from resnet.fitting.choices import RECIPE_FILE, Choices, is_recipe_of_fit, recipe_in
from resnet.inference.places import evaluation_in, report_at
from resnet.splits.seen import SEEN_NAME
from resnet.training.reporting import SETTINGS_FILE, VERSIONS_FILE
from resnet.training.setup.start import guard_new_run

FROZEN, UNFROZEN = "frozen", "unfrozen"


def guard(request: FitRequest) -> None:
    """Refuse now what would otherwise be refused after the training, or be lost."""
    top, overwrite = request.model_dir, request.overwrite
    cure = "move it away, use another --model_dir, or add --overwrite"
    if (top / "evaluation/metrics.json").exists() and not (checkpoints.newest(top) or overwrite):
        raise UserError(f"{top} holds the results of a run whose checkpoint is gone; {cure}")
    guard_new_run(top, request.given.get("pretrain_ckpt"))
    has_begun = checkpoints.newest(top) or (top / store.FOLDER).is_dir()
    if not (has_begun and is_recipe_of_fit(top / RECIPE_FILE)):  # That one is read and resumed, edits and all.
        inputs = [request.recipe] if request.recipe else []
        dataclasses.replace(recipe_in(top), inputs=inputs, overwrite=overwrite, cure=cure).guard()
    scoring: dict[str, Any] = {"model_dir": str(top), "overwrite": overwrite}
    evaluation = evaluation_in(top / "evaluation", EvaluateConfig(**scoring))
    for outputs in (evaluation, report_at(top / "report.html", ReportConfig(**scoring))):
        dataclasses.replace(outputs, cure=cure).guard()


def saved_unfrozen(top: Path, given: Mapping[str, Any]) -> Choices | None:
    has_one = checkpoints.newest(top) and (top / UNFROZEN / RECIPE_FILE).is_file()
    return Choices.saved_in(top / UNFROZEN, for_unfrozen_run(given)) if has_one and not keeps_frozen(given) else None


def score_of(folder: Path) -> float:
    """Return the validation mAP of a finished run."""
    newest = checkpoints.newest(folder)
    return float((newest and checkpoints.score_of(newest)) or 0)


def copy_run(source: Path, target: Path) -> None:
    """The checkpoint comes last, since it marks the copy as whole."""
    newest = checkpoints.newest(source)
    assert newest is not None

    def copy() -> None:
        target.mkdir(exist_ok=True)
        for name in (RECIPE_FILE, SETTINGS_FILE, VERSIONS_FILE, METRICS_FILE, SEEN_NAME, checkpoints.BEST, newest.name):
            if (source / name).exists():
                with (source / name).open("rb") as old, atomic_writer(target / name) as new:
                    shutil.copyfileobj(old, new)

    write_in(target, copy)


def promote(model_dir: Path, winner: str) -> None:
    """Afterwards the top has the winner's last and best checkpoints alone. Each run keeps its own too."""
    write_in(model_dir, lambda: (model_dir / checkpoints.BEST).unlink(missing_ok=True))
    copy_run(model_dir / winner, model_dir)
    newest = checkpoints.newest(model_dir / winner)
    for path in checkpoints.oldest_first(model_dir):
        if newest and path.name != newest.name:
            write_in(model_dir, path.unlink)
