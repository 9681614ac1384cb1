"""Say why a rank cannot train on a GPU, and name the cure."""

import os
import re
import subprocess
import sys

from resnet.comm import cuda, fatbin
from resnet.comm.cuda import Driver

_INSTALL = "run scripts/setup.sh --cuda (with pip: pip install '.[cuda]')"
_CURES = {"Horovod": "load a CUDA 12 toolkit, unset HOROVOD_BUILD_CUDA_CC_LIST and run scripts/setup.sh --cuda"}
_LIST_GPUS = """import sys
sys.modules["keras"] = None
from resnet.comm import cuda
cuda.load()
import tensorflow
tensorflow.config.list_physical_devices()"""
_PATIENCE_SECONDS = 120


def why_none_is_listed(driver: Driver | None) -> str:
    if driver is None:
        return (
            "there is no NVIDIA driver (libcuda.so.1); use a GPU node, "
            "and give a container its GPUs (CONTAINER_GPUS=true, --nv or --gpus)"
        )
    if not driver.gpus:
        answer = f"the driver offers no GPU ({driver.error or 'it counts none'})"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"{answer} with CUDA_VISIBLE_DEVICES={visible!r}; check that variable, and nvidia-smi on the node"
        return f"{answer}; ask the scheduler for one, and check nvidia-smi on the node"
    if missing := cuda.missing():
        names = ", ".join(library.name + (f" ({library.error})" if library.error else "") for library in missing)
        return f"{names} cannot be loaded; {_INSTALL}"
    return f"TensorFlow lists none of the driver's GPUs; {_INSTALL}, and look with TF_CPP_MIN_LOG_LEVEL=0"


def why_unusable(driver: Driver, model: str, architecture: int) -> str | None:
    """TensorFlow lists such a GPU, and would fail only in the first step, with a message that names no cause."""
    if driver.cuda_version < (12, 0):
        major, minor = driver.cuda_version
        return f"the driver serves CUDA {major}.{minor} and TensorFlow needs 12; ask the site for driver 525 or later"
    for product, path in cuda.files_with_gpu_code().items():
        if fatbin.lacks(path, architecture):
            return (
                f"{product} has no code for the {model} (sm_{architecture}): "
                f"{path} holds {fatbin.describe(fatbin.codes(path))}; {_cure(product, architecture)}"
            )
    return None


def _cure(product: str, architecture: int) -> str:
    if architecture < 60:
        return "TensorFlow needs a P100 or a later card"
    return _CURES.get(product, f"{_INSTALL}, and keep other copies of {product} off LD_LIBRARY_PATH")


def tensorflows_reason() -> str | None:
    """Return TensorFlow's last complaint about GPUs. That takes a new process, since its log level is fixed by now."""
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        output = subprocess.run(
            [sys.executable, "-c", _LIST_GPUS],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        ).stderr
    except (OSError, subprocess.TimeoutExpired):
        return None
    # The first sentence of each warning or error; what follows points to TensorFlow's own install guide.
    complaints = re.findall(r"^[WE]\d{4} [^\]]*\] (.+?)(?:\. |\.?$)", output, re.MULTILINE)
    return complaints[-1] if complaints else None
