"""Values that depend on the step. `step` is the number of updates already made."""

import math
from dataclasses import dataclass

_MOST_DROPS = 4  # of the original's step schedule
_FINAL_NORM_DECAY = 0.997


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    length: int
    decay_step: int
    decay_factor: float
    warmup: int
    warmup_start: float
    warmup_step: int | None = None
    warmup_factor: float | None = None

    def rate(self, step: int) -> float:
        if step < self.warmup:
            return self._warmup_rate(step)
        if self.kind == "cosine":
            progress = (step - self.warmup) / max(self.length - self.warmup, 1)
            return self.peak * (1 + math.cos(math.pi * min(progress, 1))) / 2
        if self.kind == "staircase":
            return self.peak * self.decay_factor ** (step // self.decay_step)
        # A boundary step keeps the higher rate.
        return self.peak * self.decay_factor ** min(max(step - 1, 0) // self.decay_step, _MOST_DROPS)

    def _warmup_rate(self, step: int) -> float:
        if self.warmup_step is None:
            return self.warmup_start + (self.peak - self.warmup_start) * step / self.warmup
        rises = step // self.warmup_step
        if self.warmup_factor is not None:
            return self.warmup_start * math.exp(min(rises * math.log(self.warmup_factor), 700))  # never overflows
        progress = rises / math.ceil(self.warmup / self.warmup_step)
        return self.warmup_start ** (1 - progress) * self.peak**progress


def norm_decay(step: int, fixed: float | None) -> float:
    """Unless fixed, moving statistics cover about the last tenth of the run, so a short one can be evaluated."""
    return min(_FINAL_NORM_DECAY, step / (step + 10)) if fixed is None else fixed


def average_decay(step: int, limit: float) -> float:
    """The warm-up of TensorFlow's ExponentialMovingAverage, which lets the starting weights fade quickly."""
    return min(limit, (1 + step) / (10 + step))
