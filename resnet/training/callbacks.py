"""A user's callbacks: they hear of steps, evaluations and saves, and may ask to stop."""

import inspect
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from resnet.comm.world import World
from resnet.errors import UserError, suggestion

log = logging.getLogger(__name__)
_EVENTS = ("on_step", "on_evaluation", "on_save")


class Callback:
    """Override any of these methods. One that returns True makes all ranks save and stop before the next step."""

    def on_step(self, step: int, metrics: Mapping[str, float]) -> bool | None:
        """This is called after every update. `metrics` has the fields of metrics.jsonl, such as "loss" and "lr"."""
        return None

    def on_evaluation(self, step: int, scores: Mapping[str, float]) -> bool | None:
        """`scores` has the validation metrics, such as "mAP" and "loss"."""
        return None

    def on_save(self, step: int, path: Path) -> bool | None:
        """This is called once a checkpoint is on disk, which may be some steps later."""
        return None


class Callbacks:
    """Calls rank 0's callbacks, always from the loop's thread."""

    def __init__(self, callbacks: Iterable[object], world: World) -> None:
        """Every rank must call this."""
        self._callbacks = world.together(lambda: _checked(callbacks) if world.is_root else [])
        self.exist = world.broadcast(bool(self._callbacks))
        self.hear_steps = any(_overrides(callback, "on_step") for callback in self._callbacks)
        self.want_stop = False
        self._saves: deque[tuple[int, Path]] = deque()
        self._error: BaseException | None = None

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._report_saves()
        self._call("on_step", step, dict(metrics))

    def on_evaluation(self, step: int, scores: Mapping[str, float]) -> None:
        self._report_saves()
        self._call("on_evaluation", step, dict(scores))

    def note_save(self, step: int, path: Path) -> None:
        """The writer's thread calls this."""
        self._saves.append((step, path))

    def finish(self) -> None:
        """Call this after the last save. A callback's error is raised only now, so that it costs no training."""
        self._report_saves()
        if self._error:
            raise self._error

    def _report_saves(self) -> None:
        while self._saves:
            self._call("on_save", *self._saves.popleft())

    def _call(self, event: str, *arguments: object) -> None:
        for callback in self._callbacks:
            if self._error or not hasattr(callback, event):
                continue
            try:
                answer = getattr(callback, event)(*arguments)
            except (Exception, SystemExit) as error:
                log.warning("A callback failed in %s, so the run saves and stops", event)
                self._error, answer = error, True
            # Only True counts, since a callback may end in a call that returns a count.
            self.want_stop |= answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(np.all(answer)))


def _overrides(callback: object, event: str) -> bool:
    method = getattr(callback, event, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, event)


def _checked(callbacks: Iterable[object]) -> list[object]:
    if not isinstance(callbacks, Iterable):
        raise UserError("callbacks takes a list, as in callbacks=[EarlyStopping()]")
    listed = list(callbacks)
    for callback in listed:
        if isinstance(callback, type):
            raise UserError(f"the callback {callback.__name__} is a class; give an object, {callback.__name__}()")
        if not any(_overrides(callback, event) for event in _EVENTS):
            raise UserError(f"the callback {callback!r} would never be called; give it any of {', '.join(_EVENTS)}")
        for event in (event for event in _EVENTS if hasattr(callback, event)):
            try:
                inspect.signature(getattr(callback, event)).bind("step", "values")
            except TypeError:
                expected = inspect.signature(getattr(Callback, event)).parameters
                raise UserError(f"a callback's {event} must take ({', '.join(expected)})") from None
        for name in dir(callback):
            if name.startswith("on_") and name not in _EVENTS and callable(getattr(callback, name)):
                log.warning("WARNING: a callback's %s is never called%s", name, suggestion(name, _EVENTS))
    return listed
