"""Write metrics.jsonl and TensorBoard's events. A log that cannot be written waits in memory, and never ends a run."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from resnet.files import StorageError, retry, write_atomically
from resnet.training.state import TrainState

log = logging.getLogger(__name__)
UNWRITTEN_METRICS = "unwritten_metrics"  # This is a key of a checkpoint's state.
REOPEN_SECONDS = 10.0
_BACKLOG = 50_000  # So many lines take a fifth of the largest header that safetensors reads.


class _Log:
    """It warns once of each outage of its storage, and spaces out the tries to end that."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self._next_try: float | None = None  # It is None while all is well.

    def _fail(self, error: OSError) -> None:
        self._close_file()
        if self._next_try is None:
            log.warning("WARNING: cannot write to %s: %s; training goes on", self._path, error.strerror)
            self._next_try = 0.0  # Most errors strike once.
        else:
            self._next_try = time.monotonic() + REOPEN_SECONDS

    def _may_try(self) -> bool:
        return self._next_try is None or time.monotonic() >= self._next_try

    def _recover(self) -> None:
        if self._next_try is not None:
            log.info("Writing to %s works again", self._path)
        self._next_try = None

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()


class MetricsLog(_Log):
    """Lines stay in memory until they are synced. After any error the whole file is written anew."""

    def __init__(self, path: Path, state: TrainState, unwritten: Iterable[str] = ()) -> None:
        super().__init__(path)
        # The file's lines after these steps come from an earlier try, and will be made again.
        self._resumed_at: tuple[int, int] | None = (state.step, state.evaluated_step)
        self._unsynced = deque(_by_step(unwritten, self._resumed_at).values(), _BACKLOG)
        self._lock = threading.Lock()  # The checkpoint thread syncs.
        self.sync()

    def append(self, line: str) -> None:
        with self._lock:
            self._unsynced.append(line)
            try:
                if self._file:
                    self._file.write(line.encode())
                    self._file.flush()
                elif self._may_try():
                    self._rewrite()
            except OSError as error:
                self._fail(error)

    def sync(self) -> list[str]:
        """Return the lines that are still not on disk."""
        with self._lock:
            for _ in range(2):
                try:
                    self._sync()
                    break
                except OSError as error:
                    self._fail(error)
            return list(self._unsynced)

    def close(self) -> None:
        try:
            if self.sync():
                retry(self._rewrite, f"write {self._path}")
        except (OSError, StorageError):
            log.warning("WARNING: %s lacks some lines; the same command restores those of saved steps", self._path)
        self._close_file()

    def _sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
            self._unsynced.clear()
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        try:
            old = self._path.read_text("utf-8", errors="replace").replace("\0", "\n")  # Lost writes leave zeros.
        except FileNotFoundError:
            old = ""
        written = old.splitlines(keepends=True)
        lines = _by_step(written, self._resumed_at) | _by_step(self._unsynced)
        write_atomically(self._path, "".join(lines[key] for key in sorted(lines)))
        if self._resumed_at and (reached := max(_by_step(written), default=[0])[0]) > self._resumed_at[0]:
            log.info("The last try reached step %d, but saved none after %d", reached, self._resumed_at[0])
        self._resumed_at = None
        self._unsynced.clear()
        self._file = self._path.open("ab")
        self._recover()


def _by_step(lines: Iterable[str], up_to: tuple[int, int] | None = None) -> dict[tuple[int, bool], str]:
    """Key whole lines by step and by whether they are of an evaluation. `up_to` has the last step of each kind."""
    found = {}
    for text in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            step, is_evaluation = int(line["step"]), "val/mAP" in line
            if text.endswith("\n") and (up_to is None or step <= up_to[is_evaluation]):
                found[step, is_evaluation] = text
    return found


class EventLog(_Log):
    """After an error a new file is begun, since TensorBoard reads nothing behind a torn record."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "events.out.tfevents.*")
        self._folder = folder
        self._unwritten: deque[bytes] = deque(maxlen=_BACKLOG)
        self._files = 0

    def append(self, event: Event) -> None:
        event.wall_time = time.time()
        self._unwritten.append(event.SerializeToString())
        if self._may_try():
            self._flush()

    def close(self) -> None:
        if self._unwritten:
            self._flush()
        self._close_file()

    def _flush(self) -> None:
        try:
            writer = RecordWriter(self._file or self._begin_file())
            while self._unwritten:
                writer.write(self._unwritten[0])
                self._unwritten.popleft()
            self._recover()
        except OSError as error:
            self._fail(error)

    def _begin_file(self) -> BinaryIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{self._files}"
        self._files += 1
        self._file = (self._folder / name).open("ab", buffering=0)
        RecordWriter(self._file).write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        return self._file
