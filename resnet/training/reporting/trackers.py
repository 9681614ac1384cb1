"""Copy the metrics to MLflow and Weights & Biases.

Each client lives in a process of its own, so that whatever it does (raise, hang, exit) leaves training alone.
"""

import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from resnet.config.secrets import without_secrets

log = logging.getLogger(__name__)
CLOSE_SECONDS = 20.0
_BACKLOG = 10_000
_CLIENT = Path(__file__).with_name("tracker_client.py")


class _Tracker:
    def __init__(self, name: str, model_dir: Path, settings: Mapping[str, Any]) -> None:
        self._name = name
        self._has_warned = False
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, "-P", _CLIENT, name, model_dir],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        self.send({key: without_secrets(value) if isinstance(value, str) else value for key, value in settings.items()})
        threading.Thread(target=self._feed, daemon=True).start()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def send(self, message: Mapping[str, Any]) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(json.dumps(dict(message), default=str))
        else:
            self._warn("it does not keep up")

    def finish(self) -> None:
        self._lines.put(None)

    def wait(self, deadline: float) -> None:
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self._warn("it did not finish in time")
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join(1)

    def _feed(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._lines.get, None):
                print(line, file=pipe, flush=True)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as problems:
            for problem in problems:
                self._warn(problem.strip())
        if status := self._process.wait():
            self._warn(f"its process ended with status {status}")

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s is missing metrics (%s); metrics.jsonl has them all", self._name, without_secrets(problem))


class Trackers:
    """This never raises. Only `close` waits, and for CLOSE_SECONDS at most."""

    def __init__(self, names: Sequence[str], model_dir: Path, settings: Mapping[str, Any]) -> None:
        """A resumed run goes on with the tracker runs that `model_dir` records."""
        self._trackers = []
        for name in dict.fromkeys(filter(None, names)):
            if find_spec(name) is None:
                log.warning("%s is not installed; in a clone of resnet-horovod run: pip install '.[%s]'", name, name)
                continue
            try:
                self._trackers.append(_Tracker(name, model_dir, settings))
            except OSError as error:
                log.warning("%s did not start (%s); training goes on without it", name, error)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.send({"step": step, "values": dict(values)})

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for tracker in self._trackers:
            tracker.finish()
        while self._trackers:
            self._trackers.pop().wait(deadline)
