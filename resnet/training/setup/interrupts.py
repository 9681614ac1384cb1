"""Handle signals and stalls before the first step, where the loop is not yet there to notice them."""

import ctypes
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from resnet.comm.world import World
from resnet.errors import UserError

T = TypeVar("T")
_POLL_SECONDS = 0.25
_UNWINDING_SECONDS = 2.0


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
