"""Use every core of a rank, with results in order and little held in memory."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from resnet.comm.threads import thread_count
from resnet.comm.world import World

T = TypeVar("T")
R = TypeVar("R")
# Decoders release Python's lock, so threads keep a few cores busy; more need processes, which are slow to start.
_MOST_THREADS = 2
_IMAGES_WORTH_PROCESSES = 1000


def own_cores(world: World) -> int:
    """Every rank must call this. It ignores OMP_NUM_THREADS, which many sites set to 1 for numerical libraries."""
    return thread_count(world, {**os.environ, "OMP_NUM_THREADS": ""})


class Pool:
    def __init__(self, executor: Executor, workers: int) -> None:
        self._executor = executor
        self._ahead = 2 * workers + 2

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        pending: collections.deque[Future[R]] = collections.deque()
        for item in items:
            pending.append(self._executor.submit(function, item))
            if len(pending) >= self._ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextlib.contextmanager
def start_pool(workers: int, images: int | None = None) -> Iterator[Pool]:
    """Give the number of `images` to allow processes; functions and items must then be picklable."""
    executor: Executor
    if workers > _MOST_THREADS and (images or 0) >= _IMAGES_WORTH_PROCESSES:
        # Not forked: that is unsafe beside MPI and TensorFlow.
        executor = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
    else:
        executor = ThreadPoolExecutor(workers)
    try:
        yield Pool(executor, workers)
    finally:
        executor.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
