"""What the feature cache keeps of a picture, so that a frozen backbone runs only once for it.

It keeps a feature map for each mirror image of --eval_flips. For a head that only pools, that is a map of two positions
with the same mean and maximum as the real one, so every head runs on the cache unchanged.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.images.views import MIRRORS
from resnet.model.structure import Structure, structure_of


def kept_for(spec: ModelSpec) -> tuple[tuple[int, ...], type]:
    """The shape and type of one picture's maps."""
    structure = structure_of(dataclasses.replace(spec, image_size=spec.eval_size or spec.image_size))
    sides = (1, 2) if structure.head_only_pools else structure.feature_sides
    return (len(MIRRORS[spec.eval_flips]), *sides, structure.feature_count), kept_type(structure)


def kept_type(structure: Structure) -> type:
    """Whole maps are large, so they are kept in half precision."""
    return np.float32 if structure.head_only_pools else np.float16


def compact(feature_map: tf.Tensor, structure: Structure) -> tf.Tensor:
    """Return the smallest map from which the network's head gives the same logits.

    The second position, 2 * mean - maximum, restores the mean, and is never above the maximum.
    """
    if not structure.head_only_pools:
        return feature_map
    mean, most = tf.reduce_mean(feature_map, [1, 2]), tf.reduce_max(feature_map, [1, 2])
    return tf.stack([most, 2 * mean - most], axis=1)[:, None]


def pooled(maps: np.ndarray) -> np.ndarray:
    """The mean and the maximum of each map, side by side."""
    return np.concatenate([maps.mean(axis=(-3, -2)), maps.max(axis=(-3, -2))], axis=-1)
