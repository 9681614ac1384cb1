"""Check that this install can train, with the same calls that training makes."""

import importlib.metadata
import platform
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from resnet.comm import launcher, world
from resnet.comm.runtime import start_tensorflow
from resnet.comm.watchdog import Watchdog
from resnet.errors import UserError

_PACKAGES = ("resnet-horovod", "tensorflow", "keras", "horovod", "mpi4py", "numpy")
_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
_PATIENCE_SECONDS = 300
_MOST_RANKS_LISTED = 16


def findings(backend: str, describe_kernels: Callable[[], str]) -> Iterator[tuple[str, str]]:
    """Collective. Yields a topic and what was found; raises UserError at the first fault."""
    yield "python", platform.python_version()
    for package in _PACKAGES:
        yield package, _version(package)
    launch = launcher.detect()
    yield "launcher", f"{launch.name}, {launch.size or 'several'} rank(s)" if launch.name else "none"
    ranks = world.join(always_start_mpi=True)
    yield "MPI library", ranks.mpi.Get_library_version().splitlines()[0].split(",")[0].strip("\0")
    levels = {getattr(ranks.mpi, f"THREAD_{name}"): name for name in _THREAD_LEVELS}
    yield "thread level", f"MPI_THREAD_{levels[ranks.mpi.Query_thread()]}"
    yield "world size", f"{ranks.size} on {len(set(ranks.hosts))} host(s)"
    with Watchdog(ranks, _PATIENCE_SECONDS):
        for rank, runtime in enumerate(ranks.allgather(start_tensorflow(ranks))[:_MOST_RANKS_LISTED]):
            yield "devices", f"{ranks.describe(rank)}: {runtime}"
        for kernels, count in Counter(ranks.allgather(describe_kernels())).items():
            yield "CPU kernels", f"on {count} rank(s), {kernels}"
        yield "allreduce", _try_allreduce(ranks, backend)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _try_allreduce(ranks: world.World, backend: str) -> str:
    import tensorflow as tf

    from resnet.comm.collectives import connect

    collectives = connect(ranks, backend)
    own = tf.fill([1 << 20], ranks.rank + 1.0)
    total = tf.function(lambda tensor: collectives.sum(tensor, "doctor"), autograph=False)(own).numpy()
    expected = ranks.size * (ranks.size + 1) / 2
    if not np.allclose(total, expected):
        raise UserError(f"an allreduce gave {total[0]:g} instead of {expected:g}; rebuild with scripts/setup.sh")
    return f"correct, {collectives.description}"
