"""End a job that has stopped making progress, and name the rank that holds it up.

There are two tests. A rank must finish each activity in time, and slow activities get more than the timeout. Whatever
it is doing, it must also keep sending heartbeats to the next rank, which a stopped process or a lost host cannot.
"""

import contextlib
import faulthandler
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from resnet.comm import outcome
from resnet.comm.outcome import Kind
from resnet.comm.world import BadNodes, SharedError, World, say
from resnet.errors import EXIT_CRASH

T = TypeVar("T")
WAITING = "waiting for other ranks"
LEAST_SILENCE_SECONDS = 10.0  # Loading a library holds Python's lock, which delays a healthy rank's heartbeat.
_FIRST_BATCH_SECONDS, _LEAST_BATCH_SECONDS, _SLOWDOWN = 900, 20, 5
_ANSWER_SECONDS = 6.0
_COLLECTORS = 2  # Ranks 0 and 1 both collect answers, since either may be the frozen one.
_open: list["Watchdog"] = []


class Watchdog:
    """Every rank must make one, and leave it. Ranks move in step, so one frozen rank stalls all."""

    def __init__(self, world: World, timeout: float) -> None:
        self._world = world
        self._timeout = timeout
        can_talk = world.is_thread_safe and world.size > 1
        self._answers = world.mpi.COMM_WORLD.Dup() if can_talk else None
        self._heartbeats = _Heartbeats(world) if can_talk and not _open else None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._is_in_step = True  # If so, the other ranks run out of time together with this one.
        self.enter("starting")

    def __enter__(self) -> "Watchdog":
        _open.append(self)
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        _open.remove(self)
        # After any other error this rank ends the job, so it must wait for nobody.
        heartbeats = self._heartbeats if error is None or isinstance(error, SharedError | BadNodes) else None
        if heartbeats:
            self.enter(WAITING, math.inf)
            self._world.barrier()  # A rank that is done keeps watch over those that are not.
        self._closed.set()
        self._thread.join()
        if heartbeats:
            heartbeats.close()

    def enter(self, activity: str, at_least: float = 0) -> None:
        """Note progress. `at_least` gives a slow activity more time than the timeout."""
        self._state = (activity, max(self._timeout, at_least))

    @contextlib.contextmanager
    def during(self, activity: str, at_least: float) -> Iterator[None]:
        """Enter an activity that this rank does at its own pace. Afterwards the one before it goes on."""
        before, was_in_step = self._state, self._is_in_step
        self.enter(activity, at_least)
        self._is_in_step = False
        try:
            yield
        finally:
            self.enter(*before)
            self._is_in_step = was_in_step

    def _watch(self) -> None:
        # Ticks are counted instead of the clock, so that time spent suspended is not held against the job.
        tick, watched, waited, silence = min(0.5, self._timeout / 4 or 0.5), self._state, 0.0, 0.0
        while not self._closed.wait(tick):
            state = self._state
            watched, waited = state, waited + tick if state is watched else 0.0
            silence = silence + tick if self._heartbeats and not self._heartbeats.exchange() else 0.0
            is_stalled = self._timeout and waited >= state[1]
            # A lost rank fails both tests within moments. Its silence names it at once, before a launcher ends us.
            allowance = 3 * tick if is_stalled else 0
            if self._timeout and silence + allowance >= max(self._timeout, LEAST_SILENCE_SECONDS):
                frozen = (self._world.rank - 1) % self._world.size
                self._show_stacks()
                say(f"{self._world.describe(frozen)} is frozen: no sign of life for {silence:.0f} s (--stall_timeout)")
                self._end_job([frozen])
            if is_stalled:
                self._end_stalled_job(*state)

    def _end_stalled_job(self, activity: str, seconds: float) -> NoReturn:
        world = self._world
        say(f"{world.describe(world.rank)} has made no progress for {seconds:g} s (--stall_timeout) while {activity}")
        self._show_stacks()
        frozen: list[int] = []
        if self._answers and self._is_in_step:
            # The requests own the buffers, so they must live until the abort.
            self._sent = [self._answers.isend((world.rank, activity), rank) for rank in range(_COLLECTORS)]
            if world.rank < _COLLECTORS:
                frozen = self._name_culprits()
            # Leave rank 0 the time to speak.
            time.sleep(0 if world.is_root else 1 if world.rank < _COLLECTORS else 2 * _ANSWER_SECONDS)
        self._end_job(frozen)

    def _show_stacks(self) -> None:
        faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
        faulthandler.dump_traceback_later(4 * _ANSWER_SECONDS, exit=True)  # MPI itself may be stuck.

    def _end_job(self, frozen: Iterable[int]) -> NoReturn:
        outcome.write(Kind.STALLED, [self._world.hosts[rank] for rank in frozen])
        self._world.abort(EXIT_CRASH)

    def _name_culprits(self) -> list[int]:
        assert self._answers is not None
        activities: dict[int, str] = {}
        deadline = time.monotonic() + min(_ANSWER_SECONDS, self._timeout)
        while len(activities) < self._world.size and time.monotonic() < deadline:
            if message := self._answers.improbe():
                activities.update([message.recv()])
            else:
                time.sleep(0.01)
        found = culprits(activities, self._world.size)
        if self._world.is_root or 0 not in activities:
            for rank, reason in found.items():
                say(f"{self._world.describe(rank)} is frozen: {reason}")
        return list(found)


