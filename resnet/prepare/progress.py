"""A bar on a terminal, a line now and then in a log."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


class Progress:
    """Shown only where progress is logged: on rank 0 of a command."""

    def __init__(self, what: str, unit: str, total: int | None = None) -> None:
        shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
        self._bar = tqdm(desc=what, unit=f" {unit}", total=total, leave=False, delay=0.3) if shown else None
        self._what, self._unit, self._total = what, unit, total
        self._done = 0
        self._started = self._last_line = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int = 1) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif (now := time.monotonic()) - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(
                tqdm.format_meter(
                    self._done, self._total, now - self._started, ncols=0, prefix=self._what, unit=f" {self._unit}"
                )
            )
