"""Run one command of the job, such as staging or training, and see that it ends."""

import contextlib
import dataclasses
import math
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from resnet.comm import outcome
from resnet.comm.outcome import Kind, Outcome
from resnet.errors import EXIT_CRASH
from resnet.launch.supervisor.batch_shell import BatchShell, Settings, say
from resnet.launch.supervisor.launchers import Launcher
from resnet.launch.supervisor.verdict import StepResult

POLL_SECONDS = 0.2
_CLOSING_SECONDS = 60  # After a good end, the ranks get this long to flush and exit.
_NFS_CACHE_SECONDS = 60  # Another host's heartbeat can take this long to show.
_OUTPUT_BYTES = 1 << 20


@dataclasses.dataclass
class Timer:
    """It tells when to end a step. It counts polls, so that time spent suspended is not held against the step."""

    startup: float  # The first heartbeat must come within so many seconds.
    silence: float  # So many may pass between two heartbeats.
    patience: float  # So many may pass from a fault to the launcher's exit.
    heartbeat: int | None = None
    _quiet: float = 0
    _lingering: float = 0

    def tick(self, seconds: float, heartbeat: int | None, outcomes: Sequence[Outcome], proofs: int) -> None:
        self._quiet += seconds
        if heartbeat not in (None, self.heartbeat):
            self.heartbeat, self._quiet = heartbeat, 0
        if any(entry.kind not in (Kind.FINISHED, Kind.STOPPED) for entry in outcomes):
            self._lingering += seconds / self.patience
        elif len(outcomes) >= proofs:
            self._lingering += seconds / _CLOSING_SECONDS

    @property
    def is_silent(self) -> bool:
        return self._quiet >= (self.startup if self.heartbeat is None else self.silence)

    @property
    def is_lingering(self) -> bool:
        return self._lingering >= 1


class Steps:
    def __init__(self, shell: BatchShell, settings: Settings, job_dir: Path) -> None:
        self.shell, self.settings, self.job_dir = shell, settings, job_dir
        self.run_dir, self.code = job_dir.parent.parent, job_dir / "code"
        self.variables = {"RESNET_JOB_TOKEN": uuid.uuid4().hex}  # Every step gets these.
        self.show_in_container([str(self.run_dir), settings["PWD"]])

    def show_in_container(self, paths: Sequence[str]) -> None:
        """container.sh binds each folder, and the folder around anything else."""
        if self.settings["CONTAINER_IMAGE"] and paths:
            lines = [self.shell.ask("realpath", option, "--", *paths) for option in ("-ms", "-m")]
            name = "RESNET_CONTAINER_PATHS"
            self.variables[name] = "\n".join(filter(None, [self.variables.get(name), *lines]))

    def in_environment(self, *command: str) -> list[str]:
        """Return the command as it runs in the container, if there is one."""
        in_container = ["bash", str(self.code / "scripts/lib/container.sh")]
        return [*(in_container if self.settings["CONTAINER_IMAGE"] else []), *command]

    def python(self, *arguments: str) -> list[str]:
        program = self.settings["CONTAINER_PYTHON" if self.settings["CONTAINER_IMAGE"] else "host_python"]
        return self.in_environment(program, *arguments)

    def module(self, name: str, *arguments: str) -> list[str]:
        """Run a module of the job's copy of the code."""
        return self.python(str(self.code / "scripts/lib/from_snapshot.py"), name, *arguments)

    def new_folder(self, name: str) -> Path:
        """Each step has its own, so that a rank that outlives its try cannot speak for the next."""
        folder = (
            self.job_dir / "steps" / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{name}-{uuid.uuid4().hex[:4]}"
        )
        with contextlib.suppress(OSError):  # Then the step leaves no outcome, which is a crash.
            folder.mkdir(parents=True)
        return folder

    def run(
        self,
        folder: Path,
        command: Sequence[str],
        should_end: Callable[[], bool],
        launcher: Launcher | None = None,
        per_node: bool = False,
        stall_timeout: float = 0,
    ) -> StepResult:
        """Run `command` here, or under `launcher`. `should_end` is asked at each poll."""
        startup = self.settings.startup_seconds if launcher else math.inf
        silence = max(startup, stall_timeout + _NFS_CACHE_SECONDS) if stall_timeout else math.inf
        launcher = launcher or Launcher()
        timer = Timer(startup, silence, launcher.patience)
        start_of_output = self._log_size()
        self._start(folder, command, launcher, per_node)
        while (status := self.shell.poll()) is None:
            proofs = len(launcher.layout) if per_node else 1
            timer.tick(POLL_SECONDS, outcome.last_heartbeat(folder), outcome.read_all(folder), proofs)
            if should_end() or timer.is_silent or timer.is_lingering:
                self.shell.request("end_step")
            time.sleep(POLL_SECONDS)
        if timer.is_silent or timer.is_lingering:
            status = EXIT_CRASH  # The launcher's status would tell only of our signal.
        has_started = outcome.last_heartbeat(folder) is not None
        if timer.is_silent and has_started:
            say(f"rank 0 showed no sign of life for {silence:g} s")
        elif timer.is_silent:
            say(f"the ranks did not start and connect in {startup} s (STARTUP_SECONDS); try `resnet doctor` under MPI")
        if (output := self._output(start_of_output))[-1:] not in ("", "\n"):
            self.shell.request("log_line", "")  # A launcher that is killed leaves its line open.
        return StepResult(status, outcome.read_all(folder), has_started, timer.is_silent, output)

    def kill_strays(self, hosts: Iterable[str]) -> list[str]:
        """Kill what our steps have left on this host and, over ssh, on `hosts`. Returns those that answered."""
        script = self.code / "scripts/lib/kill_strays.sh"
        return self.shell.ask("bash", script, self.variables["RESNET_JOB_TOKEN"], *hosts).split()

    def _start(self, folder: Path, command: Sequence[str], launcher: Launcher, per_node: bool) -> None:
        variables = self.variables | launcher.variables(per_node) | {outcome.FOLDER_VARIABLE: str(folder)}
        paths = [name for name in ("PATH", "LD_LIBRARY_PATH") if self.settings[name]]
        exports = list(dict.fromkeys([*paths, *self.shell.ask("variables_for_ranks").split(), *variables]))
        words = [*launcher.command(per_node, exports), *command]
        self.shell.request("start_step", launcher.patience, len(variables), *map("=".join, variables.items()), *words)

    def _log_size(self) -> int:
        with contextlib.suppress(OSError):
            return (self.run_dir / "train.log").stat().st_size
        return 0

    def _output(self, start: int) -> str:
        with contextlib.suppress(OSError), (self.run_dir / "train.log").open("rb") as log:
            log.seek(max(start, self._log_size() - _OUTPUT_BYTES))
            return os.fsdecode(log.read())
        return ""
