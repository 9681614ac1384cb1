"""Before each step the ranks agree on what to do, in one small allreduce. It also shows which rank is slow."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.inputs.pipeline import Batch

log = logging.getLogger(__name__)
# When several apply, the first is reported.
_STOP_WORDS = {
    "stop_file": "the STOP file was seen by",
    "signal": "a signal reached",
    "time_limit": "time runs out on",
    "callback": "a callback asked for it on",
}
_REASONS = tuple(_STOP_WORDS)
_WINDOW_STEPS = 20
_SLOWER_BY = 1.3
_LEAST_EXCESS_SECONDS = 0.01
_SHARE_OF_STEPS = 0.9
_QUIET_SECONDS = 1800


class Stop(NamedTuple):
    reason: str
    description: str  # This names a rank that asked.


@dataclass(frozen=True)
class StepBatch:
    """This holds a rank's micro-batches for one step, and what all ranks have agreed about that step."""

    micro_batches: Sequence[Batch]
    input_seconds: float  # The device waited this long for them.
    present: np.ndarray  # This marks the classes that occur in the global batch.
    stop: Stop | None
    has_errors: bool  # Some rank has a bad record, a failed read or a failed save to report.
    is_save_due: bool  # Some rank's clock says so.
    seconds_by_rank: np.ndarray  # Each row has a rank's wait for input, and its last step's computation.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.micro_batches[0].images.shape)


def agree(
    world: World,
    micro_batches: Sequence[Batch],
    present: np.ndarray,
    stop: str | None,
    has_errors: bool,
    is_save_due: bool,
    seconds: tuple[float, float],
) -> StepBatch:
    """Combine what this rank knows with what all others do. Every rank must call it."""
    rows = np.zeros((world.size, 5), np.float32)
    rows[world.rank] = (_REASONS.index(stop) + 1 if stop else 0, has_errors, is_save_due, *seconds)
    total = world.sum(np.concatenate([present.astype(np.float32), rows.ravel()]))
    present, rows = total[: len(present)] > 0, total[len(present) :].reshape(rows.shape)
    first = None
    if requests := [(int(rows[rank, 0]) - 1, int(rank)) for rank in np.flatnonzero(rows[:, 0])]:
        number, rank = min(requests)
        first = Stop(_REASONS[number], f"{_STOP_WORDS[_REASONS[number]]} {world.describe(rank)}")
    has_errors, is_save_due = rows[:, 1:3].any(axis=0).tolist()
    return StepBatch(micro_batches, seconds[0], present, first, has_errors, is_save_due, rows[:, 3:])


class StragglerWatch:
    """Warns of a rank that holds the others up, step after step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._window: list[np.ndarray] = []
        self._quiet_until: dict[int, float] = {}

    def note(self, seconds: np.ndarray) -> None:
        """`seconds` has each rank's wait for input and its computation."""
        if not self._world.is_root or self._world.size == 1:
            return
        self._window.append(seconds)
        if len(self._window) == _WINDOW_STEPS:
            for rank, description in find_stragglers(np.stack(self._window)).items():
                if time.monotonic() >= self._quiet_until.get(rank, 0):
                    self._quiet_until[rank] = time.monotonic() + _QUIET_SECONDS
                    log.warning("WARNING: %s is slower than the rest: %s", self._world.describe(rank), description)
            self._window.clear()


def find_stragglers(seconds: np.ndarray) -> dict[int, str]:
    """`seconds` is indexed by step, rank, and input or compute."""
    totals = seconds.sum(axis=2)
    typical = np.quantile(totals, 0.5, axis=1, method="lower", keepdims=True)
    is_slow = totals > np.maximum(typical * _SLOWER_BY, typical + _LEAST_EXCESS_SECONDS)
    by_rank = np.median(seconds, axis=0)
    usual = np.quantile(by_rank, 0.5, axis=0, method="lower")
    found = {}
    for rank in np.flatnonzero(is_slow.mean(axis=0) >= _SHARE_OF_STEPS):
        cause = ("input", "compute")[int((by_rank[rank] - usual).argmax())]
        found[int(rank)] = (
            f"it waits for {cause}, and takes {by_rank[rank].sum():.3f} s a step against {usual.sum():.3f} s"
        )
    return found
