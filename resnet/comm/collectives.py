"""Sum tensors over ranks inside a TensorFlow graph, through Horovod or mpi4py."""

import functools
import importlib.util
import logging
import os
from typing import Protocol

import numpy as np
import tensorflow as tf

from resnet.comm import world as worlds
from resnet.comm.world import World
from resnet.errors import UserError

log = logging.getLogger(__name__)
_TEST_ELEMENTS, _LONGEST_FAULT = 1 << 18, 300


class Collectives(Protocol):
    size: int
    description: str
    overlaps: bool  # If so, computation goes on while a sum is under way.

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        """Every rank must trace the same calls, with the same names, in the same order."""


class SingleRank:
    size = 1
    description = "one rank, so nothing is averaged"
    overlaps = True

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        return tensor


class _Horovod:
    overlaps = True

    def __init__(self, world: World, cycle_ms: float) -> None:
        # Fusing by time of arrival changes the order of additions from run to run. We fill our own buckets.
        os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
        os.environ.setdefault("HOROVOD_CYCLE_TIME", str(cycle_ms))
        os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # Our watchdog sees more.
        import horovod
        import horovod.tensorflow as hvd

        hvd.init()
        worlds.before_leaving(hvd.shutdown)
        if hvd.size() != world.size:
            raise UserError(
                f"Horovod sees {hvd.size()} ranks and mpi4py {world.size}, so they use different MPI libraries; "
                "rebuild both with scripts/setup.sh, or pass --comm=mpi4py"
            )
        self._hvd = hvd
        self._leaves_gpu = bool(tf.config.get_visible_devices("GPU")) and not hvd.cuda_built()
        self.size = world.size
        self.description = f"averaging through Horovod {horovod.__version__}" + (" with NCCL" * bool(hvd.nccl_built()))

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        with tf.name_scope(name):
            return self._hvd.allreduce(_on_host(tensor) if self._leaves_gpu else tensor, op=self._hvd.Sum, name="sum")


def _on_host(tensor: tf.Tensor) -> tf.Tensor:
    """TensorFlow's own copy waits until a thread asks for it, and then for all that the GPU was given meanwhile."""
    # No public op copies at once. pyproject.toml holds TensorFlow to one release.
    [copy] = tf.compat.v1.get_default_graph().create_op("_CopyFromGpuToHost", [tensor], name="to_host").outputs
    return copy


class _Mpi4py:
    overlaps = False

    def __init__(self, world: World, reason: str) -> None:
        self._world = world
        self.size = world.size
        self.description = f"averaging through mpi4py ({reason})"

    def sum(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        # MPI has no half type. Being stateful keeps the calls in the order in which they were traced.
        wide = tf.cast(tensor, tf.float32) if tensor.dtype == tf.float16 else tensor
        total = tf.numpy_function(self._world.sum, [wide], wide.dtype, stateful=True, name=name)
        return tf.cast(tf.ensure_shape(total, tensor.shape), tensor.dtype)


def connect(world: World, backend: str = "auto", waits_often: bool = True) -> Collectives:
    """Every rank must call this. Horovod's polling costs CPU time, so it is quick only if the graph `waits_often`."""
    if world.mpi is None:
        return SingleRank()
    if backend == "mpi4py":
        reason = "as asked"
    elif all(world.allgather(importlib.util.find_spec("horovod") is not None)):
        world.together(lambda: _check_horovod(world))
        horovod = _Horovod(world, cycle_ms=1 if waits_often else 10)
        if not (fault := _try_a_sum(horovod, world)):
            return horovod
        if backend == "horovod":
            raise worlds.SharedError(
                f"Horovod failed a test: {fault}; rebuild it with scripts/setup.sh, or drop --comm"
            )
        reason = "Horovod failed its test"
        if world.is_root:
            log.warning("WARNING: Horovod failed a test (%s), so mpi4py averages the gradients, which is slower", fault)
    elif backend == "horovod":
        raise worlds.SharedError("Horovod is not installed; run scripts/setup.sh, or pass --comm=mpi4py")
    else:
        reason = "Horovod is not installed"
    plain = _Mpi4py(world, reason)
    if fault := _try_a_sum(plain, world):
        raise worlds.SharedError(f"MPI failed a test: {fault}; load another MPI module, and run scripts/setup.sh again")
    return plain


def _try_a_sum(ranks: Collectives, world: World) -> str | None:
    """Sum known values on every rank's device, in both types that gradients travel in, and return what is wrong."""
    # Each rank has a 1 in every seventh place, so float16 holds the totals of 14,000 ranks exactly.
    places = np.arange(_TEST_ELEMENTS) % 7
    expected, fault = np.bincount(np.arange(world.size) % 7, minlength=7)[places], None
    for kind in (tf.float32, tf.float16):
        own = tf.identity((places == world.rank % 7).astype(kind.as_numpy_dtype))
        try:
            total = tf.function(functools.partial(ranks.sum, name=f"test_{kind.name}"), autograph=False)(own).numpy()
            if len(wrong := np.flatnonzero(total != expected)):
                fault = f"a sum of {kind.name} gave {total[wrong[0]]:g} instead of {expected[wrong[0]]}"
        except tf.errors.OpError as error:
            fault = " ".join(error.message.split())[-_LONGEST_FAULT:]
        if faults := [f"{each} on {world.describe(rank)}" for rank, each in enumerate(world.allgather(fault)) if each]:
            return faults[0]
    return None


def _check_horovod(world: World) -> None:
    if not world.is_thread_safe:
        raise UserError(
            "Horovod needs MPI_THREAD_MULTIPLE, which this MPI does not give; "
            "set MPICH_MAX_THREAD_SAFETY=multiple on a Cray, or pass --comm=mpi4py"
        )
    try:
        importlib.import_module("horovod.tensorflow")
    except (ImportError, OSError, tf.errors.OpError) as error:
        raise UserError(
            f"Horovod is installed but does not load ({str(error).splitlines()[0]}); "
            "rebuild it with scripts/setup.sh, or pass --comm=mpi4py"
        ) from error
