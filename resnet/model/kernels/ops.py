"""The ops of one compiled library, with their shapes. Tensors are float32, and images NHWC of known shape."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels.build import INSTRUCTION_SETS


class Features(NamedTuple):
    values: Tensor
    moments: Tensor | None = None  # The op that made the values may have measured each channel too.


class Norm(NamedTuple):
    """Batch norm, as the table that source/norm.h describes."""

    table: Tensor
    is_moving: bool = False  # Its statistics do not depend on the batch.


class Packed(NamedTuple):
    """A kernel in the order that the products read."""

    values: Tensor
    sides: tuple[int, ...]  # These are the sides of the kernel before packing, as HWIO.
    winograd: bool
    arithmetic: str


class Kernels:
    """A `norm` puts batch norm and ReLU before a convolution or a pool.

    The two sides of a product are rounded to `precision`, and summed in float32. Int8 is for packed dense
    layers, and leaves the other products to bfloat16 where that is fast, or else to float32.
    """

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set = instruction_set
        self.has_bfloat16 = "avx512_bf16" in INSTRUCTION_SETS[instruction_set]
        self.precision = self._arithmetic = "float32"
        self._library = tf.load_op_library(str(path))
        with tf.init_scope():
            self._nothing = tf.zeros([0])

    def in_precision(self, precision: str) -> Self:
        other = copy.copy(self)
        other.precision = precision
        other._arithmetic = precision if precision != "int8" else "bfloat16" if self.has_bfloat16 else "float32"
        return other

    @property
    def uses_amx(self) -> bool:
        return self.instruction_set == "amx" and self.precision != "float32"

    def norm(self, x: Features, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
        """Return the norm's table, the mean and the Bessel-corrected variance."""
        shapes = [None, gamma.shape, gamma.shape]
        return self._call("Norm", shapes, x=x.values, moments=x.moments, gamma=gamma, beta=beta, epsilon=epsilon)

    def convolve(
        self,
        x: Tensor,
        kernel: Tensor,
        stride: int,
        norm: Norm | None = None,
        addend: Tensor | None = None,
        bias: Tensor | None = None,
        measures: bool = False,
    ) -> Features:
        inputs = {"x": x, "kernel": kernel, "norm": norm, "addend": addend, "bias": bias}
        shapes = [_strided(x, stride, kernel.shape[-1]), None]
        return Features(*self._multiply("Convolve", shapes, stride=stride, measures=measures, **inputs))

    def gradients(
        self, x: Tensor, kernel: Tensor, dy: Tensor, stride: int, norm: Norm | None = None, addend: Tensor | None = None
    ) -> list[Tensor]:
        """Return the gradient of x plus the addend, then those of any norm's gamma and beta, then the kernel's."""
        inputs = {"x": x, "kernel": kernel, "norm": norm, "dy": dy, "stride": stride}
        (d_kernel,) = self._multiply("KernelGradient", [kernel.shape], **inputs)
        row, is_moving = [x.shape[-1] if norm else 0], bool(norm and norm.is_moving)
        with tf.control_dependencies([d_kernel]):  # Otherwise it runs last, and every dy is kept until then.
            dx, *d_norm = self._multiply(
                "InputGradient", [x.shape, row, row], addend=addend, is_moving=is_moving, **inputs
            )
        return [dx, *d_norm, d_kernel] if norm else [dx, d_kernel]

    def pack(self, kernel: Tensor, winograd: bool) -> Packed:
        """The kernel is a convolution's or a dense layer's."""
        kernel, arithmetic = (as_map(kernel), self.precision) if kernel.shape.rank == 2 else (kernel, self._arithmetic)
        (values,) = self._call("Pack", [None], kernel=kernel, winograd=winograd, arithmetic=arithmetic)
        return Packed(values, tuple(kernel.shape), winograd, arithmetic)

    def convolve_packed(
        self,
        x: Tensor,
        kernel: Packed,
        stride: int,
        norm: Norm | None = None,
        addend: Tensor | None = None,
        bias: Tensor | None = None,
        function: str = "none",
    ) -> Tensor:
        """`function` is "relu", "gelu" or "gelu_tanh", and follows the bias and addend. A 1x1 kernel takes any x."""
        inputs = {"x": x, "kernel": kernel.values, "norm": norm, "addend": addend, "bias": bias}
        how = {"sides": kernel.sides, "winograd": kernel.winograd, "stride": stride, "function": function}
        shape = _strided(x, stride, kernel.sides[-1]) if x.shape.rank == 4 else [*x.shape[:-1], kernel.sides[-1]]
        return self._call("ConvolvePacked", [shape], arithmetic=kernel.arithmetic, **inputs, **how)[0]

    def join(self, branch: Tensor, norm: Norm, shortcut: Tensor, shortcut_norm: Norm | None) -> Tensor:
        """relu(norm(branch) + shortcut_norm(shortcut)). These norms have no ReLU of their own."""
        inputs = {"branch": branch, "norm": norm, "shortcut": shortcut, "shortcut_norm": shortcut_norm}
        return self._call("Join", [branch.shape], **inputs)[0]

    def join_gradients(
        self, branch: Tensor, norm: Norm, shortcut: Tensor, shortcut_norm: Norm | None, y: Tensor, dy: Tensor
    ) -> list[Tensor]:
        """Return the gradients of the branch, its gamma and its beta, and then the same of the shortcut."""
        inputs = {"branch": branch, "norm": norm, "shortcut": shortcut, "shortcut_norm": shortcut_norm}
        row, other_row = branch.shape[-1:], branch.shape[-1:] if shortcut_norm else [0]
        shapes = [branch.shape, row, row, branch.shape, other_row, other_row]
        return self._call("JoinGradient", shapes, y=y, dy=dy, is_moving=norm.is_moving, **inputs)

    def max_pool(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        return self._call("MaxPool", [_strided(x, 2, x.shape[-1])], x=x, norm=norm)[0]

    def max_pool_gradients(self, x: Tensor, norm: Norm, dy: Tensor) -> list[Tensor]:
        """Return the gradients of x, gamma and beta."""
        shapes = [x.shape, x.shape[-1:], x.shape[-1:]]
        return self._call("MaxPoolGradient", shapes, x=x, norm=norm, dy=dy, is_moving=norm.is_moving)

    def layer_norm(self, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
        return self._call("LayerNorm", [x.shape], x=x, gamma=gamma, beta=beta, epsilon=epsilon)[0]

    def layer_norm_gradients(self, x: Tensor, gamma: Tensor, dy: Tensor, epsilon: float) -> list[Tensor]:
        """Return the gradients of x, gamma and beta."""
        shapes = [x.shape, gamma.shape, gamma.shape]
        return self._call("LayerNormGradient", shapes, x=x, gamma=gamma, dy=dy, epsilon=epsilon)

    def gelu(self, x: Tensor) -> Tensor:
        return self._call("Gelu", [x.shape], x=x)[0]

    def gelu_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        return self._call("GeluGradient", [x.shape], x=x, dy=dy)[0]

    def attention(self, qkv: Tensor, heads: int) -> Tensor:
        return self._multiply("Attention", [[*qkv.shape[:2], qkv.shape[2] // 3]], qkv=qkv, heads=heads)[0]

    def attention_gradient(self, qkv: Tensor, dy: Tensor, heads: int) -> Tensor:
        return self._multiply("AttentionGradient", [qkv.shape], qkv=qkv, dy=dy, heads=heads)[0]

    def apply_momentum(
        self, weights: tf.Variable, velocity: tf.Variable, gradient: Tensor, rate: Tensor, alpha: float, momentum: float
    ) -> None:
        """v = (v - alpha * w) * momentum + gradient; w -= v * rate."""
        handles = {"weights": weights.handle, "velocity": velocity.handle}
        self._op("ApplyMomentum")(gradient=gradient, rate=rate, alpha=alpha, momentum=momentum, **handles)

    def apply_adamw(self, variables: Sequence[tf.Variable], gradient: Tensor, **numbers: Tensor | float) -> None:
        """`variables` are the weights, the mean and the square. source/optimizers.h has the numbers and the rule."""
        handles = {name: each.handle for name, each in zip(("weights", "mean", "square"), variables, strict=True)}
        self._op("ApplyAdamw")(gradient=gradient, **handles, **numbers)

    def _multiply(self, name: str, shapes: list[Any], **arguments: Any) -> list[Tensor]:
        return self._call(name, shapes, arithmetic=self._arithmetic, **arguments)

    def _call(self, name: str, shapes: list[Any], **arguments: Any) -> list[Tensor]:
        is_eager = tf.executing_eagerly()
        nothing = self._nothing if is_eager else []  # A list would cost an eager op its fast path.
        given: dict[str, Any] = {
            key: nothing if value is None else value.table if isinstance(value, Norm) else value
            for key, value in arguments.items()
        }
        outputs = tf.nest.flatten(self._op(name)(**given))
        for output, shape in () if is_eager else zip(outputs, shapes, strict=True):
            output.set_shape(shape)
        return list(outputs)

    def _op(self, name: str) -> Any:
        return getattr(self._library, f"Resnet{name}{self.instruction_set.title()}")


def as_map(x: Tensor) -> Tensor:
    """A dense layer is a 1x1 convolution of this view of its input, or of its kernel."""
    return tf.reshape(x, [1, 1, -1, x.shape[-1]])


def _strided(x: Tensor, stride: int, channels: int) -> list[int]:
    batch, height, width, _ = x.shape
    return [batch, -(-height // stride), -(-width // stride), channels]
