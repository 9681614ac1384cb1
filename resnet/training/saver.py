"""Save checkpoints when they are due. Rank 0 writes in the background, once all ranks prove to hold the same model."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints import file, folder
from resnet.checkpoints.file import MODEL, Checkpoint
from resnet.checkpoints.history import SCORED_SINCE
from resnet.checkpoints.lock import write_in
from resnet.comm.watchdog import WAITING, Watchdog
from resnet.comm.world import World
from resnet.errors import UserError
from resnet.training.callbacks import Callbacks
from resnet.training.reporting import RunLogger
from resnet.training.reporting.logs import UNWRITTEN_METRICS
from resnet.training.setup.start import Start
from resnet.training.state import is_multiple
from resnet.training.stopping import SLOW_SECONDS, StopRequests
from resnet.training.trainer import OPTIMIZER, Trainer

log = logging.getLogger(__name__)


class ReplicasDiffer(RuntimeError):
    pass


class CheckpointSaver:
    """Every rank must call the methods that save or wait. Only rank 0 has a `logger`."""

    def __init__(
        self,
        start: Start,
        trainer: Trainer,
        world: World,
        watchdog: Watchdog,
        requests: StopRequests,
        logger: RunLogger | None,
        callbacks: Callbacks,
    ) -> None:
        self._run, self._trainer, self._state, self._world = start.run, trainer, trainer.state, world
        self._watchdog, self._requests, self._logger, self._callbacks = watchdog, requests, logger, callbacks
        self._settings, self._folder = start.run.settings, Path(start.run.settings.model_dir)
        self._first_step = start.state.step
        # Only these are kept of `start`, whose tensors take much memory.
        self._first_settings = start.recorded_settings(has_stepped=False)
        self._later_settings = start.recorded_settings(has_stepped=True)
        self._saved_progress = self._progress() if start.resumed else None
        self._saved_when = time.monotonic()
        self._score: float | None = None
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._timed: Path | None = None
        self._write_seconds: float | None = None

    def is_due_by_clock(self) -> bool:
        """This is one rank's view, on which the ranks then agree."""
        # An agreement takes effect up to two steps later, and the next chance is one step after that.
        waited = time.monotonic() - self._saved_when + 3 * self._requests.last_step_seconds
        return 0 < self._settings.snapshot_time <= waited

    def is_snapshot(self, step: int) -> bool:
        return is_multiple(step, self._settings.snapshot) or self._run.is_last(step)

    def save_if_due(self, by_clock: bool) -> bool:
        is_snapshot = self.is_snapshot(self._state.step)
        if is_snapshot or by_clock:
            self._save_progress(is_timed=not is_snapshot)
        return is_snapshot or by_clock

    def note_score(self, score: float) -> None:
        """With --keep_top_k every evaluation is saved, since it may be among the best."""
        state, self._score = self._state, score
        if self._settings.keep_top_k:
            self._save_progress()
        elif state.best_step == state.step and not self._run.is_last(state.step):  # The last is saved anyway.
            self.save(as_best=True)

    def save_and_wait(self) -> None:
        self._save_progress()
        self.wait()

    def save(self, is_timed: bool = False, as_best: bool = False) -> None:
        """Return before the file is written.

        A timed checkpoint gives way to the next one, so that it never pushes out one that --snapshot asked for.
        """
        self.wait()
        state, tensors = self._state, self._trainer.state_dict()
        if not state.step:  # The optimiser's slots are all zero, as they are when a checkpoint lacks them.
            tensors = {name: value for name, value in tensors.items() if not name.startswith(OPTIMIZER)}
        self._check_replicas(tensors)
        if self._world.is_root:
            saved = dataclasses.asdict(state) | {
                folder.SCORE: self._score if state.evaluated_step == state.step else None,
                "settings": dict(self._later_settings if state.step > self._first_step else self._first_settings),
                "data_fingerprint": self._run.data.fingerprint,
                "data_count": self._run.data.count,
            }
            self._pending = self._writer.submit(self._write, tensors, saved, is_timed, as_best)

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Raise on every rank if the last save failed."""
        self._watchdog.enter("saving" if self._world.is_root else WAITING, SLOW_SECONDS)
        pending, self._pending = self._pending, None
        self._world.together(lambda: pending and pending.result())

    def close(self) -> None:
        self._writer.shutdown()

    def _progress(self) -> tuple[int, int, bool]:
        return self._state.position, self._state.evaluated_step, bool(self._trainer.measured)

    def _save_progress(self, is_timed: bool = False) -> None:
        if self._saved_progress != self._progress():
            self.save(is_timed)
            self._saved_progress, self._saved_when = self._progress(), time.monotonic()
            self._requests.save_seconds = self._write_seconds or self._requests.save_seconds

    def _check_replicas(self, tensors: Mapping[str, np.ndarray]) -> None:
        if self._world.size == 1:
            return
        digests = self._world.allgather(weight_digest(tensors))
        usual = Counter(digests).most_common(1)[0][0]
        if odd := [self._world.describe(rank) for rank, digest in enumerate(digests) if digest != usual]:
            raise ReplicasDiffer(
                f"the weights of {', '.join(odd[:8])} have drifted from the others', so nothing was saved; "
                "resume from the last checkpoint, on nodes of one kind"
            )

    def _write(self, tensors: Mapping[str, np.ndarray], state: dict[str, Any], is_timed: bool, as_best: bool) -> None:
        began = time.monotonic()
        settings, step = self._settings, state["step"]

        def check_finite(name: str, piece: np.ndarray) -> None:
            if not np.isfinite(piece).all():
                raise UserError(f"{name} is not finite at step {step}, so nothing was saved; resume with a lower --lr")

        path = self._folder / folder.BEST if as_best else folder.path_for(self._folder, step)
        if self._logger and (unwritten := self._logger.sync()):  # The checkpoint carries what the log could not.
            state[UNWRITTEN_METRICS] = unwritten
        checkpoint = Checkpoint(self._run.spec, step, dict(tensors), state)
        if state[folder.SCORE] is not None:
            write_in(self._folder, lambda: folder.set_aside_best(self._folder, state[SCORED_SINCE]))
        write_in(self._folder, lambda: file.write(path, checkpoint, check_finite))
        if as_best:
            return
        if (timed := self._timed) and timed != path:
            write_in(self._folder, lambda: timed.unlink(missing_ok=True))
        self._timed = path if is_timed else None
        newest = settings.max_to_keep and settings.max_to_keep + is_timed
        write_in(self._folder, lambda: folder.prune(self._folder, newest, settings.keep_top_k))
        self._write_seconds = time.monotonic() - began
        log.info("Saved %s", path)
        if self._logger:
            self._logger.note_save(step, state["settings"])
        self._callbacks.note_save(step, path)


def weight_digest(tensors: Mapping[str, np.ndarray]) -> int:
    """Any changed bit changes this checksum. It runs at memory speed, since training waits for it."""
    model = (tensor for name, tensor in tensors.items() if name.startswith(MODEL))
    return hash(tuple(int(tensor.view(np.uint32).sum(dtype=np.uint32)) for tensor in model))
