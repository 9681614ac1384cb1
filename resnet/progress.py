"""Show progress as a bar on a terminal or in a notebook, or as a line now and then in a log."""

import logging
import sys
import time

from tqdm import tqdm

log = logging.getLogger(__name__)
_SECONDS_BEFORE_BAR = 0.3
_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """It is shown in a notebook, and where progress is logged, which is on rank 0 of a command."""

    def __init__(self, what: str, unit: str, total: int | None = None, *, beside_results: bool = False) -> None:
        """With `beside_results`, results are printed meanwhile, which a bar on the same terminal would garble."""
        is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty() and not (beside_results and sys.stdout.isatty())
        self._bar = None
        if shown or is_notebook:
            self._bar = tqdm(desc=what, unit=f" {unit}", total=total, leave=False, delay=_SECONDS_BEFORE_BAR)
        self._what, self._unit, self._total = what, unit, total
        self.done = 0
        self._started = self._last_line = time.monotonic()

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        elif (now := time.monotonic()) - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(
                tqdm.format_meter(
                    self.done, self._total, now - self._started, ncols=0, prefix=self._what, unit=f" {self._unit}"
                )
            )
