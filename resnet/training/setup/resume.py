"""Check what may change when a run resumes. Each setting declares its own rule, in `on_resume`."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from resnet.checkpoints.file import Checkpoint
from resnet.checkpoints.history import METRICS_FILE, read_history
from resnet.config.declare import OnResume, declarations
from resnet.config.inputs import ML_IMAGES
from resnet.config.labels import ABOVE_ZERO
from resnet.config.pictures import RgbConversion
from resnet.config.resolved import Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError

log = logging.getLogger(__name__)


class Change(NamedTuple):
    name: str
    before: Any
    now: Any
    rule: OnResume

    def __str__(self) -> str:
        before, now = ("nothing" if value == "" else value for value in (self.before, self.now))
        return f"--{self.name} from {before} to {now}"


Changes = Mapping[str, Change]


def upgrade(checkpoint: Checkpoint, model_dir: Path) -> Checkpoint:
    """Fill in the state that earlier releases did not store, so that their runs go on as they began."""
    # A release that lacked a setting behaved as its default does, or as these values do.
    defaults = {name: each.default for name, each in declarations(TrainConfig).items() if each.default is not None}
    former = {**ML_IMAGES, "head": checkpoint.spec.head, "fold": None, "recompute_bn": 0, "counted_from": ABOVE_ZERO}
    settings = defaults | former | {"second_backbone": None} | checkpoint.state["settings"]
    if settings["cache_features"]:  # Such a run computed in float32, whatever its flag said.
        settings["precision"] = "float32"
    state = {**checkpoint.state, "settings": settings}
    if "best_step" not in state:  # The best score was noted only in the metrics.
        for step, score in zip(*read_history(model_dir / METRICS_FILE).series("val/mAP"), strict=True):
            if step <= state.get("evaluated_step", -1) and score > state.get("best_score", -1):
                state |= {"best_step": step, "best_score": score}
    return dataclasses.replace(checkpoint, state=state)


def changed_settings(checkpoint: Checkpoint, run: Run) -> Changes:
    before, now = checkpoint.state["settings"], vars(run.settings)
    return {
        name: Change(name, before[name], now[name], declared.rule.on_resume)
        for name, declared in declarations(TrainConfig).items()
        if name in before and before[name] != now[name]
    }


def check_same_run(changes: Changes, checkpoint: Checkpoint, run: Run) -> None:
    refused = [str(change) for change in changes.values() if change.rule == OnResume.REFUSE]
    if checkpoint.state["data_fingerprint"] != run.data.fingerprint:
        refused.append(f"the data set ({checkpoint.state['data_count']} records before, {run.data.count} others now)")
    elif checkpoint.spec.class_names and checkpoint.spec.class_names != run.data.class_names:
        refused.append("the class names")
    if refused:
        model_dir = run.settings.model_dir
        raise UserError(
            f"cannot resume the run in {model_dir}, since this changes {', '.join(refused)}; undo that, "
            f"or start a new run in another --model_dir, perhaps with --pretrain_ckpt={model_dir}"
        )


def kept_conversion(asked: TrainConfig, found: RgbConversion, checkpoint: Checkpoint) -> RgbConversion:
    """A run sees its pictures to the end as it did at first, whatever a new look at the records finds."""
    saved, given = checkpoint.spec.conversion, asked.conversion
    before = saved.flags() or "each file's own bands and scale"
    if given.contradiction(saved) or (given.ranges and not saved.ranges):
        raise UserError(
            f"cannot resume the run in {asked.model_dir} with {given.flags()}, since it began with {before}; "
            f"undo that, or start a new run in another --model_dir, perhaps with --pretrain_ckpt={asked.model_dir}"
        )
    if found == given.filled_from(saved):  # A flag may confirm what the run began with, for a picture that needs one.
        return found
    if found != saved:
        log.warning("WARNING: the run began with %s, and keeps to that", before)
    return saved


def check_global_batch(changes: Changes, asked: TrainConfig, ranks: int) -> None:
    if not (batch := changes.get("global_batch_size")):
        return
    if asked.global_batch_size is None:
        raise UserError(
            f"resuming with {ranks} rank(s) of batch {asked.batch_size} would change the global batch from "
            f"{batch.before} to {batch.now}; add --global_batch_size={batch.before}"
        )
    lengths = (change for change in changes.values() if change.rule == OnResume.KEEP_STEPS)
    if in_epochs := [change for change in lengths if not isinstance(getattr(asked, change.name), int)]:
        pinned = " ".join(f"--{change.name}={change.before}" for change in in_epochs)
        raise UserError(
            f"another global batch would move the lengths counted in epochs; give them in steps, as {pinned}"
        )
