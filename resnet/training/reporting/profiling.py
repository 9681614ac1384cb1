"""Write a TensorBoard profile of a range of steps, and measure the use of memory and GPUs."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from types import ModuleType

import psutil
import tensorflow as tf

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, steps: str | None, folder: str | None) -> None:
        """`steps` is the value of --profile_steps. Only the rank that has a `folder` records."""
        first, last = map(int, (steps or "1,0").split(","))
        self._steps = range(first, last + 1)
        self._folder = folder
        self._is_running = False

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        if self._folder and number in self._steps and not self._is_running:
            tf.profiler.experimental.start(self._folder)
            self._is_running = True
        with tf.profiler.experimental.Trace("train", step_num=number, _r=1):
            yield
        if number + 1 not in self._steps:
            self.close()

    def is_near(self, number: int) -> bool:
        """Return whether this step or the next is profiled. Steps that overlapped could not be told apart."""
        return number in self._steps or number + 1 in self._steps

    def close(self) -> None:
        if self._is_running:
            self._is_running = False
            tf.profiler.experimental.stop()
            log.info("Wrote a profile in %s", self._folder)


_GIB = 2**30


def system_use() -> dict[str, float]:
    """Return what can be measured here. Never raises."""
    values: dict[str, float] = {}
    with contextlib.suppress(Exception):
        memory = psutil.virtual_memory()
        values["system/host_memory_gib"] = (memory.total - memory.available) / _GIB
        values["system/host_memory_percent"] = memory.percent
        values["system/process_memory_gib"] = psutil.Process().memory_info().rss / _GIB
    with contextlib.suppress(Exception):
        if nvml := _started_nvml():
            for index in range(nvml.nvmlDeviceGetCount()):
                values |= _measure_gpu(nvml, index)
    return values


@functools.cache
def _started_nvml() -> ModuleType | None:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # The extra, the driver or a GPU is missing.
        return None
    return pynvml


def _measure_gpu(nvml: ModuleType, index: int) -> dict[str, float]:
    probes = {
        "percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GIB,
        "watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    values = {}
    for name, probe in probes.items():
        with contextlib.suppress(nvml.NVMLError):  # A partitioned GPU, for one, reports no utilisation.
            values[f"system/gpu{index}_{name}"] = float(probe(nvml.nvmlDeviceGetHandleByIndex(index)))
    return values
