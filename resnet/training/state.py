"""Where a run stands, apart from its tensors. Every rank holds the same values, and a checkpoint holds them all."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_FIRST_LOSS_SCALE = 2.0**15
_LARGEST_LOSS_SCALE = 2.0**24
_STEPS_BEFORE_DOUBLING = 2000


def first_loss_scale(precision: str) -> float:
    return _FIRST_LOSS_SCALE if precision == "float16" else 1.0


def is_multiple(step: int, interval: int) -> bool:
    """No step is a multiple of an interval of 0."""
    return interval > 0 and step % interval == 0


@dataclass
class TrainState:
    step: int = 0  # This counts the updates that were applied.
    position: int = 0  # This counts the samples taken from the stream, also by skipped steps.
    evaluated_step: int = -1
    best_step: int = -1  # This step has the highest validation mAP so far.
    best_score: float = -1.0
    validation: str = ""  # This is the fingerprint of the validation records.
    scored_since: int = 0  # Scores before this step are of other records or settings.
    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    gradient_norm: float = 64.0  # Compression to fp16 scales by the last update's norm.
    bad_records: list[str] = field(default_factory=list)  # An entry looks like "train 17".

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "TrainState":
        return cls(**{entry.name: saved[entry.name] for entry in dataclasses.fields(cls) if entry.name in saved})

    def uncounted(self, split: str, records: Mapping[int, str]) -> dict[int, str]:
        """Return those unreadable records, each with its reason, that are not yet in `bad_records`."""
        return {record: why for record, why in records.items() if f"{split} {record}" not in self.bad_records}

    def count_evaluation(self, score: float) -> None:
        self.evaluated_step = self.step
        if score > self.best_score or self.best_step == self.step:  # A step is scored again with measured statistics.
            self.best_step, self.best_score = self.step, score

    def has_stalled_for(self, steps: int) -> bool:
        """Return whether an evaluation has just found no gain for this many steps. With 0 it is never true."""
        return 0 < steps <= self.step - self.best_step and self.evaluated_step == self.step and self.best_step >= 0

    def count_update(self, gradient_norm: float, scales_loss: bool) -> None:
        self.step += 1
        self.skipped_in_a_row = 0
        self.gradient_norm = gradient_norm
        self.steps_at_scale += scales_loss
        if self.steps_at_scale >= _STEPS_BEFORE_DOUBLING:
            self.loss_scale, self.steps_at_scale = min(2 * self.loss_scale, _LARGEST_LOSS_SCALE), 0

    def count_skip(self, scales_loss: bool) -> None:
        self.skipped += 1
        # Overflow is how a loss scale finds its level, so it counts as trouble only once the scale is at 1.
        if scales_loss and self.loss_scale > 1:
            self.loss_scale, self.steps_at_scale = self.loss_scale / 2, 0
        else:
            self.skipped_in_a_row += 1
