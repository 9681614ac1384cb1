"""The layers of a network on TensorFlow's own ops. The faster forms inherit from these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from resnet.comm.collectives import Collectives
from resnet.model import functional
from resnet.model.backend import Backend
from resnet.model.fused import attention
from resnet.model.structure import MOVING_STATISTICS, NORM_VARIABLES
from resnet.parts.layers import POSITIONS, TOKEN_VARIABLES, Layers, Parameter


@dataclass
class BatchStatistics:
    """Asks a forward pass to normalise with the batch's own statistics, and collects them.

    Moving statistics change only with the weights, so that a skipped step leaves no trace.
    """

    across: Collectives | None = None
    weight: float = 1  # This is the batch's share in the mean over ranks and micro-batches.
    _moments: dict[str, Sequence[tf.Tensor]] = field(default_factory=dict)
    _sums: dict[str, tuple[tf.Tensor, tf.Tensor, int]] = field(default_factory=dict)

    def note(self, norm: str, moments: Sequence[tf.Tensor]) -> None:
        """Keep the batch's mean and unbiased variance for one norm."""
        self._moments[norm] = list(map(self._weighted, moments))

    def note_sums(self, norm: str, total: tf.Tensor, squares: tf.Tensor, count: int) -> None:
        """All of these become moments together, which spares a GPU a kernel for each norm."""
        self._sums[norm] = total, squares, count

    @property
    def values(self) -> dict[str, tf.Tensor]:
        """The batch's statistics, each under the name of the moving statistic that it updates."""
        moments = dict(self._moments)
        if self._sums:
            totals, squares, counts = zip(*self._sums.values(), strict=True)
            sizes = [total.shape[0] for total in totals]
            count = np.repeat(counts, sizes).astype(np.float32)
            total, square = xla.optimization_barrier(tf.concat(totals, 0), tf.concat(squares, 0))
            mean, variance = functional.moments(total, square, count)
            pieces = [tf.split(self._weighted(each), sizes) for each in (mean, functional.unbiased(variance, count))]
            moments |= dict(zip(self._sums, zip(*pieces, strict=True), strict=True))
        return {f"{norm}/{kind}": moments[norm][i] for norm in moments for i, kind in enumerate(MOVING_STATISTICS)}

    def _weighted(self, moment: tf.Tensor) -> tf.Tensor:
        return moment if self.weight == 1 else moment * self.weight


