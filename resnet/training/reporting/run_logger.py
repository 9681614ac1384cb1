"""The files in which rank 0 records a run: settings.json, versions.json, metrics.jsonl and TensorBoard events."""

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
from resnet.config.resolved import LogConfig
from resnet.files import write_atomically
from resnet.training.reporting.logs import UNWRITTEN_METRICS, EventLog, MetricsLog
from resnet.training.reporting.trackers import open_trackers
from resnet.training.state import TrainState

log = logging.getLogger(__name__)
SETTINGS_FILE = "settings.json"
VERSIONS_FILE = "versions.json"


class RunLogger:
    def __init__(self, config: LogConfig, settings: Mapping[str, Any], state: TrainState) -> None:
        model_dir = Path(config.model_dir)
        write_in(model_dir, lambda: write_atomically(model_dir / SETTINGS_FILE, json.dumps(settings, indent=1) + "\n"))
        record_version(model_dir, state.step)
        resumed = folder.path_for(model_dir, state.step)
        saved = file.read_state(resumed) if resumed in folder.oldest_first(model_dir) else {}
        self._metrics = MetricsLog(model_dir / METRICS_FILE, state, saved.get(UNWRITTEN_METRICS, ()))
        self._events = EventLog(Path(config.log_dir))
        # TensorBoard drops what earlier tries logged from this step on.
        self._events.append(Event(step=state.step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._trackers = open_trackers(list(config.trackers), model_dir, dict(settings))

    def record(self, step: int, values: Mapping[str, float], **texts: str) -> None:
        """The `texts` go to metrics.jsonl alone."""
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        self._metrics.append(json.dumps({"step": step, **line, **texts}) + "\n")
        event = Event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._events.append(event)
        self._trackers.log(step, values)

    def sync(self) -> list[str]:
        """Before a checkpoint is written, so that it is never ahead of the metrics. Returns the lines not on disk."""
        return self._metrics.sync()

    def close(self) -> None:
        self._metrics.close()
        self._events.close()
        self._trackers.close()


def record_version(model_dir: Path, step: int) -> None:
    """Note which code makes the steps after `step`. A long run may be resumed by several."""
    path, code = model_dir / VERSIONS_FILE, {"version": version.VERSION, "commit": version.commit()}
    log.info("Code: resnet-horovod %s, commit %s", code["version"], code["commit"] or "unknown")

    def update() -> None:
        try:
            entries = [entry for entry in json.loads(path.read_bytes()) if entry["after_step"] < step]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            entries = []
        if not (entries and code.items() <= entries[-1].items()):
            entries.append({"after_step": step, **code})
        write_atomically(path, json.dumps(entries, indent=1) + "\n")

    write_in(model_dir, update)
