"""Ask NVIDIA's driver about this node's GPUs, and find and load the CUDA libraries that TensorFlow needs."""

import ctypes
import functools
import importlib.util
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Driver:
    cuda_version: tuple[int, int]  # The driver serves versions up to this one.
    gpus: tuple[str, ...] = ()  # It has the UUID or PCI address of each GPU that this process may use.
    error: str | None = None


def query_driver() -> Driver | None:
    """Return None where there is no driver. This makes no context, so it takes no memory on the GPUs."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    version = number.value // 1000, number.value % 1000 // 10
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return Driver(version, error=name.value.decode() if name.value else f"error {status}")
    return Driver(version, tuple(_identify(cuda, index) for index in range(count.value)))


def _identify(cuda: ctypes.CDLL, index: int) -> str:
    device, buffer = ctypes.c_int(), ctypes.create_string_buffer(32)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    # The MIG instances of a card have one PCI address, and only this call tells them apart.
    if hasattr(cuda, "cuDeviceGetUuid_v2") and cuda.cuDeviceGetUuid_v2(buffer, device) == 0:
        return f"GPU-{uuid.UUID(bytes=buffer.raw[:16])}"
    cuda.cuDeviceGetPCIBusId(buffer, len(buffer), device)
    return buffer.value.decode()


# Each library with its folder among NVIDIA's wheels, dependencies first.
_WHEELS = {
    "libcudart.so.12": "cuda_runtime",
    "libnvJitLink.so.12": "nvjitlink",
    "libnvrtc.so.12": "cuda_nvrtc",
    "libcublasLt.so.12": "cublas",
    "libcublas.so.12": "cublas",
    "libcufft.so.11": "cufft",
    "libcusparse.so.12": "cusparse",
    "libcusolver.so.11": "cusolver",
    "libcudnn.so.9": "cudnn",
}
_NOT_ASKED_FOR_BY_TENSORFLOW = ("libnvJitLink.so.12", "libnvrtc.so.12")
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096


@dataclass(frozen=True)
class Library:
    name: str
    path: Path | None = None  # It is None if the library did not load.
    error: str | None = None  # This is the loader's complaint, if the file is there.


@functools.cache
def load() -> tuple[Library, ...]:
    """Call it before importing TensorFlow, which then uses what is loaded.

    TensorFlow's search path leaves out cuSOLVER's wheel, so by itself it lists no GPU. cuDNN's leaves out NVRTC's.
    """
    # XLA takes the ptxas on PATH before the wheel's, and a CUDA 13 toolkit's cannot compile for a P100 or V100.
    if ptxas := _in_wheel("cuda_nvcc/bin/ptxas"):
        os.environ["PATH"] = os.pathsep.join([str(ptxas.parent), os.environ.get("PATH", os.defpath)])
    return tuple(load_one(name, _locate(name, wheel)) for name, wheel in _WHEELS.items())


def load_one(name: str, path: Path | None = None) -> Library:
    """Without a path, the system's loader searches for it."""
    try:
        handle = ctypes.CDLL(str(path or name))._handle
    except OSError as error:
        is_absent = str(error).startswith(f"{name}: cannot open")
        return Library(name, error=None if is_absent else str(error))
    if path is None:
        folder = ctypes.create_string_buffer(_PATH_MAX)
        ctypes.CDLL(None).dlinfo(ctypes.c_void_p(handle), _RTLD_DI_ORIGIN, folder)
        path = Path(os.fsdecode(folder.value), name)
    return Library(name, path)


def missing() -> list[Library]:
    """Return the libraries that did not load, and without which TensorFlow lists no GPU."""
    return [library for library in load() if not library.path and library.name not in _NOT_ASKED_FOR_BY_TENSORFLOW]


def nccl() -> Library:
    """Find NCCL without loading it, since Horovod may have been built for the site's own."""
    return Library("libnccl.so.2", _locate("libnccl.so.2", "nccl"))


def files_with_gpu_code() -> dict[str, Path]:
    """For each installed product whose kernels a training step runs, return a file that has some of them."""
    loaded = {library.name: library.path for library in load()}
    cudnn = loaded["libcudnn.so.9"]  # This file has no kernels itself.
    files = {
        "cuDNN": cudnn and cudnn.with_name("libcudnn_ops.so.9"),
        "cuBLAS": loaded["libcublas.so.12"],
        "NCCL": nccl().path,
        "TensorFlow": _in_package("tensorflow", "libtensorflow_framework.so.2"),
        "Horovod": _in_package("horovod", "tensorflow/mpi_lib*.so"),
    }
    return {product: path for product, path in files.items() if path}


def _locate(name: str, wheel: str) -> Path | None:
    """Search in TensorFlow's own order, so that a site's modules win over the wheels."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return _first_file([Path(folder, name) for folder in folders]) or _in_wheel(f"{wheel}/lib/{name}")


def _in_wheel(name: str) -> Path | None:
    return _first_file([Path(folder, "nvidia", name) for folder in sys.path])


def _first_file(paths: list[Path]) -> Path | None:
    # Unlike Path.is_file, this passes over a folder that we may not enter.
    return next((path.absolute() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def _in_package(package: str, pattern: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return next(Path(spec.origin).parent.glob(pattern), None) if spec and spec.origin else None
