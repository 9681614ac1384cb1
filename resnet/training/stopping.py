"""Collect one rank's reasons to stop. Nothing here saves or exits: the loop does that once all ranks agree."""

import contextlib
import threading
import time
from collections import deque
from pathlib import Path

from resnet.clock import elapsed

STOP_FILE = "STOP"
# Whatever --stall_timeout is, the watchdog allows this long for building a graph, and for a save or a validation batch.
TRACING_SECONDS, SLOW_SECONDS = 900, 120
_STOP_FILE_POLL_SECONDS = 0.5
_ASSUMED_BYTES_PER_SECOND = 50e6


def margin_of(time_limit: float) -> float:
    """Return how early a run stops, besides the time that it needs to save."""
    return min(60, max(3, time_limit / 20))


class StopRequests:
    def __init__(self, signalled: threading.Event, stop_file: Path | None, time_limit: float, saved_bytes: int) -> None:
        self._signalled = signalled
        self._stop_file = stop_file
        self._stop_file_seen = False
        self._next_poll = 0.0
        self._time_limit = time_limit
        self._started = time.monotonic() - elapsed()
        self._step_seconds: deque[float] = deque(maxlen=10)
        self._steps = 0
        self._ran_out_of_time = False
        self.save_seconds = saved_bytes / _ASSUMED_BYTES_PER_SECOND

    @property
    def last_step_seconds(self) -> float:
        return self._step_seconds[-1] if self._step_seconds else 0.0

    def note_step(self, seconds: float) -> None:
        if self._steps:  # The first step includes tracing.
            self._step_seconds.append(seconds)
        self._steps += 1

    def reason(self) -> str | None:
        if self._has_stop_file():
            return "stop_file"
        if self._signalled.is_set():
            return "signal"
        self._ran_out_of_time = self._ran_out_of_time or self._is_out_of_time()
        return "time_limit" if self._ran_out_of_time else None

    def _has_stop_file(self) -> bool:
        if self._stop_file and not self._stop_file_seen and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _STOP_FILE_POLL_SECONDS
            with contextlib.suppress(OSError):  # The next poll asks again.
                self._stop_file_seen = self._stop_file.exists()
        return self._stop_file_seen

    def _is_out_of_time(self) -> bool:
        # One step always runs, or a job with too short a limit would requeue itself for ever.
        if not self._steps:
            return False
        # A save may be under way before the last one starts.
        reserve = 2 * max(self._step_seconds, default=0) + 2 * self.save_seconds + margin_of(self._time_limit)
        return time.monotonic() - self._started + reserve >= self._time_limit
