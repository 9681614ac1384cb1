"""Joining a launcher's ranks, for the commands that have no watchdog of their own."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from resnet.comm import world
from resnet.comm.watchdog import LEAST_SILENCE_SECONDS, Watchdog
from resnet.training.setup.interrupts import MpiStartWatch


@contextlib.contextmanager
def joined(stall_timeout: float, join: Callable[[], world.World] = world.join) -> Iterator[world.World]:
    """The job ends if a rank freezes. Only `watched` work has a time limit, so the rest may be as slow as it is."""
    with MpiStartWatch(threading.Event(), stall_timeout and max(stall_timeout, LEAST_SILENCE_SECONDS)):
        ranks = join()
        watchdog = Watchdog(ranks, stall_timeout)
    watchdog.enter("working", math.inf)
    with watchdog:
        yield ranks
