"""Average many tensors over ranks as a few flat ones."""

import math
from collections.abc import Mapping

import tensorflow as tf

from resnet.comm.collectives import Collectives

BUCKET_ELEMENTS = 4 << 20
HALF_LIMIT = 2.0**15  # half of float16's range, which leaves room for rounding in the sum
_HEADROOM = 16


def fill(sizes: Mapping[str, int]) -> list[list[str]]:
    """Split names, in order, into buckets. One that is large enough travels alone and is not copied."""
    buckets: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append(name)
        room -= size
    return buckets


def sum_in_buckets(
    ranks: Collectives, tensors: Mapping[str, tf.Tensor], label: str, half_scale: tf.Tensor | None = None
) -> dict[str, tf.Tensor]:
    """Give the tensors in the order in which they become ready. With `half_scale` they travel as float16."""
    if ranks.size == 1:
        return dict(tensors)
    sizes = {name: tensor.shape.num_elements() for name, tensor in tensors.items()}
    totals = {}
    for number, names in enumerate(fill(sizes)):
        flat = tf.concat([tf.reshape(tensors[name], [-1]) for name in names], 0)
        if half_scale is None:
            flat = ranks.sum(flat, f"{label}_{number}")
        else:
            limit = HALF_LIMIT / ranks.size
            half = tf.cast(tf.clip_by_value(flat * half_scale, -limit, limit), tf.float16)
            flat = tf.cast(ranks.sum(half, f"{label}_{number}"), tf.float32) / half_scale
        for name, piece in zip(names, tf.split(flat, [sizes[name] for name in names]), strict=True):
            totals[name] = tf.reshape(piece, tensors[name].shape)
    return totals


def scale_for_half(last_norm: float) -> float:
    """A power of two that lifts gradients clear of float16's underflow.

    No element exceeds the norm, so none is clipped until a gradient is 16 times the last step's.
    """
    return 2.0 ** min(40, math.floor(math.log2(HALF_LIMIT / (_HEADROOM * max(last_norm, 1e-30)))))