class _Heartbeats:
    """The ranks form a ring, so that the traffic of each is the same in a job of any size."""

    def __init__(self, world: World) -> None:
        self._comm = world.mpi.COMM_WORLD.Dup()
        self._next = (world.rank + 1) % world.size
        self._sending: Any = self._comm.isend(True, self._next)
        self._has_ended = False

    def exchange(self) -> bool:
        """Send a heartbeat, and return whether one has come since the last call."""
        if self._sending.Test():
            self._sending = self._comm.isend(True, self._next)
        has_heard = self._has_ended
        # A probe may only fetch a message from the network, for the next one to find.
        while message := self._comm.improbe() or self._comm.improbe():
            has_heard, self._has_ended = True, not message.recv()
        return has_heard

    def close(self) -> None:
        """Every rank must call this. Some MPI libraries complain at exit of messages that nobody received."""
        last = self._comm.isend(False, self._next)
        while not self._has_ended:
            self._has_ended = not self._comm.recv()
        self._sending.wait()
        last.wait()


class BatchLimit:
    """It says how long the next batch of a pass may take, however short the timeout is."""

    def __init__(self) -> None:
        self._batches, self._slowest = 0, 0.0

    def note(self, seconds: float) -> None:
        self._batches, self._slowest = self._batches + 1, max(self._slowest, seconds)

    @property
    def seconds(self) -> float:
        if self._batches < 2:  # The first builds a graph, and on a GPU the second compiles it.
            return _FIRST_BATCH_SECONDS
        return min(max(_SLOWDOWN * self._slowest, _LEAST_BATCH_SECONDS), _FIRST_BATCH_SECONDS)


def watched(batches: Iterable[T], activity: str, at_least: float = 0) -> Iterator[T]:
    """Give the open watchdog, if there is one, a time limit for making each batch."""
    remaining, limit = iter(batches), BatchLimit()
    while True:
        began = time.monotonic()
        with _open[-1].during(activity, max(at_least, limit.seconds)) if _open else contextlib.nullcontext():
            try:
                batch = next(remaining)
            except StopIteration:
                return
        limit.note(time.monotonic() - began)
        yield batch


def culprits(activities: dict[int, str], size: int) -> dict[int, str]:
    """Return the ranks that did not answer, or else those that others wait for. If all are stuck, none is named."""
    silent = {rank: "it does not answer" for rank in range(size) if rank not in activities}
    busy = {rank: f"it is still {activity}" for rank, activity in activities.items() if activity != WAITING}
    return silent or (busy if len(busy) < size else {})
