"""Rank 0 records a run in settings.json, versions.json, metrics.jsonl and TensorBoard events."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from resnet import version
from resnet.checkpoints import file, folder
from resnet.checkpoints.history import METRICS_FILE
from resnet.checkpoints.lock import write_in
from resnet.config.resolved import ResolvedSettings
from resnet.files import write_atomically
from resnet.training.reporting.logs import UNWRITTEN_METRICS, EventLog, MetricsLog
from resnet.training.reporting.trackers import Trackers
from resnet.training.state import TrainState

log = logging.getLogger(__name__)
SETTINGS_FILE = "settings.json"
VERSIONS_FILE = "versions.json"
_PLACES = ("data_dir", "model_dir", "log_dir")


class RunLogger:
    """Once a run has a checkpoint, its settings and versions are those of the newest, not of a later command."""

    def __init__(self, config: ResolvedSettings, settings: Mapping[str, Any], state: TrainState) -> None:
        self._model_dir = model_dir = Path(config.model_dir)
        self._config, self._settings, self._first_step = config, settings, state.step
        self._code = {"version": version.VERSION, "commit": version.commit()}
        log.info("Code: resnet-horovod %s, commit %s", self._code["version"], self._code["commit"] or "unknown")
        resumed = folder.path_for(model_dir, state.step)
        saved = file.read_state(resumed) if resumed in folder.oldest_first(model_dir) else {}
        if saved:  # Folders may have moved, and `evaluate` finds the records through them.
            has_same_data = saved.get("validation") in (None, "", state.validation)
            settings = saved["settings"] | {name: settings[name] for name in _PLACES if has_same_data}
        else:
            record_version(model_dir, state.step, self._code)
        self._write_settings(settings)
        self._metrics = MetricsLog(model_dir / METRICS_FILE, state, saved.get(UNWRITTEN_METRICS, ()))
        self._events = EventLog(Path(config.log_dir))
        # TensorBoard drops what earlier tries logged from this step on.
        self._events.append(Event(step=state.step + 1, session_log=SessionLog(status=SessionLog.START)))
        # On a resume they wait for the first metrics, or they would show the settings of a command that did nothing.
        self._trackers = None if saved else Trackers(config.trackers.split(","), model_dir, settings)

    def record(self, step: int, values: Mapping[str, float], **texts: str) -> None:
        """The `texts` go to metrics.jsonl alone."""
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN.
        self._metrics.append(json.dumps({"step": step, **line, **texts}) + "\n")
        event = Event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._events.append(event)
        if not self._trackers:
            self._trackers = Trackers(self._config.trackers.split(","), self._model_dir, self._settings)
        self._trackers.log(step, values)

    def note_save(self, step: int, settings: Mapping[str, Any]) -> None:
        self._write_settings(settings)
        if step > self._first_step:
            record_version(self._model_dir, self._first_step, self._code)

    def sync(self) -> list[str]:
        """Call this before a checkpoint is written, so that it is never ahead. It returns the lines not on disk."""
        return self._metrics.sync()

    def close(self) -> None:
        self._metrics.close()
        self._events.close()
        if self._trackers:
            self._trackers.close()

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        path = self._model_dir / SETTINGS_FILE
        write_in(self._model_dir, lambda: write_atomically(path, json.dumps(settings, indent=1) + "\n"))


def record_version(model_dir: Path, step: int, code: Mapping[str, str | None]) -> None:
    """Note which code makes the steps after `step`. A long run may be resumed by several."""
    path = model_dir / VERSIONS_FILE

    def update() -> None:
        try:
            entries = [entry for entry in json.loads(path.read_bytes()) if entry["after_step"] < step]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            entries = []
        if not (entries and code.items() <= entries[-1].items()):
            entries.append({"after_step": step, **code})
        write_atomically(path, json.dumps(entries, indent=1) + "\n")

    write_in(model_dir, update)
