"""The steps of a fit: build, plan, train, and score."""

import contextlib
import logging
import math
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.folder import newest_state
from resnet.checkpoints.lock import FolderLock
from resnet.clock import elapsed
from resnet.comm.joining import join_watched
from resnet.comm.runtime import Runtime, prepare_tensorflow, start_for_training
from resnet.comm.self_check import Trial
from resnet.comm.signals import catching_signals
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import SharedError, World
from resnet.config.build import BuildSettings
from resnet.config.fit import FitRequest, keeps_frozen
from resnet.config.inference import EvaluateConfig, ReportConfig
from resnet.config.train import TrainConfig
from resnet.fitting import folders
from resnet.fitting.folders import FROZEN, UNFROZEN
from resnet.fitting.stages import DEADLINE, Stage, run_stage
from resnet.fitting.survey import oldest_gpu, step_precision
from resnet.inference.evaluate import evaluate_model
from resnet.inference.scoring import load_model
from resnet.prepare import build, was_built_from
from resnet.training.run import finish
from resnet.training.setup.interrupts import Interrupted, InterruptibleWorld, stop_if_signalled
from resnet.training.setup.plugins import load_parts
from resnet.training.setup.weights import reading_once

if TYPE_CHECKING:
    from resnet.fitting.plan import Planner

log = logging.getLogger(__name__)
_HEAT_MAPS = 4  # They are the only pictures that a second fit must pass through the backbone.
_LONGEST_SECONDS = 6 * 3600  # A build or a scoring pass can be slow without being stuck.


def fit(request: FitRequest) -> str | None:
    """Every rank must call this. It returns why it stopped early, if it did."""
    asked = TrainConfig(**request.given)
    with catching_signals() as signalled, contextlib.ExitStack() as stack:
        world, watchdog = join_watched(stack, asked.stall_timeout, signalled)
        watchdog.enter("fitting", math.inf)  # The steps have limits of their own, and this one hears the heartbeats.
        try:
            with reading_once():
                planner, stopped_by = _prepare(request, asked, world, signalled)
                if stopped_by := stopped_by or _train(request, planner, world, signalled):
                    return stopped_by
        except Interrupted:
            log.info("Stopped by a signal; the same command resumes")
            return "signal"
        if not asked.check_only:
            watchdog.enter("scoring", _LONGEST_SECONDS)
            _score(request, planner.frozen["max_val_records"], world)
    return None


def _prepare(
    request: FitRequest, asked: TrainConfig, world: World, signalled: threading.Event
) -> tuple["Planner", str | None]:
    """Do everything up to the frozen run's features. Also return why it stopped before their end, if it did."""
    with Watchdog(world, asked.stall_timeout) as watchdog, contextlib.ExitStack() as stack:
        world.on_root(lambda: folders.guard(request))
        if lock := world.together(lambda: FolderLock(request.model_dir) if world.is_root else None):
            stack.callback(lock.release)
        if request.build:
            watchdog.enter("building the records", _LONGEST_SECONDS)
            _build(request.build, request.model_dir, InterruptibleWorld(world, signalled))
        watchdog.enter("measuring", _LONGEST_SECONDS)
        runtime = _start_device(request, asked, world)
        world.together(lambda: load_parts(asked))
        from resnet.fitting.plan import Planner

        planner = Planner(request, world, runtime, stack)
        stop_if_signalled(world, signalled)
        if asked.check_only or world.on_root(lambda: checkpoints.newest(request.model_dir)):
            return planner, None
        if stopped_by := planner.compute_features(signalled, watchdog):
            world.on_root(lambda: finish(str(request.model_dir), stopped_by))
            return planner, stopped_by
    stop_if_signalled(world, signalled)
    return planner, None


def _start_device(request: FitRequest, asked: TrainConfig, world: World) -> Runtime:
    """XLA's settings are fixed from here on, so the self-check is of the gradient steps that may come last."""
    prepare_tensorflow(world, asked.device)
    settings = {**request.given, "precision": step_precision(request.given, oldest_gpu(world))}
    if saved := world.on_root(lambda: folders.saved_unfrozen(request.model_dir, request.given)):
        settings = saved.settings
    return start_for_training(world, asked.device, None if asked.check_only else Trial.of(TrainConfig(**settings)))


