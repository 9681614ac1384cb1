"""Write a TensorBoard profile of a range of steps."""

import contextlib
import logging
from collections.abc import Iterator

import tensorflow as tf

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, steps: str | None, folder: str | None) -> None:
        """`steps` is the value of --profile_steps. Only the rank that has a `folder` records."""
        first, last = map(int, (steps or "1,0").split(","))
        self._steps = range(first, last + 1)
        self._folder = folder
        self._is_running = False

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        if self._folder and number in self._steps and not self._is_running:
            tf.profiler.experimental.start(self._folder)
            self._is_running = True
        with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
            yield
        if number + 1 not in self._steps:
            self.close()

    def is_near(self, number: int) -> bool:
        """Return whether this step or the next is profiled. Steps that overlapped could not be told apart."""
        return number in self._steps or number + 1 in self._steps

    def close(self) -> None:
        if self._is_running:
            self._is_running = False
            tf.profiler.experimental.stop()
            log.info("Wrote a profile in %s", self._folder)
