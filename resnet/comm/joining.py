"""Join a launcher's ranks without waiting for ever."""

import contextlib
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator

import psutil

from resnet.comm import launcher, outcome, world
from resnet.comm.outcome import Kind
from resnet.comm.watchdog import LEAST_SILENCE_SECONDS, Watchdog
from resnet.comm.world import say
from resnet.errors import EXIT_CRASH, EXIT_RESUMABLE

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 5.0
_HINT_SECONDS = 60.0


def join_watched(
    stack: contextlib.ExitStack, stall_timeout: float, signalled: threading.Event | None = None
) -> tuple[world.World, Watchdog]:
    """Return the job's ranks, and a watchdog that stays open as long as `stack`."""
    with watching_mpi_start(stall_timeout, signalled):
        ranks = world.join()
        return ranks, stack.enter_context(Watchdog(ranks, stall_timeout))


@contextlib.contextmanager
def joined(stall_timeout: float, join: Callable[[], world.World] = world.join) -> Iterator[world.World]:
    """The job ends if a rank freezes. Only `watched` work has a time limit, so the rest may be as slow as it is."""
    with watching_mpi_start(stall_timeout and max(stall_timeout, LEAST_SILENCE_SECONDS)):
        ranks = join()
        watchdog = Watchdog(ranks, stall_timeout)
    watchdog.enter("working", math.inf)
    with watchdog:
        yield ranks


@contextlib.contextmanager
def watching_mpi_start(timeout: float, signalled: threading.Event | None = None) -> Iterator[None]:
    """End this process if MPI's start-up stalls or outlasts a signal, since no call into MPI can be cut short."""
    launch, closed = launcher.detect(), threading.Event()

    def report(event: str, status: int | None = None) -> None:
        try:
            say(f"rank {launch.rank} on {socket.gethostname()} {event}; {_likely_cause()}")
        finally:
            if status is not None:
                is_stop = status == EXIT_RESUMABLE
                outcome.write(Kind.STOPPED if is_stop else Kind.STALLED, reason="signal" if is_stop else None)
                os._exit(status)

    def watch() -> None:
        # Ticks are counted instead of the clock, so that time spent suspended is not held against the job.
        waited = since_signal = 0.0
        while not closed.wait(_POLL_SECONDS):
            waited += _POLL_SECONDS
            since_signal += _POLL_SECONDS if signalled and signalled.is_set() else 0
            if since_signal >= _GRACE_SECONDS:
                report(f"stops on a signal, still in MPI's start-up after {waited:.0f} s", EXIT_RESUMABLE)
            if timeout and waited >= timeout:
                report(f"has been in MPI's start-up for {timeout:g} s (--stall_timeout)", EXIT_CRASH)
            if waited == _HINT_SECONDS and launch.rank == 0:
                report(f"is still in MPI's start-up after {waited:.0f} s")

    if launch.name and launch.size != 1:
        threading.Thread(target=watch, name="MPI start", daemon=True).start()
    try:
        yield
    finally:
        closed.set()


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
