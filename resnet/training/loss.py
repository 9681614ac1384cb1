"""The loss of a batch, and the weights of its classes. `resnet.parts.losses` has the formula of each loss."""

from typing import NamedTuple

import numpy as np

from resnet.config.labels import is_present
from resnet.config.resolved import Run
from resnet.parts.layers import Tensor
from resnet.parts.lazy import tf
from resnet.parts.losses import LOSSES, MASK

_POWERS = {"sqrt": 0.5, "balanced": 1.0}
_LARGEST_WEIGHT = 100.0  # With a larger weight, one picture would decide a step.


def batch_loss(run: Run, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Sum the loss of float32 logits over classes, and average it over images. A label of -1 costs nothing.

    Without `class_weights` no class is weighted in any way, so that the losses of all steps compare.
    """
    known = tf.cast(labels >= 0, tf.float32)
    costs = costs_of(run, tf.convert_to_tensor(logits), _smoothed_targets(run, labels * known, known), known)
    if class_weights is not None and run.positive_weights:
        costs *= 1 + (tf.constant(run.positive_weights) - 1) * labels * known
    loss = tf.reduce_sum(tf.reduce_mean(costs * known, 0) * (1.0 if class_weights is None else class_weights))
    for question in (each for each in run.spec.questions if each.grades):
        own, given = (tf.gather(each, question.classes, axis=1) for each in (logits, labels))
        loss += _order_loss(tf.sigmoid(own) if run.spec.competing else tf.nn.softmax(own), given)
    return loss


def _order_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of "at least this grade" for each grade, so that a far miss costs more than a near one."""
    labels, loss = tf.maximum(labels, 0.0), 0.0
    for reverse in (False, True):
        loss -= tf.cumsum(labels, 1, reverse=reverse) * tf.math.log(tf.cumsum(scores, 1, reverse=reverse) + 1e-12)
    return tf.reduce_mean(tf.reduce_sum(loss, 1))


def costs_of(run: Run, logits: Tensor, targets: Tensor, known: Tensor) -> Tensor:
    """Return the unreduced loss, with one value for each image and class."""
    mask = {MASK: known} if MASK in run.loss.settings else {}
    return LOSSES.bind(run.loss)(logits, targets, **mask)


def _smoothed_targets(run: Run, labels: Tensor, known: Tensor) -> Tensor:
    smoothing = run.settings.label_smoothing
    if LOSSES[run.loss.name].activation == "sigmoid":
        return labels * (1 - smoothing) + smoothing / 2
    # Under softmax, several labels share the probability, and an image with none costs nothing.
    # Smoothing is spread over the known classes only.
    total = tf.reduce_sum(labels, 1, keepdims=True)
    classes = labels.shape[-1]
    spread = smoothing / classes * (classes / tf.maximum(tf.reduce_sum(known, 1, keepdims=True), 1))
    return (tf.math.divide_no_nan(labels, total) * (1 - smoothing) + spread) * tf.sign(total)


def positive_weights(kind: str, counts: np.ndarray) -> tuple[float, ...]:
    """Weigh each class's positive labels by how rare they are. Without any label, there are no weights.

    The average positive label keeps a weight of 1, so that the same learning rates suit.
    """
    if not counts.any():
        return ()
    # Counts may come from a sample, so a class that has none is taken to be as rare as the rarest.
    weights = np.maximum(counts, counts[counts > 0].min()) ** -_POWERS[kind]
    return tuple(np.minimum(weights * counts.sum() / (weights * counts).sum(), _LARGEST_WEIGHT).tolist())


def present_classes(labels: np.ndarray, threshold: float) -> np.ndarray:
    """Mark the classes that some image of a batch has."""
    return np.asarray(is_present(labels, threshold).any(axis=0))


class ClassCounters(NamedTuple):
    """The ML-Images loss weighs a class by how many steps in a row it has been present, or absent but sampled."""

    pos_count: np.ndarray
    neg_count: np.ndarray

    @classmethod
    def zeros(cls, class_num: int) -> "ClassCounters":
        return cls(np.zeros(class_num, np.int32), np.zeros(class_num, np.int32))

    def advance(self, present: np.ndarray, sampled: np.ndarray) -> tuple["ClassCounters", np.ndarray]:
        """Return the counters after a step, and that step's weights. `sampled` marks the absent classes to train."""
        positive = np.where(present, self.pos_count + 1, 0).astype(np.int32)
        negative = np.where(present, 0, self.neg_count + sampled).astype(np.int32)
        when_present = np.maximum(-np.log10((0.01 + positive) / 10), 0.01)
        when_absent = -np.log10((8 + negative) / 10)
        weights = np.where(present, when_present, sampled * np.where(when_absent > 0.01, when_absent, 0.001))
        return ClassCounters(positive, negative), weights.astype(np.float32)
