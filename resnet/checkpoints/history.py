"""Read a run's metrics.jsonl, which may still be growing."""

import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resnet.errors import UserError

log = logging.getLogger(__name__)
METRICS_FILE = "metrics.jsonl"
CHANGES = "changes"  # This key of a run's settings tells which of them changed midway.
# Lines and checkpoints have this key. Scores before that step do not compare with theirs.
SCORED_SINCE = "scored_since"
Line = dict[str, Any]


@dataclass(frozen=True)
class History:
    training: list[Line]
    validation: list[Line]

    @property
    def restarts(self) -> list[int]:
        lines = [*self.training, *self.validation]
        return sorted({line["resumed_from"] for line in lines if isinstance(line.get("resumed_from"), int)})

    @property
    def scored_since(self) -> int:
        return int(self.validation[-1].get(SCORED_SINCE, 0)) if self.validation else 0

    def comparable_scores(self) -> dict[int, float]:
        """Return validation mAP by step, since the validation records or the way of scoring them last changed."""
        return {step: score for step, score in zip(*self.series("val/mAP"), strict=True) if step >= self.scored_since}

    def series(self, key: str) -> tuple[list[int], list[float]]:
        """Return the steps and the values, where the value is a finite number."""
        lines = self.validation if key.startswith("val/") else self.training
        kept = [line for line in lines if isinstance(line.get(key), int | float) and math.isfinite(line[key])]
        return [line["step"] for line in kept], [line[key] for line in kept]


def read_history(path: Path) -> History:
    training, validation, damaged = {}, {}, 0
    try:
        with path.open("rb") as file:
            for text in filter(bytes.strip, file):
                line = _parse(text)
                if line is None:
                    damaged += 1
                    continue
                if "loss" in line:
                    training[line["step"]] = line
                if any(key.startswith("val/") for key in line):
                    validation[line["step"]] = line
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); check its permissions") from None
    if damaged:
        log.warning("%s: left out %d unfinished or damaged line(s)", path, damaged)
    return History(*([lines[step] for step in sorted(lines)] for lines in (training, validation)))


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
