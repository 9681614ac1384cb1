"""The layers of a training step that XLA compiles, for NHWC with known shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.fused import gradients
from resnet.model.layers import BatchStatistics, PlainLayers
from resnet.parts.layers import Parameter, Unit

_SMALL_BATCH, _FEW_POSITIONS = 16, 16_384
_POSITIONS_TO_FOLD = 16  # With fewer for each filter, the work on the kernel outweighs that on the map.


def folds_norm(unit: Unit, shape: Sequence[int]) -> bool:
    """Whether a step in half precision saves bytes by folding a unit's batch norm into its kernel, for this input."""
    batch, height, width, channels = shape
    positions = batch * height * width / unit.stride**2
    return unit.size == 1 and unit.filters >= 2 * channels and positions >= _POSITIONS_TO_FOLD * unit.filters


def _every(stride: int, x: Tensor) -> Tensor:
    return x[:, ::stride, ::stride] if stride > 1 else x


class FusedLayers(PlainLayers):
    def conv(self, name: str, x: Tensor, filters: int, size: int, stride: int = 1) -> Tensor:
        # A small batch waits for the host to start each convolution. XLA can put a matrix product in a CUDA graph.
        is_small = x.shape[0] <= _SMALL_BATCH and x.shape[:-1].num_elements() <= _FEW_POSITIONS * stride**2
        if self._backend.step_paths.cuda_graphs and size == 1 and is_small:
            # The kernel is read as stored, with a row for each filter, so its gradient needs no transpose either.
            stored = tf.transpose(self._values[f"{name}/kernel"], [3, 0, 1, 2])
            x, kernel = _every(stride, x), tf.cast(tf.reshape(stored, [filters, -1]), x.dtype)
            y = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), kernel, transpose_b=True)
            return tf.reshape(y, [*x.shape[:-1], filters])
        return super().conv(name, x, filters, size, stride)

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self._normalise(self._statistics, name, x, rectify=False) if self._statistics else super().norm(name, x)

    def norm_relu(self, name: str, x: Tensor) -> Tensor:
        if self._statistics:
            return self._normalise(self._statistics, name, x, rectify=True)
        return super().norm_relu(name, x)

    def relu(self, x: Tensor) -> Tensor:
        return gradients.relu(x)

    def conv_norm(self, unit: Unit, x: Tensor) -> Tensor:
        if not (self._statistics and x.dtype != tf.float32 and folds_norm(unit, x.shape)):
            return super().conv_norm(unit, x)
        kernel, (gamma, beta) = self._values[f"{unit.conv}/kernel"], self._variables(unit.norm, "gamma", "beta")
        y, *batch = gradients.conv_batch_norm(_every(unit.stride, x), kernel, gamma, beta, self._epsilon)
        self._statistics.note(unit.norm, batch)
        return y

    def grouped_conv(self, name: str, x: Tensor, filters: int, size: int, stride: int, groups: int) -> Tensor:
        return super().conv(name, x, filters, size, stride)

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-6) -> Tensor:
        gamma, beta = self._variables(name, "gamma", "beta")
        return gradients.layer_norm(x, gamma, beta, epsilon, tf.float32 if x.shape.rank == 2 else self._dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return gradients.gelu(x)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return gradients.gelu_tanh(x)

    def max_pool(self, x: Tensor) -> Tensor:
        return gradients.max_pool(x)

    def apply(self, function: Callable[..., Any], *inputs: Tensor | Parameter) -> Tensor:
        y, batch = super().apply(function, *inputs), next(x.shape[0] for x in inputs if not isinstance(x, Parameter))
        return tf.ensure_shape(y, [batch, *y.shape[1:]])  # A user's ops may have lost the batch size.

    def _may_fuse_attention(self) -> bool:
        return self._backend.step_paths.fused_attention

    def _normalise(self, statistics: BatchStatistics, name: str, x: Tensor, rectify: bool) -> Tensor:
        gamma, beta = self._variables(name, "gamma", "beta")
        y, total, squares = gradients.batch_norm(x, gamma, beta, self._epsilon, rectify)
        statistics.note_sums(name, total, squares, x.shape[:-1].num_elements())
        return y
