"""These values depend on the step. `step` is the number of updates already made."""

import math

from resnet.config.resolved import ScheduleConfig
from resnet.parts.schedules import SCHEDULES


def learning_rate(config: ScheduleConfig, step: int) -> float:
    if step >= config.warmup:
        return float(SCHEDULES.bind(config.lr_schedule)(config.lr, step))
    start, peak = config.lr_warmup, config.lr
    if not config.lr_warmup_decay_step:
        return start + (peak - start) * step / config.warmup
    rises = step // config.lr_warmup_decay_step
    if config.lr_warmup_decay_factor:
        # The limit prevents an overflow.
        return start * math.exp(min(rises * math.log(config.lr_warmup_decay_factor), 700))
    progress = rises / math.ceil(config.warmup / config.lr_warmup_decay_step)
    return start ** (1 - progress) * peak**progress


def batch_norm_decay(step: int, decay: float, warms_up: bool) -> float:
    """With warm-up, moving statistics cover about the last tenth of the run, so a short one can be evaluated."""
    return min(decay, step / (step + 10)) if warms_up else decay


def ema_decay(step: int, limit: float) -> float:
    """This is the warm-up of TensorFlow's ExponentialMovingAverage, which lets the starting weights fade quickly."""
    return min(limit, (1 + step) / (10 + step))
