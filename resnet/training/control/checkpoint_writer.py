"""Write checkpoints in the background, and check first that all ranks hold the same model."""

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints import file, folder
from resnet.checkpoints.file import MODEL, Checkpoint
from resnet.checkpoints.history import SCORED_SINCE
from resnet.checkpoints.lock import write_in
from resnet.comm.world import World
from resnet.config.resolved import Run
from resnet.errors import UserError
from resnet.training.reporting.logs import UNWRITTEN_METRICS
from resnet.training.state import TrainState

log = logging.getLogger(__name__)


class ReplicasDiffer(RuntimeError):
    pass


class CheckpointWriter:
    def __init__(
        self,
        run: Run,
        world: World,
        sync_metrics: Callable[[], list[str] | None],
        on_written: Callable[[int, Path, Mapping[str, Any]], None],
        settings_at: Callable[[int], Mapping[str, Any]],
    ) -> None:
        """`sync_metrics` returns the lines that it could not get on disk. The checkpoint then carries them."""
        self._run = run
        self._on_written, self._settings_at = on_written, settings_at
        self._world = world
        self._folder = Path(run.checkpoints.model_dir)
        self._sync_metrics = sync_metrics
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._timed: Path | None = None
        self.last_seconds: float | None = None

    def save(
        self,
        tensors: Mapping[str, np.ndarray],
        state: TrainState,
        score: float | None,
        is_timed: bool = False,
        as_best: bool = False,
    ) -> None:
        """Collective. Returns before the file is written; `tensors` must not change afterwards.

        A timed checkpoint gives way to the next one, so that it never pushes out one that --snapshot asked for.
        """
        self.wait()
        self._check_replicas(tensors)
        if self._world.is_root:
            saved = dataclasses.asdict(state) | {
                folder.SCORE: score,
                "settings": dict(self._settings_at(state.step)),
                "data_fingerprint": self._run.data.fingerprint,
                "data_count": self._run.data.count,
            }
            self._pending = self._writer.submit(self._write, tensors, saved, is_timed, as_best)

    @property
    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        """Collective. Raises on every rank if the last save failed."""
        pending, self._pending = self._pending, None
        self._world.together(lambda: pending and pending.result())

    def close(self) -> None:
        self._writer.shutdown()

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
        config, step = self._run.checkpoints, state["step"]

        def check_finite(name: str, piece: np.ndarray) -> None:
            if not np.isfinite(piece).all():
                raise UserError(f"{name} is not finite at step {step}, so nothing was saved; resume with a lower --lr")

        path = self._folder / folder.BEST if as_best else folder.path_for(self._folder, step)
        if unwritten := self._sync_metrics():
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
        newest = config.max_to_keep and config.max_to_keep + is_timed
        write_in(self._folder, lambda: folder.prune(self._folder, newest, config.keep_top_k))
        self.last_seconds = time.monotonic() - began
        log.info("Saved %s", path)
        self._on_written(step, path, state["settings"])


def weight_digest(tensors: Mapping[str, np.ndarray]) -> int:
    """Any one changed bit changes it. It runs at memory speed, since training waits for it."""
    model = (tensor for name, tensor in tensors.items() if name.startswith(MODEL))
    return hash(tuple(int(tensor.view(np.uint32).sum(dtype=np.uint32)) for tensor in model))
