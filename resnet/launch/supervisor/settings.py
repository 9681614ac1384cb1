"""Read the settings of config.sh that the supervisor acts on."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from resnet.errors import UserError
from resnet.launch.supervisor.policy import Limits


class Settings:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` are all of the batch shell's, with the scheduler's among them."""
        self.variables = variables
        try:
            self.launcher_args = shlex.split(self["LAUNCHER_ARGS"])
        except ValueError:
            raise UserError("LAUNCHER_ARGS has an unmatched quote; see the top of config.sh") from None
        self.ranks = self._number("RANKS", 1)
        self.ranks_per_node = self._number("RANKS_PER_NODE", 1)
        self.threads = self._number("THREADS", 1)
        self.local_scratch = Path(self["LOCAL_SCRATCH"] or f"/tmp/resnet-{self['UID']}")
        self.job_seconds = self._number("JOB_SECONDS", 1)
        self.save_seconds = self._number("SAVE_SECONDS", 0) or 0
        self.startup_seconds = self._number("STARTUP_SECONDS", 1) or 900
        self.retry_seconds = self._number("RETRY_SECONDS", 0) or 0
        self.limits = Limits(retries=self._number("MAX_RETRIES", 0) or 0, blames=self._number("BLAME_LIMIT", 0) or 0)

    def _number(self, name: str, least: int) -> int | None:
        if (text := self[name]) and not (re.fullmatch(r"[0-9]{1,9}", text) and int(text) >= least):
            raise UserError(f"{name}={text}: use a whole number of at least {least}")
        return int(text) if text else None

    def __getitem__(self, name: str) -> str:
        """Return a variable's text, which is empty if it is not set."""
        return self.variables.get(name, "")
