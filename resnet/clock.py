"""The time from which a budget and a time limit count."""

import contextlib
import time
from collections.abc import Iterator

import psutil

_began: float | None = None


def elapsed() -> float:
    """Return the seconds since this process began, or since `counting_from_now`."""
    return time.time() - (_began or psutil.Process().create_time())


@contextlib.contextmanager
def counting_from_now() -> Iterator[None]:
    """This is for a call in a process that may have run for hours, such as a notebook's."""
    global _began
    before, _began = _began, time.time()
    try:
        yield
    finally:
        _began = before
