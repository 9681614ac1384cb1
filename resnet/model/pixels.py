"""From RGB pixels to a network's input, and the mean over mirror images."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from resnet.config.model import ModelSpec
from resnet.images.views import MIRRORS


def normalise(spec: ModelSpec, pixels: Tensor) -> Tensor:
    """`pixels` are from 0 to 255. Broadcasting over three channels is slow, so that is avoided where it can be."""
    mean, std = (np.array(colour, np.float32) * 255 for colour in (spec.mean, spec.std))
    pixels = tf.cast(pixels, tf.float32)
    if len(set(mean)) == len(set(std)) == 1:
        return (pixels - mean[0]) / std[0]
    if not pixels.shape.is_fully_defined():
        return (pixels - mean) / std
    width = pixels.shape[-2]
    return tf.reshape((tf.reshape(pixels, [-1, 3 * width]) - np.tile(mean, width)) / np.tile(std, width), pixels.shape)


def over_mirrors(
    spec: ModelSpec, run: Callable[[Tensor], tuple[Tensor, Tensor]], images: Tensor
) -> tuple[Tensor, Tensor]:
    """The features and logits that `run` gives, each averaged over the mirror images of --eval_flips."""
    mirrors = MIRRORS[spec.eval_flips]
    if len(mirrors) == 1:
        return run(images)
    mirrored = tf.concat([tf.reverse(images, [1 + axis for axis in axes]) for axes in mirrors], axis=0)
    features, logits = (tf.add_n(tf.split(rows, len(mirrors))) / len(mirrors) for rows in run(mirrored))
    return features, logits
