"""The job script's shell runs commands on the host for us. scripts/lib/job.sh is the other end."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Any, BinaryIO

from resnet.config.secrets import without_secrets
from resnet.files import as_system_text
from resnet.launch import shell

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
