"""Handle signals and stalls before the first step, where the loop is not yet there to notice them."""

import ctypes
import os
import socket
import threading
from collections.abc import Callable
from concurrent import futures
from types import TracebackType
from typing import TypeVar

import psutil

from resnet.comm import launcher, outcome
from resnet.comm.outcome import Kind
from resnet.comm.world import World, say
from resnet.errors import EXIT_CRASH, EXIT_RESUMABLE, UserError

T = TypeVar("T")
_POLL_SECONDS = 0.25
_UNWINDING_SECONDS = 2.0
_GRACE_SECONDS = 5.0
_HINT_SECONDS = 60.0


class Interrupted(BaseException):
    """A signal came before the first step. Every rank raises it at the same point."""


class StoppedAtFeatures(BaseException):
    """The run was asked to stop while it cached features. Every rank raises it at the same point."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


def stop_if_signalled(world: World, signalled: threading.Event) -> None:
    """Every rank must call this."""
    if any(world.allgather(signalled.is_set())):
        raise Interrupted


class InterruptibleWorld(World):
    """It has the same ranks, but a signal to any of them cuts short what they do in `together` and `on_root`."""

    def __init__(self, world: World, signalled: threading.Event) -> None:
        vars(self).update(vars(world))
        self._signalled = signalled

    def together(self, action: Callable[[], T]) -> T:
        # The work has its own thread, so that this one can talk to the other ranks even while storage hangs.
        result: futures.Future[T] = futures.Future()
        worker = threading.Thread(target=_work, args=(action, result), name="start-up", daemon=True)
        worker.start()
        try:
            while not self._have_all_finished(result):
                pass
        finally:
            if not result.done():
                _cancel(worker)
        return super().together(result.result)

    def _have_all_finished(self, result: futures.Future[T]) -> bool:
        is_done = bool(futures.wait([result], _POLL_SECONDS).done)
        if is_done and not isinstance(result.exception(), UserError):
            result.result()  # A crash waits for nobody.
        done, signalled = zip(*self.allgather((is_done, self._signalled.is_set())), strict=True)
        if any(signalled):
            raise Interrupted
        return all(done)


def _work(action: Callable[[], T], result: futures.Future[T]) -> None:
    try:
        result.set_result(action())
    except BaseException as error:
        result.set_exception(error)


def _cancel(worker: threading.Thread) -> None:
    """Raise in the thread at its next line of Python. SystemExit ends a thread without a word."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(SystemExit))
    worker.join(_UNWINDING_SECONDS)


class MpiStartWatch:
    """Ends this process if MPI's start-up stalls or outlasts a signal, since no call into MPI can be cut short."""

    def __init__(self, signalled: threading.Event, timeout: float) -> None:
        self._signalled = signalled
        self._timeout = timeout
        self._launch = launcher.detect()
        self._closed = threading.Event()

    def __enter__(self) -> None:
        if self._launch.name and self._launch.size != 1:
            threading.Thread(target=self._watch, name="MPI start", daemon=True).start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._closed.set()

    def _watch(self) -> None:
        # Ticks are counted instead of the clock, so that time spent suspended is not held against the job.
        waited = since_signal = 0.0
        while not self._closed.wait(_POLL_SECONDS):
            waited += _POLL_SECONDS
            since_signal += _POLL_SECONDS * self._signalled.is_set()
            if since_signal >= _GRACE_SECONDS:
                self._report(f"stops on a signal, still in MPI's start-up after {waited:.0f} s", EXIT_RESUMABLE)
            if self._timeout and waited >= self._timeout:
                self._report(f"has been in MPI's start-up for {self._timeout:g} s (--stall_timeout)", EXIT_CRASH)
            if waited == _HINT_SECONDS and self._launch.rank == 0:
                self._report(f"is still in MPI's start-up after {waited:.0f} s")

    def _report(self, event: str, status: int | None = None) -> None:
        try:
            say(f"rank {self._launch.rank} on {socket.gethostname()} {event}; {_likely_cause()}")
        finally:
            if status is not None:
                is_stop = status == EXIT_RESUMABLE
                outcome.write(Kind.STOPPED if is_stop else Kind.STALLED, reason="signal" if is_stop else None)
                os._exit(status)


def _likely_cause() -> str:
    interfaces = [
        f"{name} {address.address}"
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    ]
    return (
        "most likely MPI chose a network interface that does not connect the hosts, such as docker0 "
        f"(this host has {', '.join(interfaces) or 'none'}); name one that does in OMPI_MCA_btl_tcp_if_include "
        "(Open MPI) or FI_TCP_IFACE and UCX_NET_DEVICES (others), and check that every rank started"
    )
