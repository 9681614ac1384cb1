"""Decide what changed settings mean for a resumed run's records and its best score.

A new value is recorded only once it has had an effect, and then with the old one.
"""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from resnet.checkpoints.file import MEASURED, Checkpoint
from resnet.checkpoints.history import CHANGES
from resnet.config.declare import OnResume, declarations
from resnet.config.resolved import ResolvedSettings, Run
from resnet.config.train import OutputSettings, RuntimeSettings, TrainConfig
from resnet.errors import UserError
from resnet.training.setup.resume import Changes
from resnet.training.state import TrainState

log = logging.getLogger(__name__)
# These act only before a run's first step.
OF_FIRST_WEIGHTS = (
    *("pretrain_ckpt", "checkpoint", "second_backbone", "restore"),
    *("head_bias", "zero_init_residual", "prototypes", "name_prior", "max_names"),
)
# With another value of one of these, the same weights get another validation score.
_OF_SCORES = {
    *("eval_size", "eval_crop", "eval_flips", "interpolation", "precision"),
    *("mask_thres", "label_kind", "minus_one", "unlisted"),
}
# These change where files are, how a run is watched or how fast it goes.
_INCIDENTAL = {
    *declarations(OutputSettings).keys() - {"early_stopping"},
    *declarations(RuntimeSettings).keys() - {"precision", "compression"},
    *("data_dir", "max_bad_records", "max_rejects", "num_preprocess_threads"),
}
# The same command may have other values of these on other ranks, or in another job's copy of the code.
_BY_CIRCUMSTANCE = {"batch_size", "plugins"}
_OTHER_RECORDS = "the validation records"


def apply_changes(
    changes: Changes, asked: TrainConfig, run: Run, checkpoint: Checkpoint, state: TrainState
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Update `state`, and return the settings to record before this command's first step, and after it."""
    saved, validation = checkpoint.state["settings"], run.data.validation
    for name in changes.keys() & OF_FIRST_WEIGHTS:
        # A job may stage the same weights in another folder.
        if name in asked.named and Path(str(changes[name].before)).name != Path(str(changes[name].now)).name:
            log.warning("WARNING: the run began with --%s=%s, and keeps to that", name, changes[name].before)
    rescoring = [str(change) for name, change in changes.items() if name in _OF_SCORES]
    # Without a stored fingerprint, only a changed limit shows that the records differ.
    if validation and (validation != state.validation if state.validation else "max_val_records" in changes):
        rescoring.append(_OTHER_RECORDS)
    is_scored = not validation or state.evaluated_step == state.step
    acting = set() if is_scored else {*_OF_SCORES, "max_val_records"}
    if not checkpoint.group(MEASURED):
        acting.add("recompute_bn")
    if not (0 <= saved["max_iter"] <= state.step or state.has_stalled_for(saved["early_stopping"])):
        lengths = (name for name, change in changes.items() if change.rule == OnResume.KEEP_STEPS)
        acting |= {"early_stopping", *lengths}  # They may end the run here.
    is_last = run.is_last(state.step)
    if is_last or (state.has_stalled_for(run.settings.early_stopping) and not rescoring):
        allowed = {*acting, *_INCIDENTAL, *_BY_CIRCUMSTANCE, *OF_FIRST_WEIGHTS, "max_val_records"}
        idle = [str(change) for name, change in changes.items() if name not in allowed and name in asked.named]
        _refuse(idle + [_OTHER_RECORDS] * (is_scored and _OTHER_RECORDS in rescoring), asked, state.step)
    if rescoring and validation and state.best_step >= 0 and not (is_last and is_scored):
        _restart_best(rescoring, state)
    state.validation = validation or state.validation
    return _recorded(run.settings, changes, acting, checkpoint), _recorded(run.settings, changes, changes, checkpoint)


def _refuse(idle: list[str], asked: TrainConfig, step: int) -> None:
    """A run with no step left would seem to have been trained or scored with them."""
    if idle:
        raise UserError(
            f"the run in {asked.model_dir} has ended at step {step}, so it is too late to change {', '.join(idle)}; "
            "undo that, make the run longer, or use another --model_dir (`resnet evaluate` scores it in other ways)"
        )


def _restart_best(reasons: list[str], state: TrainState) -> None:
    log.warning(
        "WARNING: this changes %s, so new validation scores do not compare with earlier ones; "
        "the best checkpoint so far (%.4f, at step %d) is kept, and the search for the best starts anew",
        *(", ".join(reasons), state.best_score, state.best_step),
    )
    state.best_step, state.best_score, state.scored_since = -1, -1.0, state.evaluated_step + 1


def _recorded(
    settings: ResolvedSettings, changes: Changes, acting: Collection[str], checkpoint: Checkpoint
) -> dict[str, Any]:
    """The checkpoint's value stays for each change that is not `acting`, and each that is gets a note."""
    changed = sorted(change for name, change in changes.items() if name not in _INCIDENTAL)
    kept = {name: before for name, before, *_ in changed if name not in acting or name in OF_FIRST_WEIGHTS}
    notes = [f"{change} after step {checkpoint.step}" for change in changed if change.name not in kept]
    history = "; ".join(filter(None, [checkpoint.state["settings"].get(CHANGES), *notes]))
    return {**vars(settings), **kept, **({CHANGES: history} if history else {})}
