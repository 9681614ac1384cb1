"""Start TensorFlow quietly, with this rank's share of the cores and its own GPU."""

import contextlib
import gc
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from resnet.comm import cuda, devices, gpu_faults, memory, self_check, xla_settings
from resnet.comm.allocation import gpu_allocation, select_gpus
from resnet.comm.devices import Device, Gpu
from resnet.comm.threads import thread_count
from resnet.comm.world import World
from resnet.config.execution import FastPaths
from resnet.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Runtime:
    threads: int
    gpu: str | None = None
    paths: FastPaths = FastPaths()  # A run may take these.
    gpu_memory: int | None = None  # So many bytes were free at the start.
    cache_key: str = ""  # It is a secret that this user has for this kind of device and these libraries.

    def __str__(self) -> str:
        return f"{self.gpu or 'CPU'}, {self.threads} thread{'s' * (self.threads > 1)}"


_prepared: tuple[int, int] | None = None
_hides_gpus = False
_found: Device | None = None
_started: Runtime | None = None


def prepare_tensorflow(world: World, device: str = "auto") -> tuple[int, int]:
    """Settle this rank's threads and its place on the host. All ranks make the first call together."""
    global _prepared, _hides_gpus
    if _prepared is None:
        _prepared = thread_count(world), world.local_rank
    if device == "cpu" and _found is None:
        _hides_gpus = True
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    return _prepared


def find_device(world: World, keeps_programs: bool = False) -> Device:
    """Import TensorFlow and choose this rank's GPU, but do not open it. This calls `prepare_tensorflow`."""
    global _found
    if _found is None:
        _, local_rank = prepare_tensorflow(world)
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow leaves it off on AVX2, where it helps too
        if not _hides_gpus:
            select_gpus(world.host, local_rank)
        with _stderr_held_back():
            driver = None if _hides_gpus else cuda.query_driver()
            if driver and driver.gpus:
                cuda.load()
            with _collector_paused():
                _import_without_keras()
            with xla_settings.keeping_programs() if keeps_programs else contextlib.nullcontext():
                _found = _choose(world.host, local_rank, driver)
    return _found


def start_tensorflow(world: World | None = None, paths: FastPaths | None = None) -> Runtime:
    """Call this before importing anything that imports TensorFlow. It calls `prepare_tensorflow`."""
    global _started
    if _started is None:
        world = world or World()
        threads, _ = prepare_tensorflow(world)
        device = find_device(world)
        if device.own and device.fault:
            log.warning("WARNING: using the CPU, since %s", device.fault)
        with _stderr_held_back():
            _started = _configure(threads, device.gpu, paths)
    return _started


def start_for_training(world: World, device: str, trial: self_check.Trial | None = None) -> Runtime:
    """Every rank must call this, with the value of --device. It raises on all if one lacks a GPU that it should have.

    With a `trial`, the runtime has only the fast paths that pass the self-check.
    """
    prepare_tensorflow(world, device)
    found = world.allgather(find_device(world, keeps_programs=trial is not None))
    devices.require_gpus(world, found, device)
    if world.is_root:
        if any(each.gpu for each in found):
            log.info("Devices: %s", devices.summary(found))
        for caution in devices.cautions(found, device):
            log.warning("WARNING: %s", caution)
    gpu = found[world.rank].gpu
    paths, key = self_check.sound_paths(world, gpu, trial) if trial else (self_check.possible_paths(gpu), "")
    runtime = start_tensorflow(world, paths)
    if device == "cpu":
        world.together(_check_gpus_are_hidden)
    if trial and trial.deterministic and (gpu or trial.xla):
        import tensorflow as tf

        tf.config.experimental.enable_op_determinism()  # It tells XLA too, which then tunes nothing.
    return replace(runtime, paths=paths, cache_key=key)


