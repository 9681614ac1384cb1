"""`Scheduler` is what the supervisor needs from a scheduler, and `Local` stands in where there is none."""

import abc
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from resnet.comm.allocation import GRANT_VARIABLE, short_name, usable_gpus
from resnet.errors import UserError
from resnet.launch.supervisor import launchers, layout
from resnet.launch.supervisor.launchers import Launcher, Mpirun
from resnet.launch.supervisor.policy import End
from resnet.launch.supervisor.steps import Steps


class Scheduler(abc.ABC):
    ENDING_SIGNALS: tuple[str, ...] = ("TERM", "INT", "HUP")  # Any other signal asks to save and requeue.
    USES_SSH = False
    hosts_know_their_gpus = False  # If so, they do not need the batch shell's CUDA_VISIBLE_DEVICES.

    def __init__(self, steps: Steps, job_id: str) -> None:
        self.steps, self.shell, self.settings, self.job_id = steps, steps.shell, steps.settings, job_id

    @abc.abstractmethod
    def launcher(self, uses_gpus: bool) -> Launcher:
        """Lay the ranks out on the allocation: one for each granted GPU, if there are any and the job `uses_gpus`."""

    @abc.abstractmethod
    def seconds_left(self) -> int | None:
        """Return what remains of the allocation, if it has an end."""

    @abc.abstractmethod
    def requeue(self, hosts: Sequence[str], without: Sequence[str]) -> End | None:
        """Have the job, which is now on `hosts`, run again. None if that cannot be done."""

    def is_ending(self) -> bool:
        return any(name in self.ENDING_SIGNALS for name in self.shell.signals)

    def is_cancelled(self) -> bool:
        """Return whether the job is to end for good."""
        return self.is_ending()

    def read_hosts(self, path: str) -> dict[str, int]:
        reply = self.shell.run("head", "-c", layout.MAX_HOST_FILE + 1, "--", path)
        if reply.status:
            raise UserError(f"cannot read the host file {path}")
        return layout.parse_host_file(os.fsencode(reply.output), path)

    def place_ranks(self, slots: Mapping[str, int], gpus: Mapping[str, int], default: int) -> dict[str, int]:
        """`default` is the number of ranks for a job without GPUs."""
        if self.settings.ranks_per_node and not self.settings.ranks:
            return dict.fromkeys(slots, self.settings.ranks_per_node)
        return layout.spread(gpus or slots, self.settings.ranks or sum(gpus.values()) or default)

    def pass_on_grant(self, hosts: Iterable[str], granted: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """Tell the ranks the names of each host's GPUs, and return how many each host has."""
        if gpus := layout.gpus_on(hosts, {host: len(names) for host, names in granted.items()}):
            entries = (f"{short_name(host)}={','.join(names)}" for host, names in granted.items())
            self.steps.variables[GRANT_VARIABLE] = " ".join(entries)
            self.hosts_know_their_gpus = True
        return gpus

    def mpirun(self, ranks: Mapping[str, int], threads: int | None, names: Sequence[str] = ()) -> Mpirun:
        chosen = self.settings["LAUNCHER"]
        program, kind = launchers.identify(self.shell, [chosen] if chosen else names or ("mpirun", "mpiexec"))
        if self.hosts_know_their_gpus and len(ranks) > 1 and kind != "openmpi":
            self.shell.request("unset", "CUDA_VISIBLE_DEVICES")  # Otherwise every host would be sent this one's.
        arguments, as_root = self.settings.launcher_args, self.settings["EUID"] == "0"
        return Mpirun(ranks, threads, program=program, kind=kind, arguments=arguments, as_root=as_root)


class Local(Scheduler):
    """This machine, or the hosts of a file."""

    USES_SSH = True

    def launcher(self, uses_gpus: bool) -> Launcher:
        file = self.settings["HOSTFILE"]
        slots = self.read_hosts(file) if file else {"localhost": (uses_gpus and self._count_gpus()) or 1}
        ranks = self.place_ranks(slots, {}, sum(slots.values()))
        if sum(ranks.values()) == 1 and not file and not self.settings["LAUNCHER"]:
            return Launcher(ranks, self.settings.threads)
        return self.mpirun(ranks, self.settings.threads)

    def seconds_left(self) -> None:
        return None

    def requeue(self, hosts: Sequence[str], without: Sequence[str]) -> None:
        return None

    def _count_gpus(self) -> int:
        return len(usable_gpus(self.settings.variables, self.settings["HOSTNAME"], self.shell.ask("nvidia-smi", "-L")))


def clock_seconds(text: str) -> int | None:
    """Read a scheduler's [D-][[HH:]MM:]SS. None for a word such as UNLIMITED."""
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text.strip())):
        return None
    parts = reversed(match[2].split(":"))
    return int(match[1] or 0) * 86400 + sum(int(part) * 60**place for place, part in enumerate(parts))
