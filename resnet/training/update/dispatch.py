"""Hand work to the device quickly and from other threads, so that a GPU never waits for the host."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import tensorflow as tf

T = TypeVar("T")
# A launch queues work on the device, and returns a function that waits for the result. It may call its argument
# once the work leaves the host's cores free.
Launch = Callable[[Callable[[], None]], Callable[[], T]]


class Job(Generic[T]):
    def __init__(self, launch: Launch[T], previous: threading.Event | None, pool: ThreadPoolExecutor | None) -> None:
        self.is_launched, self.leaves_cores_free = threading.Event(), threading.Event()
        self.ended_at = math.inf  # This is read from time.perf_counter.

        def run() -> T:
            try:
                if previous:
                    previous.wait()
                wait = launch(self.leaves_cores_free.set)
            finally:
                self.is_launched.set()
                self.leaves_cores_free.set()
            result = wait()
            self.ended_at = time.perf_counter()
            return result

        self.result: Callable[[], T] = pool.submit(run).result if pool else run


class Dispatcher:
    """Launches jobs in order. One thread can wait for a result while the other launches the next job."""

    def __init__(self, in_background: bool) -> None:
        """Unless `in_background`, a job runs when its result is asked for."""
        self._pool = ThreadPoolExecutor(2, "update") if in_background else None  # It ends when it is collected.
        self._last: threading.Event | None = None

    def submit(self, launch: Launch[T]) -> Job[T]:
        job = Job(launch, self._last, self._pool)
        self._last = job.is_launched
        return job


class GraphFunction:
    """A tf.function without the matching of arguments, which costs a millisecond or more in each call.

    Arguments are structures of tensors, arrays and None. It traces once for each set of their shapes and types.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = tf.function(function, autograph=False)
        self._traces: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves = tf.nest.flatten(arguments)
        key = tuple(None if leaf is None else (tuple(leaf.shape), leaf.dtype) for leaf in leaves)
        tensors = [leaf if isinstance(leaf, tf.Tensor) else tf.constant(leaf) for leaf in leaves if leaf is not None]
        if key not in self._traces:
            self._traces[key] = self._function.get_concrete_function(*arguments)
        trace = self._traces[key]
        # No public call skips the matching. pyproject.toml holds TensorFlow to one release.
        return trace._call_flat(tensors, trace.captured_inputs)


@GraphFunction
def to_host(tensors: Any) -> Any:
    """A graph waits only for the work that was queued before it. `numpy()` would wait for the next step as well."""
    with tf.device("CPU"):
        return tf.nest.map_structure(lambda each: None if each is None else tf.identity(each), tensors)
