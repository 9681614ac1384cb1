"""Resize a whole picture for evaluation, as the model's --view says, in TensorFlow's ops."""

from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.images.views import PADDING, QUARTER_TURNS, TURN_MARGIN, window_of


def evaluation_view(image: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """Resize a uint8 picture of any height and width to `spec.eval_shape`, or a batch of such pictures.

    It is smoothed as in training: a network that learnt on averaged pixels does worse on aliased ones.
    """
    window = window_of(spec, tf.cast(tf.shape(image)[-3:-1], tf.float32), tf)
    corner, blocks, ratio, size, before, after = (tf.cast(value, tf.int32) for value in window)
    (top, left), (bottom, right) = tf.unstack(corner, 2), tf.unstack(corner + blocks * ratio, 2)
    cut = image[..., top:bottom, left:right, :]
    if spec.interpolation != "bilinear":
        method = spec.interpolation.removesuffix("-antialias")
        resized = tf.clip_by_value(tf.image.resize(cut, size, method, antialias=True), 0, 255)
    else:
        averaged = tf.cond(ratio > 1, lambda: tf.image.resize(cut, blocks, "area"), lambda: tf.cast(cut, tf.float32))
        resized = tf.image.resize(averaged, size)
    batch = list(image.shape[:-3])
    margins = tf.pad(tf.stack([before, after], axis=1), [[len(batch), 1], [0, 0]])
    padded = tf.pad(resized, margins, constant_values=PADDING)
    return tf.ensure_shape(tf.cast(padded + 0.5, tf.uint8), [*batch, *spec.eval_shape, 3])


def over_turns(
    infer: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], views: np.ndarray, sideways: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return features and logits. `sideways` has, by row, the view `on_side` of each picture that may lie on its side.

    The features are always those of the picture as it is, like cached ones.
    """
    features, logits = infer(views)
    if rows := list(sideways):
        logits, unturned = logits.copy(), np.stack(list(sideways.values()))
        for turns in QUARTER_TURNS:
            logits[rows] = np.maximum(logits[rows], infer(np.rot90(unturned, turns, (1, 2)))[1] - TURN_MARGIN)
    return features, logits