class PlainLayers(Layers):
    """TensorFlow's own layers, for any device, type and shape."""

    def __init__(
        self,
        values: Mapping[str, tf.Tensor],
        epsilon: float,
        backend: Backend,
        statistics: BatchStatistics | None = None,
        dropout_seed: tf.Tensor | None = None,
    ) -> None:
        """One instance serves one forward pass. `dropout_seed` is two integers; without it, nothing is dropped."""
        self._values, self._epsilon, self._backend, self._statistics = values, epsilon, backend, statistics
        self._dtype, self._layout = backend.dtype, backend.layout
        self._positions = [self._layout.index("H"), self._layout.index("W")]
        self._dropout_seed, self._dropouts = dropout_seed, 0
        self.matmul: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = tf.matmul  # Dense layers multiply with this.

    def conv(self, name: str, x: tf.Tensor, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        kernel = tf.cast(self._values[f"{name}/kernel"], x.dtype)
        return functional.convolve(x, kernel, stride, self._layout)

    def norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
        if x.shape.rank == 2:
            shape = [-1 if axis == "N" else x.shape[1] if axis == "C" else 1 for axis in self._layout]
            return tf.reshape(PlainLayers.norm(self, name, tf.reshape(x, shape)), [-1, x.shape[1]])
        gamma, beta, *moving = self._variables(name, *NORM_VARIABLES)
        if self._statistics is None:
            return functional.batch_norm(x, gamma, beta, self._epsilon, self._layout, moving)[0]
        if across := self._statistics.across:
            y, *batch = functional.batch_norm_across_ranks(x, gamma, beta, self._epsilon, self._layout, across, name)
        else:
            y, *batch = functional.batch_norm(x, gamma, beta, self._epsilon, self._layout)
        self._statistics.note(name, batch)
        return y

    def relu(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    def add(self, shortcut: tf.Tensor, branch: tf.Tensor) -> tf.Tensor:
        return shortcut + tf.cast(branch, shortcut.dtype)

    def max_pool(self, x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, functional.padding(1, self._layout), constant_values=x.dtype.min)
        return tf.nn.max_pool2d(padded, 3, 2, "VALID", data_format=self._layout)

    def mean(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.cast(x, tf.float32), self._positions)

    def dense(self, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
        return self._channels_last(functional.project, x, *self._variables(name, "kernel", "bias"), self.matmul)

    def channels(self, x: tf.Tensor) -> int:
        return int(x.shape[self._channel_axis(x)])

    def dropout(self, x: tf.Tensor, rate: float) -> tf.Tensor:
        if self._dropout_seed is None:
            return x
        self._dropouts += 1
        draws = tf.random.stateless_uniform(tf.shape(x), self._dropout_seed + tf.constant([self._dropouts, 0]))
        return x * tf.cast(tf.cast(draws >= rate, tf.float32) / (1 - rate), x.dtype)

    def apply(self, function: Callable[..., Any], *inputs: tf.Tensor | Parameter) -> tf.Tensor:
        def given(x: tf.Tensor | Parameter) -> tf.Tensor:
            if isinstance(x, Parameter):
                return tf.convert_to_tensor(self._values[x.name])
            return tf.cast(self._transposed(x, [0, 2, 3, 1]), tf.float32)

        y = function(*map(given, inputs))
        return self._transposed(tf.cast(y, self._dtype), [0, 3, 1, 2]) if y.shape.rank == 4 else y

    def sides(self, x: tf.Tensor) -> tuple[int, int]:
        return x.shape[self._positions[0]], x.shape[self._positions[1]]

    def grouped_conv(self, name: str, x: tf.Tensor, filters: int, size: int, stride: int, groups: int) -> tf.Tensor:
        return functional.convolve_groups(x, tf.cast(self._values[f"{name}/kernel"], x.dtype), stride, self._layout)

    def average_pool(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.avg_pool2d(x, 2, 2, "SAME", data_format=self._layout)

    def unit_dense(self, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
        kernel = tf.math.l2_normalize(self._values[f"{name}/kernel"], 0)
        return self._channels_last(functional.project, x, kernel, None, self.matmul)

    def bias(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return self._channels_last(tf.add, x, tf.cast(self._values[f"{name}/bias"], x.dtype))

    def scale(self, name: str, x: tf.Tensor) -> tf.Tensor:
        return self._channels_last(tf.multiply, x, tf.cast(self._values[f"{name}/gamma"], x.dtype))

    def layer_norm(self, name: str, x: tf.Tensor, epsilon: float = 1e-6) -> tf.Tensor:
        y = self._channels_last(functional.layer_norm, x, *self._variables(name, "gamma", "beta"), epsilon)
        return y if y.shape.rank == 2 else tf.cast(y, self._dtype)

    def gelu(self, x: tf.Tensor) -> tf.Tensor:
        return functional.gelu(x)

    def gelu_tanh(self, x: tf.Tensor) -> tf.Tensor:
        return functional.gelu_tanh(x)

    def unit_length(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.l2_normalize(tf.cast(x, tf.float32), -1)

    def sigmoid(self, x: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(x)

    def exp(self, x: tf.Tensor) -> tf.Tensor:
        return tf.exp(x)

    def multiply(self, x: tf.Tensor, factor: tf.Tensor | float) -> tf.Tensor:
        factor = tf.cast(factor, x.dtype)
        if (x.shape.rank, factor.shape.rank) == (4, 2):
            factor = factor[:, None, None] if self._layout == "NHWC" else factor[..., None, None]
        return x * factor

    def concat(self, *inputs: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.cast(x, inputs[0].dtype) for x in inputs], self._channel_axis(inputs[0]))

    def spread(self, x: tf.Tensor, height: int, width: int) -> tf.Tensor:
        return self._transposed(tf.tile(tf.cast(x, self._dtype)[:, None, None], [1, height, width, 1]), [0, 3, 1, 2])

    def rescale(self, x: tf.Tensor, factors: Sequence[float], offsets: Sequence[float]) -> tf.Tensor:
        return self._channels_last(lambda x: tf.cast(tf.cast(x, tf.float32) * factors + offsets, x.dtype), x)

    def max(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.cast(x, tf.float32), self._positions)

    def softmax_pool(self, values: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        values, scores = tf.cast(values, tf.float32), tf.cast(scores, tf.float32)
        weights = tf.exp(scores - tf.stop_gradient(tf.reduce_max(scores, self._positions, keepdims=True)))
        return tf.reduce_sum(weights * values, self._positions) / tf.reduce_sum(weights, self._positions)

    def patches(self, name: str, x: tf.Tensor, filters: int, size: int) -> tf.Tensor:
        return self._channels_last(functional.patches, x, *self._variables(name, "kernel", "bias"))

    def tokens(self, name: str, x: tf.Tensor, grid: int) -> tf.Tensor:
        return self._channels_last(functional.tokens, x, *self._variables(name, *TOKEN_VARIABLES))

    def patch_tokens(self, name: str, x: tf.Tensor, grid: int) -> tf.Tensor:
        return self._channels_last(functional.patch_tokens, x, *self._variables(name, POSITIONS))

    def attention(self, x: tf.Tensor, heads: int) -> tf.Tensor:
        is_fused = attention.suits_cudnn(x, heads) and self._may_fuse_attention()
        return attention.through_cudnn(x, heads) if is_fused else functional.attention(x, heads)

    def attention_pool(self, values: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        return functional.attention_pool(values, scores)

    def token_map(self, x: tf.Tensor, height: int, width: int, summary: tf.Tensor | None = None) -> tf.Tensor:
        return self._channels_last(functional.token_map, tf.cast(x, self._dtype), height, width, summary)

    def _may_fuse_attention(self) -> bool:
        return self._backend.may_fuse_attention()

    def _variables(self, name: str, *kinds: str) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(self._values[f"{name}/{kind}"]) for kind in kinds]

    def _channel_axis(self, x: tf.Tensor) -> int:
        return 1 if self._layout == "NCHW" and x.shape.rank == 4 else -1

    def _channels_last(self, function: Callable[..., tf.Tensor], x: tf.Tensor, *others: Any) -> tf.Tensor:
        return self._transposed(function(self._transposed(x, [0, 2, 3, 1]), *others), [0, 3, 1, 2])

    def _transposed(self, x: tf.Tensor, order: list[int]) -> tf.Tensor:
        return tf.transpose(x, order) if self._layout == "NCHW" and x.shape.rank == 4 else x
