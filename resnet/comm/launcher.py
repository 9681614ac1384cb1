"""Read what the launcher says it started, or start ranks on this machine. Nothing here touches MPI."""

import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

# In order of trust: under mpirun inside a Slurm job, the SLURM_* values describe mpirun's daemons.
_VARIABLES = (
    ("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MVAPICH's mpirun", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("a PMI launcher", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
SIZE_VARIABLE = "RESNET_WORLD_SIZE"  # The launchers below do not tell the size, so this does.
_RANK_ONLY = (("a PMIx launcher", "PMIX_RANK"), ("aprun", "ALPS_APP_PE"), ("PALS", "PALS_RANKID"))
# Programs that run one command after another. `timeout` or a container's runtime only wraps one.
_SCRIPT_RUNNERS = re.compile(r"(ba|da|z|k|t?c|fi)?sh|(python|perl)[\d.]*|xargs|make|find")


@dataclass(frozen=True)
class Launch:
    name: str | None = None  # It is None for a process that was started by hand.
    rank: int = 0
    size: int | None = None


def detect(environment: Mapping[str, str] = os.environ) -> Launch:
    def number(name: str) -> int | None:
        return int(environment[name]) if environment.get(name, "").isdecimal() else None

    for name, rank_variable, size_variable in _VARIABLES:
        rank, size = number(rank_variable), number(size_variable)
        if rank is not None and size is not None:
            return Launch(name, rank, size)
    for name, rank_variable in _RANK_ONLY:
        if (rank := number(rank_variable)) is not None:
            return Launch(name, rank, number(SIZE_VARIABLE))
    return Launch()


def is_inside_a_ranks_script() -> bool:
    """Return whether the launcher started a script that started us. Other ranks may then be doing other things."""
    own = detect()
    try:
        for parent in psutil.Process().parents():
            if own.name is None or detect(parent.environ()) != own:
                break
            if _SCRIPT_RUNNERS.fullmatch(Path(parent.exe()).name):
                return True
    except psutil.Error:  # The launcher's daemon may be root's.
        pass
    return False


def local_command(ranks: int) -> list[str]:
    """Return what to put before a command to run it as `ranks` ranks, or nothing if there is no launcher."""
    path = local_environment()["PATH"]
    mpiexec = shutil.which("mpiexec", path=path)
    horovodrun = shutil.which("horovodrun", path=path) if importlib.util.find_spec("horovod") else None
    launcher = mpiexec and (horovodrun or mpiexec)
    return [launcher, "-np", str(ranks)] if launcher and ranks > 1 else []


def local_environment() -> dict[str, str]:
    """This environment's programs come first, activated or not. Open MPI may share cores and run as root."""
    permissions = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return {
        **permissions,
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
    }
