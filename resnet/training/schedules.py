"""The learning rate and the decays of moving averages. `step` is the number of updates already made."""

import math

from resnet.config.resolved import ResolvedSettings, Run
from resnet.errors import UserError
from resnet.parts.schedules import SCHEDULES

_FINAL_BATCH_NORM_DECAY = 0.997


def learning_rate(run: Run, step: int) -> float:
    settings = run.settings
    start, peak = scaled(settings.lr_warmup, settings), scaled(settings.lr, settings)
    if step >= settings.warmup:
        return float(SCHEDULES.bind(run.schedule)(peak, step))
    if not settings.lr_warmup_decay_step:
        return start + (peak - start) * step / settings.warmup
    rises = step // settings.lr_warmup_decay_step
    if settings.lr_warmup_decay_factor:
        # The limit prevents an overflow.
        return start * math.exp(min(rises * math.log(settings.lr_warmup_decay_factor), 700))
    progress = rises / math.ceil(settings.warmup / settings.lr_warmup_decay_step)
    return start ** (1 - progress) * peak**progress


def scaled(rate: float, settings: ResolvedSettings) -> float:
    """With --lr_base_batch, a rate grows with the global batch."""
    return rate * (settings.global_batch_size / settings.lr_base_batch if settings.lr_base_batch else 1)


def check_warmup(settings: ResolvedSettings) -> None:
    if settings.warmup and settings.lr_warmup_decay_factor and not settings.lr_warmup_decay_step:
        raise UserError("--lr_warmup_decay_factor is the factor of each stair; give --lr_warmup_decay_step too")
    if settings.warmup and settings.lr_warmup_decay_step and settings.lr and not settings.lr_warmup:
        raise UserError("stairs cannot rise from --lr_warmup=0; start higher, or drop --lr_warmup_decay_step")


def batch_norm_decay(step: int, fixed: float | None) -> float:
    """By default, moving statistics cover about the last tenth of the run, so that a short one can be evaluated."""
    return min(_FINAL_BATCH_NORM_DECAY, step / (step + 10)) if fixed is None else fixed


def ema_decay(step: int, limit: float) -> float:
    """This is the warm-up of TensorFlow's ExponentialMovingAverage, which lets the starting weights fade quickly."""
    return min(limit, (1 + step) / (10 + step))
