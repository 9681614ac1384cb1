"""Choose and load a compiled library, and give its ops their shapes."""

import functools
import logging
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from resnet.errors import UserError
from resnet.model.kernels.build import INSTRUCTION_SETS, library_path

log = logging.getLogger(__name__)


class Kernels:
    """For float32 NHWC tensors of known shape. A `norm` from `measure` puts batch norm and ReLU before the op."""

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self._library = tf.load_op_library(str(library_path(instruction_set)))

    def measure(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
        """The norm, the mean and the Bessel-corrected variance."""
        return self._call("Measure", [None, gamma.shape, gamma.shape], x=x, gamma=gamma, beta=beta, epsilon=epsilon)

    def convolve(
        self, x: Tensor, kernel: Tensor, stride: int, norm: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        batch, height, width, _ = x.shape
        shape = [batch, -(-height // stride), -(-width // stride), kernel.shape[-1]]
        return self._call("Convolve", [shape], x=x, kernel=kernel, norm=norm, addend=addend, stride=stride)[0]

    def convolution_gradients(
        self, x: Tensor, kernel: Tensor, dy: Tensor, stride: int, norm: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Of the activated input, and of the kernel."""
        inputs = {"x": x, "kernel": kernel, "dy": dy, "stride": stride}
        (d_kernel,) = self._call("KernelGradient", [kernel.shape], norm=norm, **inputs)
        with tf.control_dependencies([d_kernel]):  # or it would be left until last, and every dy kept
            return self._call("InputGradient", [x.shape], **inputs)[0], d_kernel

    def norm_gradients(self, x: Tensor, norm: Tensor, d_active: Tensor, addend: Tensor | None = None) -> list[Tensor]:
        """Of x, plus the addend; of gamma; and of beta."""
        shapes = [x.shape, x.shape[-1:], x.shape[-1:]]
        return self._call("NormGradient", shapes, x=x, norm=norm, d_active=d_active, addend=addend)

    def _call(self, op: str, shapes: list[Any], **arguments: Any) -> list[Tensor]:
        run = getattr(self._library, f"Resnet{op}{self.instruction_set.title()}")
        outputs = tf.nest.flatten(run(**{name: [] if value is None else value for name, value in arguments.items()}))
        for output, shape in zip(outputs, shapes, strict=True):
            output.set_shape(shape)
        return list(outputs)


def runnable_sets() -> list[str]:
    """The fastest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


@functools.cache
def load(choice: str = "auto") -> Kernels | None:
    """`choice` is a value of --cpu_kernels. None stands for TensorFlow's own ops."""
    if choice == "tensorflow":
        return None
    if choice != "auto":
        return _load(choice)
    best = next(iter(runnable_sets()), None)
    if best is None or not library_path(best).exists():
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
        return Kernels(instruction_set)
    except tf.errors.OpError as error:
        raise UserError(
            f"the CPU kernels do not load ({error.message.splitlines()[0]}); load the compiler module that "
            f"built them, or remove {path} and run `resnet compile`"
        ) from error
