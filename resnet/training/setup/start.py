"""A run starts from its own checkpoint, from pretrained weights or from new ones. Only rank 0 reads any of them."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints import folder
from resnet.checkpoints.file import MODEL, ZERO_SHOT, Checkpoint
from resnet.checkpoints.history import METRICS_FILE
from resnet.comm.runtime import Runtime
from resnet.comm.world import World
from resnet.config.declare import OnResume
from resnet.config.inputs import ML_IMAGES
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts, Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.files import read_json
from resnet.guard import Outputs, keep_copy, refuse_url
from resnet.model.pretrained.fitting import check_network
from resnet.model.variables import Weights
from resnet.parts.heads.kernel import KERNEL, STANDARDISE
from resnet.training.reporting import SETTINGS_FILE, VERSIONS_FILE
from resnet.training.setup import record, resume
from resnet.training.setup.input_cautions import unsuited_view
from resnet.training.setup.resolve import resolve
from resnet.training.setup.weights import first_weights, read_pretrained
from resnet.training.state import TrainState, first_loss_scale

log = logging.getLogger(__name__)
_VIEW = ("image_size", "eval_size", "view", "eval_crop", "interpolation", "eval_flips")


@dataclass(frozen=True)
class Start:
    run: Run
    state: TrainState
    tensors: Weights  # They are named as in a checkpoint.
    resumed: bool
    solves_head: bool = False  # Its tensors are still to be replaced by the closed-form solution.
    # A resumed run records a changed setting only once the change has had an effect.
    record_without_steps: Mapping[str, Any] | None = None
    record_with_steps: Mapping[str, Any] | None = None

    def recorded_settings(self, has_stepped: bool) -> dict[str, Any]:
        """Return what settings.json and checkpoints hold."""
        return dict((self.record_with_steps if has_stepped else self.record_without_steps) or vars(self.run.settings))


def guard_new_run(model_dir: Path, weights: str | None) -> None:
    """A new run's folder may have files of the same names as its own, such as a project's settings.json.

    Only those of an earlier try that saved no checkpoint may be replaced.
    """
    refuse_url(model_dir)
    if ZERO_SHOT in folder.newest_state(model_dir):
        raise UserError(f"{model_dir} holds a model that was made from class names alone; use another --model_dir")
    if not folder.newest(model_dir):
        paths = [model_dir / name for name in (SETTINGS_FILE, METRICS_FILE, VERSIONS_FILE, folder.BEST)]
        inputs = [weights] if weights else []
        cure = "move it away, or use another --model_dir"
        Outputs("train", paths, inputs, looks_like_ours=_is_of_a_run, cure=cure).guard()
        # This may be all that is left of a finished run. A job that was killed early has one too, and must go on.
        for path in paths if (model_dir / folder.BEST).exists() else ():
            keep_copy(path)


def _is_of_a_run(path: Path) -> bool:
    if path.name == VERSIONS_FILE:  # This file is written first.
        return "after_step" in read_json(path)[0]
    return {"data_dir", "model_dir", "max_iter"} <= set(read_json(path.with_name(SETTINGS_FILE)))


def find_start(
    asked: TrainConfig, data: DataFacts, ranks: int, runtime: Runtime, label_counts: Callable[[float], np.ndarray]
) -> Start:
    given = asked  # The copies below name every setting.
    if checkpoint := folder.read_newest(asked.model_dir):
        check_network(checkpoint, asked.model_dir)
        checkpoint = resume.upgrade(checkpoint, Path(asked.model_dir))
        data = dataclasses.replace(data, conversion=resume.kept_conversion(asked, data.conversion, checkpoint))
        saved = checkpoint.state["settings"]
        if asked.pretrain_ckpt:  # The run has what it took from those weights, which may be gone by now.
            asked = _with_view_of(checkpoint.spec, asked, ML_IMAGES)  # `resolve` keeps the settings of ML_IMAGES.
        if asked.recompute_bn is None:
            asked = dataclasses.replace(asked, recompute_bn=saved["recompute_bn"])
        run = resolve(asked, data, ranks, runtime, checkpoint.spec, saved, label_counts)
        return _resumed(given, run, ranks, checkpoint)
    if any(Path(asked.model_dir).glob("*.ckpt*.index")) and not asked.pretrain_ckpt:
        raise UserError(
            f"{asked.model_dir} holds TensorFlow 1 checkpoints, which cannot be resumed; "
            f"start from their weights with --pretrain_ckpt={asked.model_dir}, or use another --model_dir"
        )
    pretrained = read_pretrained(asked, data)
    if pretrained and pretrained.is_ours:
        asked = _with_view_of(pretrained.spec, asked, unsuited_view(pretrained.spec, data))
    run = resolve(asked, data, ranks, runtime, pretrained.spec if pretrained else None, label_counts=label_counts)
    weights, theirs = first_weights(asked, run, pretrained, label_counts), pretrained.weights if pretrained else {}
    tensors = {MODEL + name: value for name, value in weights.items()}
    solves_head = run.spec.head == KERNEL and weights[f"{STANDARDISE}/bias"] is not theirs.get(f"{STANDARDISE}/bias")
    state = TrainState(loss_scale=first_loss_scale(run.settings.precision), validation=data.validation)
    return Start(run, state, tensors, False, solves_head)


def _with_view_of(spec: ModelSpec, asked: TrainConfig, skipped: Collection[str] = ()) -> TrainConfig:
    """Take the model's size and view, except where a flag gives them."""
    names = [name for name in _VIEW if name not in asked.named and getattr(spec, name) != getattr(asked, name)]
    names = [name for name in names if name not in skipped]
    taken = {name: getattr(spec, name) for name in names if name != "eval_size" or "image_size" not in asked.named}
    if taken:
        log.info("Taking %s from the checkpoint", " ".join(f"--{name}={value}" for name, value in taken.items()))
    return dataclasses.replace(asked, **taken)