def may_fuse_attention(precision: str) -> bool:
    """Inference needs the self-check only for this. The first time, that takes some seconds."""
    if not (_found and _prepared and self_check.possible_paths(_found.gpu).fused_attention and precision != "float32"):
        return False
    alone = World()
    alone.local_rank = _prepared[1]
    return self_check.sound_paths(alone, _found.gpu, self_check.Trial(precision))[0].fused_attention


def has_started() -> bool:
    return _started is not None


def gpu_index(local_rank: int, visible: int) -> int:
    """A scheduler may show each task only its own GPU, so the local rank can be past the last."""
    return local_rank % visible


def _import_without_keras() -> None:
    """TensorFlow imports Keras if it can, and Keras imports SciPy and Matplotlib: a third of the start-up.

    Our graphs use none of them, and `import keras` or `tf.keras` still works afterwards.
    """
    if "keras" in sys.modules or "tensorflow" in sys.modules:
        return
    sys.modules["keras"] = None  # type: ignore[assignment]
    try:
        import tensorflow as tf
    finally:
        del sys.modules["keras"]
    # TensorFlow would have added this path, for `import tensorflow.keras`.
    if keras := importlib.util.find_spec("keras"):
        tf.__path__.insert(0, str(Path(str(keras.origin)).parent / "_tf_keras"))
    tf.__path__[:] = filter(None, tf.__path__)


def _choose(host: str, local_rank: int, driver: cuda.Driver | None) -> Device:
    import tensorflow as tf

    if _hides_gpus:
        return Device(host, fault="an earlier --device=cpu hid this process's GPUs; start a new process")
    found = Device(host, has_driver=driver is not None, allocation=gpu_allocation())
    details = list(map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")))
    if not details:
        return replace(found, fault=gpu_faults.why_none_is_listed(driver))
    identities = dict(enumerate(driver.gpus if driver else ()))
    architectures = [
        10 * major + minor for major, minor in (each.get("compute_capability", (0, 0)) for each in details)
    ]
    names = [each.get("device_name", "unknown") for each in details]
    listed = tuple(Gpu(i, name, identities.get(i), architectures[i]) for i, name in enumerate(names))
    own = listed[gpu_index(local_rank, len(listed))]
    fault = gpu_faults.why_unusable(driver, own.model, own.architecture) if driver and own.architecture else None
    return replace(found, listed=listed, own=own, fault=fault)


def _configure(threads: int, chosen: Gpu | None, paths: FastPaths | None) -> Runtime:
    import tensorflow as tf

    tf.get_logger().setLevel(logging.ERROR)
    gpu = tf.config.list_physical_devices("GPU")[chosen.index] if chosen else None
    try:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        # On a CPU each op already fills the cores; a second at a time only evicts its data.
        tf.config.threading.set_inter_op_parallelism_threads(2 if gpu else 1)
        tf.config.set_visible_devices(gpu or [], "GPU")
        if gpu:
            tf.config.experimental.set_memory_growth(gpu, True)
            # It would move scores, so only a training step turns it on.
            tf.config.experimental.enable_tensor_float_32_execution(False)
            if paths:
                xla_settings.tune_for_gpu(paths.cuda_graphs)
        else:  # Grappler takes seconds over our graphs and makes a CPU step no faster.
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    except RuntimeError:
        log.info("TensorFlow was already running, so it keeps its threads and devices")
    tf.constant(0)  # This opens the devices, which is noisy too.
    return Runtime(threads, str(chosen), gpu_memory=memory.free_on_gpu(chosen.index)) if chosen else Runtime(threads)


def _check_gpus_are_hidden() -> None:
    import tensorflow as tf

    if tf.config.get_visible_devices("GPU"):
        raise UserError("--device=cpu comes too late, since TensorFlow already uses a GPU here; start a new process")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """TensorFlow's import leaves hardly any garbage, and searching for it takes a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _stderr_held_back() -> Iterator[None]:
    """TensorFlow's libraries write before any log level applies. Show that only on failure, or on request."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    sys.stderr.flush()
    real = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(real, held.read())
            raise
        finally:
            os.dup2(real, 2)
            os.close(real)
