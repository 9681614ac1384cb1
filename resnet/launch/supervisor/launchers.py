"""Write the commands that start ranks: Open MPI's mpirun, MPICH's and Intel's mpiexec, Cray's aprun and PALS."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from resnet.comm.launcher import SIZE_VARIABLE
from resnet.errors import UserError
from resnet.launch.supervisor.batch_shell import BatchShell


@dataclass(frozen=True)
class Launcher:
    """This one starts a single process on our own host."""

    layout: Mapping[str, int] = field(default_factory=lambda: {"localhost": 1})  # It counts each host's ranks.
    threads: int | None = None  # With None, each rank takes its share of its own host.

    patience = 3  # It gets so many seconds to end by itself. mpirun would wait 15 minutes for a silent host.

    @property
    def name(self) -> str:
        return ""

    @property
    def may_be_open_mpi(self) -> bool:
        return False

    def variables(self, per_node: bool) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}

    def command(self, per_node: bool, exports: Sequence[str]) -> list[str]:
        """Start every rank, or one process on each node. `exports` names the variables that they need."""
        return []


@dataclass(frozen=True, kw_only=True)
class Mpirun(Launcher):
    program: str
    kind: str  # It is "openmpi", "hydra", "aprun" or "pals".
    arguments: Sequence[str] = ()  # These come from LAUNCHER_ARGS.
    as_root: bool = False

    @property
    def name(self) -> str:
        return Path(self.program).name

    @property
    def may_be_open_mpi(self) -> bool:
        return self.kind == "openmpi"

    def variables(self, per_node: bool) -> dict[str, str]:
        # aprun and PALS do not tell the ranks how many they are.
        return super().variables(per_node) | {SIZE_VARIABLE: str(sum(self._counts(per_node).values()))}

    def command(self, per_node: bool, exports: Sequence[str]) -> list[str]:
        counts = self._counts(per_node)
        total, first, depth = sum(counts.values()), next(iter(counts.values())), self.threads or 1
        hosts = ",".join(f"{host}:{count}" for host, count in counts.items())
        options: list[object]
        if self.kind == "aprun":
            options = ["-n", total, "-N", first, "-d", depth, "-cc", "none"]
        elif self.kind == "pals":
            options = ["-n", total, "--ppn", first, "--depth", depth, "--cpu-bind", "depth", "--label"]
        elif self.kind == "hydra":
            options = ["-n", total, "-hosts", hosts, "-prepend-rank", "-genvall"]
        else:  # Without --host, a build that does not know the scheduler puts every rank on the first node.
            options = ["-np", total, "--host", hosts, "--oversubscribe", "--bind-to", "none", "--tag-output"]
            options += ["--allow-run-as-root"] if self.as_root else []
            options += [word for name in exports for word in ("-x", name)]
        return [self.program, *map(str, options), *self.arguments]

    def _counts(self, per_node: bool) -> Mapping[str, int]:
        return dict.fromkeys(self.layout, 1) if per_node else self.layout


def identify(shell: BatchShell, names: Sequence[str]) -> tuple[str, str]:
    """Return the path and the kind of the first of these launchers that is installed."""
    if not (program := shell.find(*names)):
        raise UserError(f"{' or '.join(names)} was not found; add its module to MODULES_LOAD, or set LAUNCHER")
    if Path(program).name == "aprun":
        return program, "aprun"
    if "/pals/" in program:
        return program, "pals"
    return program, "openmpi" if re.search(r"Open ?(MPI|RTE)", shell.run(program, "--version").output) else "hydra"
