"""A batch's loss from float32 logits: summed over classes and averaged over images. A label of -1 costs nothing."""

import tensorflow as tf

from resnet.config.objective import LossConfig
from resnet.parts.losses import LOSSES, MASK


def batch_loss(
    config: LossConfig, logits: tf.Tensor, labels: tf.Tensor, class_weights: tf.Tensor | float = 1.0
) -> tf.Tensor:
    known = tf.cast(labels >= 0, tf.float32)
    costs = costs_of(config, tf.convert_to_tensor(logits), _targets(config, labels * known, known), known)
    if config.positive_weights:
        costs *= 1 + (tf.constant(config.positive_weights) - 1) * labels * known
    return tf.reduce_sum(tf.reduce_mean(costs * known, 0) * class_weights)


def costs_of(config: LossConfig, logits: tf.Tensor, targets: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
    mask = {MASK: known} if MASK in config.loss.settings else {}
    return LOSSES.bind(config.loss)(logits, targets, **mask)


def _targets(config: LossConfig, labels: tf.Tensor, known: tf.Tensor) -> tf.Tensor:
    smoothing = config.label_smoothing
    if LOSSES[config.loss.name].activation == "sigmoid":
        return labels * (1 - smoothing) + smoothing / 2
    # Under softmax, several labels share the probability, and an image with none costs nothing.
    total = tf.reduce_sum(labels, 1, keepdims=True)
    classes = labels.shape[-1]
    spread = smoothing / classes * (classes / tf.maximum(tf.reduce_sum(known, 1, keepdims=True), 1))  # over the known
    return (tf.math.divide_no_nan(labels, total) * (1 - smoothing) + spread) * tf.sign(total)