def broadcast_start(world: World, start: Start | None) -> Start:
    """Every rank must call this, and gets the start that rank 0 gives."""
    outline = None
    if start is not None:
        outline = dataclasses.replace(start, tensors={}), {k: (v.shape, v.dtype) for k, v in start.tensors.items()}
    outline = world.broadcast(outline)
    assert outline is not None
    bare, shapes = outline
    tensors = {}
    for name, (shape, dtype) in shapes.items():
        tensors[name] = np.require(start.tensors[name], requirements=["C", "W"]) if start else np.empty(shape, dtype)
        world.broadcast_array(tensors[name])
    return dataclasses.replace(bare, tensors=tensors)


def _resumed(asked: TrainConfig, run: Run, ranks: int, checkpoint: Checkpoint) -> Start:
    changes, state = resume.changed_settings(checkpoint, run), TrainState.from_saved(checkpoint.state)
    resume.check_same_run(changes, checkpoint, run)
    if asked.check_only:  # One process checks for many ranks, so it cannot judge their batch.
        return Start(run, state, {}, resumed=True)
    if checkpoint.step:  # A run with a solved head may have taken no step yet.
        resume.check_global_batch(changes, asked, ranks)
    without_steps, with_steps = record.apply_changes(changes, asked, run, checkpoint, state)
    log.info("Resuming from step %d", checkpoint.step)
    for change in sorted(changes.values()):
        if change.rule != OnResume.IGNORE and change.name not in record.OF_FIRST_WEIGHTS:
            log.info("Changed since the checkpoint: %s", change)
    if "precision" in changes or run.settings.cache_features:
        state.loss_scale, state.steps_at_scale = first_loss_scale(run.settings.precision), 0
    return Start(
        run,
        state,
        dict(checkpoint.tensors),
        resumed=True,
        record_without_steps=without_steps,
        record_with_steps=with_steps,
    )
