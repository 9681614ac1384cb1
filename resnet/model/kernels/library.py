"""Choose and load a compiled library."""

import functools
import logging
from pathlib import Path

import tensorflow as tf

from resnet.errors import UserError
from resnet.model.kernels.build import INSTRUCTION_SETS, library_path
from resnet.model.kernels.ops import Kernels

log = logging.getLogger(__name__)


def processor_features() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def runnable_sets() -> list[str]:
    """Return the instruction sets that this processor has, with the fastest first."""
    features = processor_features()
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


@functools.cache
def load(choice: str = "auto") -> Kernels | None:
    """`choice` is a value of --cpu_kernels. None stands for TensorFlow's own ops."""
    if choice == "tensorflow":
        return None
    if choice != "auto":
        return _load(choice)
    best = next((name for name in runnable_sets() if library_path(name).exists()), None)
    if best is None:
        return None
    try:
        return _load(best)
    except UserError as error:
        log.warning("WARNING: %s. Meanwhile TensorFlow's slower ops are used", error)
        return None


def describe(kernels: Kernels | None, choice: str = "auto") -> str:
    if kernels:
        return f"compiled for {kernels.instruction_set}"
    return "TensorFlow's" + "; `resnet compile` makes faster ones" * bool(choice == "auto" and runnable_sets())


def _load(instruction_set: str) -> Kernels:
    path = library_path(instruction_set)
    if instruction_set not in runnable_sets():
        raise UserError(f"this processor lacks {instruction_set}; use --cpu_kernels=auto")
    if not path.exists():
        raise UserError(f"the {instruction_set} kernels of this release are not compiled; run `resnet compile`")
    try:
        return Kernels(instruction_set, path)
    except tf.errors.OpError as error:
        raise UserError(
            f"the CPU kernels do not load ({error.message.splitlines()[0]}); load the compiler module that "
            f"built them, or remove {path} and run `resnet compile`"
        ) from error
