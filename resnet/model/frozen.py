"""What the feature cache keeps of a picture, so that a frozen backbone runs only once for it.

It keeps a feature map for each mirror image of --eval_flips. For a head that only pools, that is a map of two positions
with the same mean and maximum as the real one, so every head runs on the cache unchanged.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from resnet.config.model import BACKBONE_FIELDS, SECOND, ModelSpec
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


def single_backbones(
    spec: ModelSpec, weights: Mapping[str, np.ndarray]
) -> list[tuple[ModelSpec, Mapping[str, np.ndarray]]]:
    """Return each backbone as a model of its own, with the same view. `joined` puts their maps together again.

    The heads of a pair's two models have no weights, and only decide what is kept of a map.
    """
    if not spec.second:
        return [(spec, weights)]
    first = dataclasses.replace(spec, second=None)
    second = dataclasses.replace(first, head="linear", **{name: getattr(spec.second, name) for name in BACKBONE_FIELDS})
    head = set(structure_of(spec).head)
    return [
        (first, {name: value for name, value in weights.items() if not name.startswith(SECOND) and name not in head}),
        (second, {name.removeprefix(SECOND): value for name, value in weights.items() if name.startswith(SECOND)}),
    ]


def joined(maps: Sequence[np.ndarray]) -> np.ndarray:
    """From what is kept for each of `single_backbones`, return what is kept for their model."""
    first, *others = maps
    means = [each.mean(axis=(-3, -2), keepdims=True).astype(first.dtype) for each in others]
    spread = [np.broadcast_to(mean, (*first.shape[:-1], mean.shape[-1])) for mean in means]
    return np.concatenate([first, *spread], axis=-1) if others else first


def pooled(maps: np.ndarray) -> np.ndarray:
    """The mean and the maximum of each map, side by side."""
    return np.concatenate([maps.mean(axis=(-3, -2)), maps.max(axis=(-3, -2))], axis=-1)
