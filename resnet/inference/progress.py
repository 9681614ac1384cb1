"""A count of images: a bar on a terminal, a line now and then in a log."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, total: int | None = None) -> None:
        self.done = 0
        self._total = total
        self._last_line = time.monotonic()
        # With no total, results are being printed as they come, and a bar on the same terminal would garble them.
        self._has_bar = (
            sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and bool(total or not sys.stdout.isatty())
        )
        self._bar = tqdm(total=total, unit=" images", leave=False, disable=not self._has_bar)

    def advance(self, images: int) -> None:
        self.done += images
        self._bar.update(images)
        if not self._has_bar and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%d%s images", self.done, f" of {self._total}" if self._total else "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *unused: object) -> None:
        self._bar.close()