def _build(settings: BuildSettings, model_dir: Path, world: World) -> None:
    """A run that has begun needs its records as they are."""
    has_begun = world.on_root(lambda: checkpoints.newest(model_dir) is not None)
    is_same = was_built_from(settings, world) if has_begun else None
    if is_same is None:
        log.info("%s", build(settings, world))
    elif not is_same:
        raise SharedError(f"the run in {model_dir} began with other input; use another --model_dir")


def _train(request: FitRequest, planner: "Planner", world: World, signalled: threading.Event) -> str | None:
    top, only_checks = request.model_dir, request.given.get("check_only")
    is_copied = world.on_root(lambda: checkpoints.newest(top / FROZEN))
    # The trainer refuses to go on frozen if the top folder has an unfrozen run.
    is_due = not is_copied or keeps_frozen(request.given)
    if is_due and ((stopped_by := _run(planner.frozen_stage(), top, request.budget, world)) or only_checks):
        return stopped_by
    if not (unfrozen := planner.unfrozen_stage()):
        stop_if_signalled(world, signalled)
        return None
    if not is_copied:
        world.on_root(lambda: folders.copy_run(top, top / FROZEN))
    stop_if_signalled(world, signalled)
    stopped_by = _run(unfrozen, top / UNFROZEN, request.budget, world)
    if stopped_by == DEADLINE:
        log.info("The unfrozen run did not end in time, so the frozen one is kept; the same command goes on")
    elif stopped_by or only_checks:
        return stopped_by
    else:
        world.on_root(lambda: _keep_better(top, is_wanted=not unfrozen.is_optional))
    return None


def _run(stage: Stage, folder: Path, budget: float, world: World) -> str | None:
    """The recipe takes new flags only if a checkpoint has them, be the command a success or not."""
    before = newest_state(folder) if world.is_root else None
    try:
        return run_stage(stage, folder, budget, world)
    finally:
        if world.is_root and newest_state(folder) != before:
            stage.choices.save(folder)


def _keep_better(top: Path, is_wanted: bool) -> None:
    frozen, unfrozen = (folders.score_of(top / name) for name in (FROZEN, UNFROZEN))
    are_comparable = len({newest_state(top / name).get("validation") for name in (FROZEN, UNFROZEN)} - {None, ""}) < 2
    at_top, last = checkpoints.newest(top), checkpoints.newest(top / UNFROZEN)
    was_kept = at_top and last and at_top.name == last.name  # An earlier command's flags may have asked for it.
    winner = UNFROZEN if is_wanted or was_kept or (are_comparable and unfrozen > frozen) else FROZEN
    why = ", which your flags ask for" if is_wanted else "" if are_comparable else ", as those are of other records"
    log.info("Validation mAP is %.4f frozen and %.4f unfrozen. Keeping the %s run%s", frozen, unfrozen, winner, why)
    folders.promote(top, winner)


def _score(request: FitRequest, records: int, world: World) -> None:
    from resnet.fitting.unfamiliar import fit_unfamiliar
    from resnet.report import write_report

    top = str(request.model_dir)
    settings = {"model_dir": top, "max_records": records, "plugins": request.given.get("plugins", "")}
    settings["max_rejects"] = request.given.get("max_rejects", EvaluateConfig.max_rejects)
    settings["overwrite"] = request.overwrite
    settings["xla"] = False  # A validation set is scored sooner than a GPU's program is compiled.
    model = load_model(EvaluateConfig(**settings), world)
    fit_unfamiliar(EvaluateConfig(**settings), model, world)
    evaluate_model(EvaluateConfig(**settings), world, model)
    write_report(ReportConfig(**settings), world, model, _HEAT_MAPS)
    log.info(
        "Fitted in %.0f s, of a budget of %.0f s; try: resnet predict --model_dir=%s PICTURE",
        elapsed(),
        request.budget,
        top,
    )
