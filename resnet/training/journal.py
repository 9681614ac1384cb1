"""The files in which rank 0 records a run: settings.json, metrics.jsonl and TensorBoard events."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from resnet.checkpoints.lock import unwritable
from resnet.config.train import TrainConfig
from resnet.files import atomic_writer, write_atomically
from resnet.training.progress import Progress
from resnet.training.trackers import open_trackers

log = logging.getLogger(__name__)
METRICS_FILE = "metrics.jsonl"
SETTINGS_FILE = "settings.json"


class Journal:
    def __init__(self, config: TrainConfig, progress: Progress) -> None:
        self._folder = Path(config.model_dir)
        settings = dataclasses.asdict(config)
        with _writing_in(self._folder):
            write_atomically(self._folder / SETTINGS_FILE, json.dumps(settings, indent=1) + "\n")
            forget_after(self._folder / METRICS_FILE, progress)
            self._metrics = (self._folder / METRICS_FILE).open("ab", buffering=0)
        self._log_dir = Path(config.log_dir or config.model_dir)
        with _writing_in(self._log_dir):
            self._log_dir.mkdir(parents=True, exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
            self._events = RecordWriter((self._log_dir / name).open("ab", buffering=0))
        self._add_event(Event(file_version="brain.Event:2"))
        # TensorBoard drops what earlier tries logged from this step on.
        self._add_event(Event(step=progress.step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._trackers = open_trackers(list(filter(None, config.trackers.split(","))), self._folder, settings)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        with _writing_in(self._folder):
            self._metrics.write(json.dumps({"step": step, **line}).encode() + b"\n")
        event = Event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._add_event(event)
        self._trackers.log(step, values)

    def sync(self) -> None:
        """Before a checkpoint is written, so that a power cut cannot leave it ahead of the metrics."""
        os.fsync(self._metrics.fileno())

    def close(self) -> None:
        self._metrics.close()
        self._events.close()
        self._trackers.close()

    def _add_event(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            if not self._events.closed:
                self._events.write(event.SerializeToString())
        except OSError as error:  # metrics.jsonl has the same figures
            log.warning("WARNING: no more TensorBoard events are written in %s: %s", self._log_dir, error.strerror)
            self._events.close()


def forget_after(path: Path, progress: Progress) -> None:
    """Drop the lines of steps that will be made again, and any that a crash cut short."""
    if not path.exists():
        return
    with path.open("rb") as old, atomic_writer(path) as new:
        for text in old:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                last = progress.evaluated_step if "val/mAP" in line else progress.step
                if text.endswith(b"\n") and line["step"] <= last:
                    new.write(text)


@contextlib.contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unwritable(folder, error) from error
