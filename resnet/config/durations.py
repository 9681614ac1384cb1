"""Lengths of training, in steps or epochs, and lengths of time."""

import re
from typing import Any

Duration = int | str  # It is a number of steps, or text such as "2.5epochs".

_EPOCHS = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:e|ep|epochs?)", re.ASCII)
_UNITS = re.compile(r"(\d+\.?\d*)\s*([smhd]?)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)", re.ASCII)
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: Any) -> Duration:
    text = str(value).strip()
    if text.isascii() and text.isdecimal():
        return int(text)
    if match := _EPOCHS.fullmatch(text):
        return f"{match[1]}epochs" if float(match[1]) else 0
    raise ValueError("use a number of steps such as 4400, or of epochs such as 2.5epochs")


def parse_positive_duration(value: Any) -> Duration:
    duration = parse_duration(value)
    if duration == 0:
        raise ValueError("use at least one step")
    return duration


def parse_run_length(value: Any) -> Duration:
    return -1 if str(value).strip() == "-1" else parse_duration(value)


def in_steps(duration: Duration, steps_per_epoch: float) -> int:
    if isinstance(duration, int):
        return duration
    return max(1, round(float(duration.removesuffix("epochs")) * steps_per_epoch))


def parse_seconds(value: Any) -> float:
    """Read 90, 90s, 15m, 12h, 2d or [D-]HH:MM:SS. One colon is refused: schedulers disagree on it."""
    text = str(value).strip()
    if match := _UNITS.fullmatch(text):
        return float(match[1]) * _SECONDS_IN[match[2]]
    if match := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    raise ValueError("use seconds, a unit such as 15m or 12h, or [D-]HH:MM:SS")
