"""Carry out one sample's plan on its pixels."""

import math

import numpy as np
import tensorflow as tf

from resnet.inputs.plans import Plan

_PIXELS_A_ROW = 8


def augment(crop: tf.Tensor, plan: Plan, size: int) -> tf.Tensor:
    """Resize, flip, rotate and recolour a decoded crop. Returns uint8."""
    image = tf.raw_ops.ResizeBilinear(images=crop[None], size=[size, size], half_pixel_centers=True)[0]
    image = tf.cond(plan.flips[0], lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    image = tf.cond(plan.flips[1], lambda: tf.reverse(image, [0]), lambda: image)
    image = tf.cond(plan.flips[2], lambda: tf.reverse(image, [1]), lambda: image)
    image = tf.cond(tf.equal(plan.angle, 0), lambda: image, lambda: rotate(image, plan.angle, size))
    image = tf.cond(plan.jitter, lambda: recolour(image, plan, size), lambda: image + 0.5)
    return tf.ensure_shape(tf.cast(image, tf.uint8), [size, size, 3])


def rotate(image: tf.Tensor, angle: tf.Tensor, size: int) -> tf.Tensor:
    """Nearest neighbour with black fill, as one gather: several times faster than TensorFlow's transform."""
    margin = size // 4 + 2  # corners reach out by (sqrt(2) - 1) / 2 of the side
    side = size + 2 * margin
    padded = tf.pad(tf.reshape(image, [size, size * 3]), [[margin, margin], [3 * margin, 3 * margin]])
    steps = np.arange(size, dtype=np.float32) - (size - 1) / 2
    along, across = steps * tf.cos(angle), steps * tf.sin(angle)
    rows = tf.cast((along + side / 2)[:, None] + across, tf.int32)
    columns = tf.cast((side / 2 - across)[:, None] + along, tf.int32)
    return tf.gather(tf.reshape(padded, [side * side, 3]), rows * side + columns)


def recolour(image: tf.Tensor, plan: Plan, size: int) -> tf.Tensor:
    """Brightness, saturation, hue and contrast as one affine map. The half rounds the cast that follows."""
    rows = tf.reshape(image, [size, size * 3])
    mean = tf.reduce_mean(tf.reshape(tf.reduce_mean(rows, 0), [size, 3]), 0, keepdims=True)
    offset = (1 - plan.contrast) * tf.matmul(mean, plan.colour)[0] + plan.brightness + 0.5
    # Several pixels a row, against a block-diagonal matrix: a product only three wide cannot use vectors.
    group = math.gcd(size * size, _PIXELS_A_ROW)
    blocks = np.eye(group, dtype=np.float32)[:, None, :, None] * (plan.colour * plan.contrast)[None, :, None, :]
    # Dense, despite its name. Unlike MatMul it stays on this thread instead of queueing for the training step's.
    mapped = tf.raw_ops.SparseMatMul(a=tf.reshape(image, [-1, 3 * group]), b=tf.reshape(blocks, [3 * group, 3 * group]))
    shifted = tf.nn.bias_add(tf.reshape(mapped, [size, size * 3]), tf.tile(offset, [size]))
    return tf.reshape(tf.clip_by_value(shifted, 0, 255), [size, size, 3])
