"""Gradients travel in buckets. This decides which tensors share one, and how it is written and read."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

Shapes = Mapping[str, tuple[int, ...]]
Tensors = dict[str, tf.Tensor]
HALF_LIMIT = 2.0**15  # This is half of float16's range, which leaves room for rounding in the sum.
_HEADROOM = 16
_LEAST_POWER, _MOST_POWER = -64, 40
_FRACTION_BITS, _EXPONENT_BIAS = 23, 127  # These describe a float32.
_LARGEST_SQUARE_ROOT = 2.0**64  # From here on, a float32 gradient has no finite norm.
# Shares of all gradients. The last bucket cannot hide behind the backward pass, and every bucket pays the latency
# and a few kernels for its segment.
_LAST_SHARE, _GROWTH, _LARGEST_SHARE = 1 / 96, 4, 1 / 4
_LEAST_ELEMENTS = 1 << 15
_COLUMN_MULTIPLE = 128  # Horovod negotiates a message anew whenever its size changes.


def flatten(tensors: Mapping[str, tf.Tensor], shapes: Shapes) -> tf.Tensor:
    """Join those of `tensors` that `shapes` names, in its order."""
    return tf.concat([tf.reshape(tensors[name], [-1]) for name in shapes], 0)


def unflatten(flat: tf.Tensor, shapes: Shapes) -> Tensors:
    pieces = tf.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {name: tf.reshape(piece, shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def unflatten_at_once(flat: tf.Tensor, shapes: Shapes) -> Tensors:
    """This suits XLA, which slices a computed tensor in one kernel, but needs one for each slice of an argument."""
    return unflatten(tf.maximum(flat, tf.float32.min), shapes)


def fill(sizes: Mapping[str, int]) -> list[list[str]]:
    """Split names, given in the order of the forward pass, into buckets in the order in which they become ready."""
    total = left = sum(sizes.values())
    buckets: list[list[str]] = []
    share, room = _LAST_SHARE, 0.0
    for name, size in sizes.items():
        # A tensor goes where most of it fits, and a small remainder gets no bucket of its own.
        if size > 2 * room and left > total * _LARGEST_SHARE / 3:
            buckets.append([])
            share, room = min(share * _GROWTH, _LARGEST_SHARE), max(share * total, _LEAST_ELEMENTS)
        buckets[-1].append(name)
        room, left = room - size, left - size
    return buckets[::-1]


class Columns(NamedTuple):
    """These columns of a matrix are worth sending. All others are zero on every rank."""

    order: np.ndarray  # It lists every column, with those to send first.
    sent: np.ndarray  # So many are sent.
    sources: np.ndarray  # It gives each column the place in the message that holds its values.

    @classmethod
    def of(cls, needed: np.ndarray) -> "Columns":
        """At least one column of zeros travels too, and stands for all of them."""
        count = np.count_nonzero(needed)
        sent = min((count // _COLUMN_MULTIPLE + 1) * _COLUMN_MULTIPLE, len(needed))
        sources = np.where(needed, np.cumsum(needed) - 1, count)
        return cls(np.argsort(~needed, kind="stable"), np.array(sent, np.int32), sources)


class Bucket:
    """A message goes through pack, before_sum, the sum over ranks, after_sum and unpack.

    XLA compiles the first and the last, so their shapes are fixed. `scale` is that of `scale_for_half`.
    """

    def __init__(self, shapes: Shapes, ranks: int, in_half: bool) -> None:
        self.shapes = shapes
        self._ranks = ranks
        self._in_half = in_half

    def pack(self, tensors: Mapping[str, tf.Tensor], scale: tf.Tensor) -> tf.Tensor:
        return self._compress(flatten(tensors, self.shapes), scale)

    def before_sum(self, packed: tf.Tensor, columns: Columns | None) -> tf.Tensor:
        return packed

    def after_sum(self, total: tf.Tensor, columns: Columns | None) -> tf.Tensor:
        return total

    def unpack(self, total: tf.Tensor, scale: tf.Tensor) -> Tensors:
        return unflatten(self._expand(total, scale), self.shapes)

    def blank(self, columns: Columns | None) -> np.ndarray:
        """Return zeros like those that would be summed."""
        return np.zeros(self._size(columns), np.float16 if self._in_half else np.float32)

    def _size(self, columns: Columns | None) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())

    def _compress(self, values: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        if not self._in_half:
            return values
        limit = HALF_LIMIT / self._ranks
        clipped = tf.clip_by_value(values * scale, -limit, limit)
        # Clipping alone would hide an infinity from the other ranks.
        return tf.cast(tf.where(tf.abs(values) < _LARGEST_SQUARE_ROOT, clipped, np.nan), tf.float16)

    def _expand(self, total: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        return tf.cast(total, tf.float32) / scale if self._in_half else total


class ColumnBucket(Bucket):
    """It holds one matrix, of which only the step's `Columns` travel."""

    def pack(self, tensors: Mapping[str, tf.Tensor], scale: tf.Tensor) -> tf.Tensor:
        [name] = self.shapes
        return self._compress(tensors[name], scale)

    def before_sum(self, packed: tf.Tensor, columns: Columns | None) -> tf.Tensor:
        assert columns is not None
        needed = tf.gather(packed, columns.order[: columns.sent], axis=1)
        return tf.transpose(needed)  # Rows are put back four times as fast as columns.

    def after_sum(self, total: tf.Tensor, columns: Columns | None) -> tf.Tensor:
        assert columns is not None
        [(rows, _)] = self.shapes.values()
        return tf.gather(tf.reshape(total, [-1, rows]), columns.sources)

    def unpack(self, total: tf.Tensor, scale: tf.Tensor) -> Tensors:
        return dict.fromkeys(self.shapes, tf.transpose(self._expand(total, scale)))

    def _size(self, columns: Columns | None) -> int:
        assert columns is not None
        [(rows, _)] = self.shapes.values()
        return rows * int(columns.sent)


def scale_for_half(last_norm: tf.Tensor) -> tf.Tensor:
    """Return a power of two that lifts gradients clear of float16's underflow.

    No element exceeds the norm, so none is clipped until a gradient is 16 times the last step's.
    """
    # Integers give the same result on every card, and XLA needs no kernel of its own for them.
    log_of_norm = (tf.bitcast(last_norm, tf.int32) - 1) // 2**_FRACTION_BITS + 1 - _EXPONENT_BIAS  # This rounds up.
    power = tf.clip_by_value(int(math.log2(HALF_LIMIT / _HEADROOM)) - log_of_norm, _LEAST_POWER, _MOST_POWER)
    return tf.bitcast((power + _EXPONENT_BIAS) * 2**_FRACTION_BITS, tf.float32)
