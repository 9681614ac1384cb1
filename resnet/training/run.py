"""`train` opens the data, resolves the settings, finds the starting weights, and runs the loop."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from resnet.checkpoints import folder
from resnet.checkpoints.lock import FolderLock, write_in
from resnet.comm.joining import join_watched
from resnet.comm.launcher_pause import LauncherPause
from resnet.comm.runtime import Runtime, has_started, prepare_tensorflow, start_for_training, start_tensorflow
from resnet.comm.self_check import Trial
from resnet.comm.signals import catching_signals
from resnet.comm.world import World
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.files import StorageError, check_writable, retry
from resnet.inputs.sampling import sample_order
from resnet.inputs.selection import at_most
from resnet.parts.plugins import refuse_inside_plugin
from resnet.records import Dataset, open_splits
from resnet.splits.runs import Chosen, choose_records
from resnet.splits.seen import Seen
from resnet.training.callbacks import Callbacks
from resnet.training.setup.interrupts import (
    Interrupted,
    InterruptibleWorld,
    StoppedAtFeatures,
    stop_if_signalled,
)
from resnet.training.setup.plugins import has_own_parts, load_parts, overruled_flags, try_parts
from resnet.training.setup.resolve import cautions, facts_of, split_batch
from resnet.training.setup.start import Start, broadcast_start, find_start, guard_new_run
from resnet.training.setup.weights import release_pretrained
from resnet.training.stopping import STOP_FILE

log = logging.getLogger(__name__)
_INDEXING_SECONDS = 6 * 3600  # A first look at terabytes of records can be slow without being stuck.
_LOADING_SECONDS = 900


@dataclass(frozen=True)
class TrainResult:
    step: int
    stopped_by: str | None  # It is "signal", "stop_file", "time_limit", "callback", or None if the run is finished.
    checkpoint: Path | None
    scores: Mapping[str, float]  # They are those of the last evaluation in this call.


def train(config: TrainConfig, callbacks: Iterable[object] = ()) -> TrainResult:
    """Train, or resume the run in `config.model_dir`. Under a launcher, call it on every rank.

    Rank 0 calls its `callbacks`, which have any of the methods of `resnet.Callback`.
    """
    refuse_inside_plugin()
    with contextlib.ExitStack() as stack:
        signalled = stack.enter_context(catching_signals())
        closed_last = stack.enter_context(contextlib.ExitStack())
        world, watchdog = join_watched(stack, config.stall_timeout, signalled)
        listeners = Callbacks(callbacks, world)
        try:
            interruptible = InterruptibleWorld(world, signalled)
            watchdog.enter("indexing the records", _INDEXING_SECONDS)
            datasets, seen = _open_data(config, interruptible, stack)
            datasets = limited(config, datasets)
            watchdog.enter("loading", _LOADING_SECONDS)
            interruptible.on_root(lambda: _claim_folders(config, stack))
            runtime = _start_device(config, world)
            world.together(lambda: load_parts(config))
            stop_if_signalled(world, signalled)
            start = _find_start(config, interruptible, runtime, datasets)
            if config.check_only:
                log.info("The settings and the data are sound")
                return TrainResult(start.state.step, None, None, {})
            watchdog.enter("reading the labels", _INDEXING_SECONDS)
            interruptible.on_root(functools.partial(_store, seen, Path(config.model_dir)))
            del seen
            order = sample_order(datasets["train"], start.run.inputs, interruptible)
            watchdog.enter("loading", _LOADING_SECONDS)
        except Interrupted:
            log.info("Stopping before the first step: a signal came, and there is nothing new to save")
            checkpoint = world.on_root(lambda: finish(config.model_dir, "signal"))
            return TrainResult(folder.step_of(checkpoint) if checkpoint else 0, "signal", checkpoint, {})
        state = start.state
        from resnet.training.setup.assemble import assemble

        try:
            loop = assemble(start, world, runtime, datasets, order, listeners, signalled, watchdog, stack)
        except StoppedAtFeatures as stop:
            reason = stop.reason
            checkpoint = world.on_root(lambda: finish(config.model_dir, reason))
            return TrainResult(state.step, reason, checkpoint, {})
        del start  # TensorFlow has its own copy of the weights now.
        release_pretrained()
        pause = LauncherPause(world, signalled, lambda: _describe_lost_steps(config.model_dir, state.step))
        closed_last.enter_context(pause)
        stopped_by = loop.run()
        listeners.finish()
        if state.best_step >= 0 and not stopped_by:
            hint = "the last" if state.best_step == state.step else "read it with --checkpoint=best"
            log.info("The best validation mAP is %.4f, at step %d: %s", state.best_score, state.best_step, hint)
        checkpoint = world.on_root(lambda: finish(config.model_dir, stopped_by))
        pause.tell(f"step {state.step} is saved in {checkpoint}; the same command resumes")
        return TrainResult(state.step, stopped_by, checkpoint, loop.evaluator.scores)


def _open_data(config: TrainConfig, world: World, stack: contextlib.ExitStack) -> Chosen:
    def check_settings() -> str:
        if not config.data_dir:
            raise UserError("--data_dir is needed: the folder that holds train/ and val/; `resnet demo` needs none")
        split_batch(config, world.size)
        return config.data_dir

    has_begun = world.on_root(lambda: folder.newest(config.model_dir) is not None)
    opened = open_splits(world.together(check_settings), config, world, config.fold, has_begun)
    splits = zip(("train", "val"), opened, strict=True)
    whole = {name: stack.enter_context(contextlib.closing(dataset)) for name, dataset in splits if dataset is not None}
    return choose_records(config, whole, world)


def limited(config: TrainConfig, datasets: Mapping[str, Dataset]) -> dict[str, Dataset]:
    limits = {"train": config.max_train_records, "val": config.max_val_records}
    return {name: at_most(dataset, limits[name]) for name, dataset in datasets.items()}


def _store(seen: Seen | None, model_dir: Path) -> None:
    if seen:
        write_in(model_dir, lambda: seen.write(model_dir))


def _claim_folders(config: TrainConfig, stack: contextlib.ExitStack) -> None:
    guard_new_run(Path(config.model_dir), config.pretrain_ckpt)
    stack.callback(FolderLock(Path(config.model_dir)).release)
    log_dir = Path(config.log_dir or config.model_dir)
    with contextlib.suppress(StorageError):  # Only a mistake is refused: logs can wait for their storage.
        write_in(log_dir, lambda: check_writable(log_dir))


def _start_device(config: TrainConfig, world: World) -> Runtime:
    if not config.check_only:
        is_checked = config.max_iter == 0 and has_started()  # `fit` has done that, in the precision of its steps.
        return start_for_training(world, config.device, None if is_checked else Trial.of(config))
    # A check looks for no GPU. Reading a TensorFlow 1 checkpoint may yet start TensorFlow, on rank 0 alone.
    threads, _ = prepare_tensorflow(world, config.device)
    if has_own_parts(config):
        start_tensorflow(world)
    return Runtime(threads)


def _find_start(config: TrainConfig, world: World, runtime: Runtime, datasets: Mapping[str, Dataset]) -> Start:
    data, model_dir = datasets["train"], Path(config.model_dir)
    facts = replace(facts_of(data), validation=datasets["val"].fingerprint if "val" in datasets else "")

    def on_root() -> Start:
        start = retry(lambda: find_start(config, facts, world.size, runtime, data.label_counts), f"read {model_dir}")
        try_parts(start.run)
        for caution in (*cautions(config, start.run, "val" in datasets), *overruled_flags(config, start.run)):
            log.warning("WARNING: %s", caution)
        if runtime.gpu is None and config.data_format == "NCHW" and not config.check_only:
            log.info(
                "--data_format=NCHW is for GPUs; on this CPU the network runs as NHWC, which is faster and equivalent"
            )
        if not config.check_only:
            write_in(model_dir, lambda: folder.clean_up_after_crash(model_dir, start.state.step))
        return start

    start = broadcast_start(world, world.together(lambda: on_root() if world.is_root else None))
    for dataset in datasets.values():
        dataset.conversion = start.run.spec.conversion  # A resumed run has its own.
    return start


def _describe_lost_steps(model_dir: str, step: int) -> str:
    newest = folder.newest(model_dir)
    saved = folder.step_of(newest) if newest else 0
    lost = f"steps {saved + 1} to {step} are lost" if step > saved else "no finished step is lost"
    return f"{lost}, and the same command " + (f"resumes from {newest}" if newest else "starts afresh")


def finish(model_dir: str, stopped_by: str | None) -> Path | None:
    if stopped_by == "stop_file":
        stop_file = Path(model_dir) / STOP_FILE
        write_in(stop_file.parent, lambda: stop_file.unlink(missing_ok=True))
    log.info("Stopped; the same command resumes" if stopped_by else "Finished")
    return folder.newest(model_dir)
