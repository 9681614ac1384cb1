"""Work out how many threads a rank may run without fighting its neighbours for cores."""

import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from resnet.comm.world import World

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def thread_count(world: World, environment: Mapping[str, str] = os.environ) -> int:
    """Every rank must call this."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    neighbours = [cores for host, cores in zip(world.hosts, world.allgather(own), strict=True) if host == world.host]
    return share_of_cores(own, neighbours, environment, _container_quota())


def share_of_cores(
    own: Collection[int], on_host: Sequence[Collection[int]], environment: Mapping[str, str], quota: float = math.inf
) -> int:
    """`on_host` has the affinity of every rank on this host, this one included."""
    if asked := _positive(environment.get("OMP_NUM_THREADS", "").partition(",")[0]):
        return min(asked, len(own))
    users = Counter(core for cores in on_host for core in cores)
    share = min(sum(1 / users[core] for core in own), quota / len(on_host))
    # Under mpirun one Slurm task may hold all of a node's ranks, so this is only an upper limit.
    share = min(share, _positive(environment.get("SLURM_CPUS_PER_TASK", "")) or share)
    return max(1, int(share + 1e-6))


def _positive(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0


def _container_quota() -> float:
    try:
        allowed, period = _CGROUP_LIMIT.read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):
        return math.inf
