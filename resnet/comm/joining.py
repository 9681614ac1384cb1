"""Join a launcher's ranks without waiting for ever."""

import contextlib
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator
from types import TracebackType

import psutil

from resnet.comm import launcher, outcome, world
from resnet.comm.outcome import Kind
from resnet.comm.watchdog import LEAST_SILENCE_SECONDS, Watchdog
from resnet.comm.world import say
from resnet.errors import EXIT_CRASH, EXIT_RESUMABLE

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 5.0
_HINT_SECONDS = 60.0


@contextlib.contextmanager
def joined(stall_timeout: float, join: Callable[[], world.World] = world.join) -> Iterator[world.World]:
    """The job ends if a rank freezes. Only `watched` work has a time limit, so the rest may be as slow as it is."""
    with MpiStartWatch(threading.Event(), stall_timeout and max(stall_timeout, LEAST_SILENCE_SECONDS)):
        ranks = join()
        watchdog = Watchdog(ranks, stall_timeout)
    watchdog.enter("working", math.inf)
    with watchdog:
        yield ranks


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
