"""What the launcher says it started, read from the environment before MPI is touched."""

import os
import re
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
SIZE_VARIABLE = "RESNET_WORLD_SIZE"  # for the launchers below, which do not tell it
_RANK_ONLY = (("a PMIx launcher", "PMIX_RANK"), ("aprun", "ALPS_APP_PE"), ("PALS", "PALS_RANKID"))
# Programs that run one command after another. `timeout` or a container's runtime only wraps one.
_SCRIPT_RUNNERS = re.compile(r"(ba|da|z|k|t?c|fi)?sh|(python|perl)[\d.]*|xargs|make|find")


@dataclass(frozen=True)
class Launch:
    name: str | None = None  # None: started by hand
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
    """Whether the launcher started a script and that started us, so that other ranks may be doing other things."""
    own = detect()
    try:
        for parent in psutil.Process().parents():
            if own.name is None or detect(parent.environ()) != own:
                break
            if _SCRIPT_RUNNERS.fullmatch(Path(parent.exe()).name):
                return True
    except psutil.Error:  # the launcher's daemon may be root's
        pass
    return False
