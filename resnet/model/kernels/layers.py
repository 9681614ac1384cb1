"""The layers of a network on our compiled kernels, for float32 and NHWC with known shapes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from resnet.model.kernels import gradients
from resnet.model.kernels.ops import Features
from resnet.model.layers import PlainLayers
from resnet.model.structure import MOVING_STATISTICS
from resnet.parts.layers import Unit


class CompiledLayers(PlainLayers):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self._backend.kernels
        self._kernels = self._backend.kernels
        # No allreduce fits inside a kernel, so --sync_bn leaves batch norm to TensorFlow.
        self._fuses_norms = not (self._statistics and self._statistics.across)
        self._last: Features | None = None  # A pre-activation block measures its output for the next.

    def conv(self, name: str, x: Tensor, filters: int, size: int, stride: int = 1) -> Tensor:
        return gradients.convolve(self._kernels, x, self._variables(name, "kernel")[0], stride)

    def dense(self, name: str, x: Tensor, units: int) -> Tensor:
        if x.shape.rank == 2:  # So few rows would not repay packing the kernel.
            return super().dense(name, x, units)
        return gradients.dense(self._kernels, x, *self._variables(name, "kernel", "bias"))

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-6) -> Tensor:
        gamma, beta = self._variables(name, "gamma", "beta")
        if self._backend.folds:  # Setting up a gradient would take longer than the op does for one picture.
            return self._kernels.layer_norm(x, gamma, beta, epsilon)
        return gradients.layer_norm(self._kernels, x, gamma, beta, epsilon)

    def gelu(self, x: Tensor) -> Tensor:
        return gradients.gelu(self._kernels, x)

    def attention(self, x: Tensor, heads: int) -> Tensor:
        return (
            self._kernels.attention(x, heads) if self._backend.folds else gradients.attention(self._kernels, x, heads)
        )

    def patches(self, name: str, x: Tensor, filters: int, size: int) -> Tensor:
        return self._by_picture(partial(super().patches, name, filters=filters, size=size), x)

    def unit_length(self, x: Tensor) -> Tensor:
        return self._by_picture(super().unit_length, x)

    def norm_pool(self, name: str, x: Tensor) -> Tensor:
        if not self._fuses_norms:
            return super().norm_pool(name, x)
        norm = self._batch_norm(name)
        y = gradients.norm_pool(self._kernels, norm, x)
        self._note(name, norm)
        return y

    def preactivation_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor) -> Tensor:
        if not self._fuses_norms:
            return super().preactivation_block(projection, branch, x)
        used = {unit: self._use_of(unit) for unit in filter(None, [projection, *branch])}
        features = self._last if self._last and self._last.values is x else Features(x)
        self._last = gradients.preactivation_block(
            used[projection] if projection else None, [used[unit] for unit in branch], features
        )
        for unit, (norm, _) in used.items():
            self._note(unit.norm, norm)
        return self._last.values

    def residual_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor, shortcut: Tensor) -> Tensor:
        if not self._fuses_norms:
            return super().residual_block(projection, branch, x, shortcut)
        used = {unit: self._use_of(unit) for unit in filter(None, [projection, *branch])}
        y = gradients.residual_block(
            used[projection] if projection else None, [used[unit] for unit in branch], x, shortcut
        )
        for unit, (norm, _) in used.items():
            self._note(unit.norm, norm)
        return y

    def _by_picture(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The last bits of TensorFlow's ops depend on the size of a batch, and those of cached features must not."""
        return tf.concat(list(map(layer, tf.split(x, len(x)))), 0) if self._backend.folds else layer(x)

    def _use_of(self, unit: Unit) -> gradients.Unit:
        [kernel] = self._variables(unit.conv, "kernel")
        return self._batch_norm(unit.norm), gradients.Convolution(self._kernels, kernel, unit.stride)

    def _batch_norm(self, name: str) -> gradients.BatchNorm:
        gamma, beta = self._variables(name, "gamma", "beta")
        moving = None if self._statistics else self._variables(name, *MOVING_STATISTICS)
        return gradients.BatchNorm(gamma, beta, self._epsilon, moving)

    def _note(self, name: str, norm: gradients.BatchNorm) -> None:
        if self._statistics:
            self._statistics.note(name, list(norm.statistics))
