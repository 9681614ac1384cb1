"""The job script's shell runs commands on the host for us. scripts/lib/job.sh is the other end."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from resnet.config.secrets import without_secrets
from resnet.errors import UserError
from resnet.files import as_system_text
from resnet.launch import shell
from resnet.launch.supervisor.policy import Limits

_END_OF_REPLY = re.compile(rb"\0resnet-reply (\d+)\n\Z")


def say(message: str) -> None:
    """The batch shell copies our output to the log."""
    sys.stdout.buffer.write(os.fsencode(as_system_text(f"resnet job: {without_secrets(message)}\n")))
    sys.stdout.buffer.flush()


@dataclass(frozen=True)
class Reply:
    status: int
    output: str


class BatchShell:
    def __init__(self, replies: BinaryIO, requests: BinaryIO) -> None:
        self._replies, self._requests = replies, requests
        self.signals: list[str] = []  # The job had received these at the last `poll`. An entry looks like "USR1".

    def request(self, *words: Any, redirection: str = "") -> Reply:
        """Call a function of job.sh, or a builtin."""
        self._requests.write(os.fsencode(f"\nresnet-request {shell.join(words)} {redirection}\n"))
        self._requests.flush()
        output = bytearray()
        while line := self._replies.readline():
            if end := _END_OF_REPLY.search(line):
                return Reply(int(end[1]), os.fsdecode(bytes(output) + line[: end.start()]))
            output += line
        raise EOFError

    def run(self, *command: Any) -> Reply:
        """The output includes the command's errors."""
        return self.request("run", *command, redirection="2>&1")

    def ask(self, *command: Any) -> str:
        """Return what a command prints. A command that is missing prints nothing."""
        return self.request("run", *command, redirection="2>/dev/null").output.strip()

    def script(self, text: str, *arguments: Any) -> Reply:
        return self.run("bash", "-c", text, "bash", *arguments)

    def find(self, *programs: str) -> str | None:
        """Return the path of the first program that is installed."""
        return next(filter(None, (self.ask("type", "-P", "--", program) for program in programs)), None)

    def variables(self) -> dict[str, str]:
        """Return the shell's variables, exported or not."""
        entries = (entry.partition("=") for entry in self.request("variables").output.split("\0"))
        return {name: value for name, _, value in entries}

    def poll(self) -> int | None:
        """Update `signals`. Returns the step's exit status, once, when it has ended."""
        signals, _, status = self.request("poll").output.partition("\n")
        self.signals = signals.split()
        return int(status) if status else None


class Settings:
    """The supervisor acts on these settings of config.sh."""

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
