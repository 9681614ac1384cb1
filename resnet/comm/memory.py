"""Find out how much more memory a rank may take, on its host and on its GPU."""

import contextlib
import ctypes
import math
import os
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

# For each version of control groups: its controller and folder, the files of limit and use, and droppable use.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def spare_on_host(ranks_on_host: int, environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> float:
    """This rank's share, in bytes. A job that passes its own limit is killed, however much the node has free."""
    used = psutil.Process().memory_info()
    shared = min([psutil.virtual_memory().available, *_spare_in_cgroups(root)]) / ranks_on_host
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]  # Grid Engine's h_vmem sets this.
    own = address_space - used.vms if address_space > 0 else math.inf
    return max(min(shared, own, _granted_by_slurm(environment) / ranks_on_host - used.rss), 0)


def free_on_gpu(index: int) -> int | None:
    """Other jobs may hold a part of the card. This opens it."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with contextlib.suppress(OSError, AttributeError):
        cuda = ctypes.CDLL("libcudart.so.12")
        if cuda.cudaSetDevice(index) == 0 and cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0:
            return free.value or None
    return None


def _granted_by_slurm(environment: Mapping[str, str]) -> float:
    """Some sites enforce it without control groups. Slurm writes 0 for all of a node."""

    def number(name: str) -> int:
        return int(environment[name]) if environment.get(name, "").isdecimal() else 0

    megabytes = number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    return megabytes << 20 or math.inf


def _spare_in_cgroups(root: Path) -> Iterator[int]:
    """A limit on any group above this process's binds it too."""
    with contextlib.suppress(OSError):
        own = dict(line.split(":", 2)[1:] for line in (root / "proc/self/cgroup").read_text().splitlines())
        for controller, mount, limit, use, droppable in _CGROUPS:
            group = Path(own.get(controller, "/").lstrip("/"))
            for folder in (root / mount / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # A group without a limit has the word "max".
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int((folder / use).read_text()) + int(counts[droppable])
