"""Matrix products that state their precision.

TensorFlow's own op leaves TF32 to a setting of the whole process, but a training step wants it for the backbone only.
"""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow import Tensor
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2


@contextlib.contextmanager
def tensor_float_32(is_allowed: bool) -> Iterator[None]:
    """Whether a GPU may round float32 to TF32 in the products that run or are compiled within."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(is_allowed)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def contract(a: Tensor, b: Tensor, axes: tuple[int, int], dtype: tf.DType = tf.float32) -> Tensor:
    """Sum the products along one axis of each matrix. The inputs keep all their bits. It has no gradient."""
    numbers = xla_data_pb2.DotDimensionNumbers(lhs_contracting_dimensions=axes[:1], rhs_contracting_dimensions=axes[1:])
    level = xla_data_pb2.PrecisionConfig.HIGHEST if a.dtype == tf.float32 else xla_data_pb2.PrecisionConfig.DEFAULT
    precision = xla_data_pb2.PrecisionConfig(operand_precision=[level, level])
    return xla.dot_general(a, b, numbers, precision, dtype, use_v2=True)


@tf.custom_gradient
def without_tf32(a: Tensor, b: Tensor) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """As tf.matmul, also where the rest of the step may round float32 to TF32."""

    def backward(dy: Tensor) -> tuple[Tensor, Tensor]:
        dy = tf.convert_to_tensor(dy)
        return contract(dy, b, (1, 1), a.dtype), contract(a, dy, (0, 0), a.dtype)

    return contract(a, b, (1, 0), a.dtype), backward
