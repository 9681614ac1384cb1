"""Win the time to save when Open MPI's launcher is interrupted.

On Ctrl-C or SIGTERM, the launcher and its daemon on each host send their ranks SIGCONT, SIGTERM and SIGKILL, a quarter
of a second apart (a second before version 5). So on SIGTERM the first rank of a host stops
its daemon with SIGSTOP, and lets it go on once the run is saved. Ranks need no daemon to talk to each other.

The same signals follow the death of a rank. Nothing can be saved then, so the ranks first check that all are alive.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from resnet.comm.signals import Caught
from resnet.comm.world import World, say

_LAUNCHERS = ("prterun", "orterun", "mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.openmpi")
_DAEMONS = ("prted", "orted")
_SIGTERM_WITHIN_SECONDS = 2.5
_LAST_CALL_SECONDS = 0.12  # This is half of the time from SIGTERM to SIGKILL.
_LISTENING_SECONDS = 0.05
_ANSWER_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 120
# A process of its own ends the pause, so that it ends even if the rank is killed. Its second lets the rank sign off.
_GUARD = """
import os, select, signal, sys, time
select.select([0], [], [], float(sys.argv[2]))
time.sleep(1)
os.kill(int(sys.argv[1]), signal.SIGCONT)
"""


class LauncherPause:
    """Every rank must make one. Rank 0 calls `describe_loss` if time runs out."""

    def __init__(self, world: World, signals: Caught, describe_loss: Callable[[], str]) -> None:
        self._world = world
        self._continued, self._terminated = signals.continued, signals.terminated
        self._describe_loss = describe_loss
        self._daemon = _find_daemon()
        self._is_launcher = self._daemon is not None and self._daemon.name() in _LAUNCHERS
        self._is_possible = all(world.allgather(self._daemon is not None and (world.is_thread_safe or world.size == 1)))
        self._roll_call = RollCall(world if self._is_possible else World())
        self._guard: subprocess.Popen[bytes] | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="launcher pause", daemon=True)

    def __enter__(self) -> "LauncherPause":
        self._continued.clear()
        if self._is_possible:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._continued.set()
        if self._is_possible:
            self._thread.join()
        self._release()

    def tell(self, message: str) -> None:
        """Say something on the launcher's terminal, if this rank has paused it: a paused launcher relays nothing."""
        if self._guard and self._daemon and self._is_launcher:
            output = Path(f"/proc/{self._daemon.pid}/fd/2")
            with contextlib.suppress(OSError):
                if output.is_char_device() or output.is_fifo():  # horovodrun reads it through a pipe
                    terminal = os.open(output, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
                    os.write(terminal, f"\nresnet: {message}\n".encode())
                    os.close(terminal)
                    return
            say(message)

    def _watch(self) -> None:
        # Ranks on other hosts hear of nothing until the launcher has killed its own, so they must keep listening.
        while not self._closed.is_set():
            if self._continued.wait(_LISTENING_SECONDS) and not self._closed.is_set():
                self._continued.clear()
                if self._world.local_rank == 0:
                    self._on_sigcont()
            self._roll_call.poll()

    def _on_sigcont(self) -> None:
        self._roll_call.start()
        if not self._wait_for(self._terminated.is_set, _SIGTERM_WITHIN_SECONDS):
            return  # It was only the end of a suspension.
        if self._wait_for(self._roll_call.poll, _LAST_CALL_SECONDS):
            self._pause()
            while not self._wait_for(self._closed.is_set, 1) and self._are_all_alive():
                pass
            self._release()
        if self._world.is_root and not self._closed.is_set():
            say(f"the launcher is killing the ranks, too soon to save; {self._describe_loss()}")

    def _are_all_alive(self) -> bool:
        self._roll_call.start()
        return self._wait_for(self._roll_call.poll, _ANSWER_SECONDS)

    def _wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline and not self._closed.wait(0.005):
            self._roll_call.poll()
        return condition()

    def _pause(self) -> None:
        assert self._daemon
        self._guard = subprocess.Popen(
            [sys.executable, "-IS", "-c", _GUARD, str(self._daemon.pid), str(_LONGEST_PAUSE_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            # A job's supervisor kills what has the job's variables, and the daemon would then stay paused for ever.
            env={name: value for name, value in os.environ.items() if not name.startswith("RESNET_")},
        )
        with contextlib.suppress(psutil.Error):  # It may be gone already.
            self._daemon.suspend()
        self.tell("interrupted: the launcher is paused while this step is finished and saved")

    def _release(self) -> None:
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()


def _find_daemon() -> psutil.Process | None:
    """Open MPI's process that started this rank, perhaps through a script or a container."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        with contextlib.suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if parent.name() in _LAUNCHERS + _DAEMONS:
                    return parent
    return None


class RollCall:
    """Every rank must make one, and call `poll` often from one thread. It needs a thread-safe MPI."""

    def __init__(self, world: World) -> None:
        self._others = set(range(world.size)) - {world.rank}
        self._rank = world.rank
        self._comm: Any = world.mpi.COMM_WORLD.Dup() if self._others else None
        self._number = 0  # This tells the answers to this call from late ones to the last.
        self._missing: set[int] = set()
        self._sending: list[Any] = []  # The requests own the buffers.

    def start(self) -> None:
        self._number += 1
        self._missing = set(self._others)
        self._sending += [self._comm.isend((self._rank, self._number, False), rank) for rank in self._others]

    def poll(self) -> bool:
        """Answer the others' calls. Return whether all have answered ours."""
        # A probe may only fetch a message from the network, for the next one to find.
        while self._comm and (message := self._comm.improbe() or self._comm.improbe()):
            rank, number, is_answer = message.recv()
            if not is_answer:
                self._sending.append(self._comm.isend((self._rank, number, True), rank))
            elif number == self._number:
                self._missing.discard(rank)
        self._sending = [request for request in self._sending if not request.Test()]
        return not self._missing
