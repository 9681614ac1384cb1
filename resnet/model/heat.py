"""Where a network sees a class, by Grad-CAM (Selvaraju et al., 2017). It needs nothing of a head but its gradient."""

from collections.abc import Sequence

import cv2
import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.images.views import MIRRORS, window_of
from resnet.model.network import Network
from resnet.parts.backbones.transformers import siglip_embedding, usual_shape

_CLASSES_AT_ONCE = 8


class Heat:
    """The heat maps of one picture, which is given in the network's view."""

    def __init__(self, network: Network, view: np.ndarray) -> None:
        self._network, self._mirrors = network, MIRRORS[network.spec.eval_flips]
        self._maps = network.features(network.normalise(np.stack([np.flip(view, axes) for axes in self._mirrors])))
        self.logits: np.ndarray = network.head(self._maps).numpy().mean(axis=0)

    def grids(self, classes: Sequence[int]) -> list[np.ndarray]:
        """For each class, how much more each position speaks for it than the average one does."""
        maps, grids = self._maps.numpy(), []
        if self._network.spec.architecture == "siglip":
            self._embed_each_patch(maps)
        maps -= maps.mean(axis=(1, 2), keepdims=True)
        for first in range(0, len(classes), _CLASSES_AT_ONCE):
            for weights in self._weights(classes[first : first + _CLASSES_AT_ONCE]):
                each = zip(np.einsum("mhwc,mc->mhw", maps, weights), self._mirrors, strict=True)
                grids.append(np.mean([np.flip(grid, axes) for grid, axes in each], axis=0))
        return grids

    def _embed_each_patch(self, maps: np.ndarray) -> None:
        """Replace the picture's embedding with the one that each patch would give if the pool saw nothing else."""
        spec = self._network.spec
        tokens = maps[..., spec.width : 2 * spec.width].reshape(-1, 1, spec.width)
        shape = spec.transformer or usual_shape("siglip", spec.width)
        alone = siglip_embedding(self._network.plain_layers(), tf.constant(tokens), shape)
        maps[..., : spec.width] = alone.numpy().reshape(*maps.shape[:-1], -1)

    def _weights(self, classes: Sequence[int]) -> np.ndarray:
        """Return each logit's gradient, summed over the positions: [classes, mirror images, channels]."""
        copies = tf.tile(self._maps, [len(classes), 1, 1, 1])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(copies)
            logits = self._network.head(copies)
        chosen = tf.one_hot(np.repeat(classes, len(self._mirrors)), logits.shape[1])
        weights = (
            tape.gradient(logits, copies, chosen).numpy().sum(axis=(1, 2)).reshape(len(classes), len(self._mirrors), -1)
        )
        # A class token has no position, so its weights are tried on each patch. SigLIP's embedding is in another space.
        if self._network.structure.has_class_token and self._network.spec.architecture != "siglip":
            second = self._network.spec.second  # Its channels come last, and are alike at every position.
            of_token, of_patch = np.split(weights[..., : -2 * second.width if second else None], 2, axis=-1)
            of_patch += of_token
        return weights


def on_picture(grid: np.ndarray, spec: ModelSpec, sides: Sequence[int]) -> np.ndarray:
    """Stretch a grid over the whole picture, as float32 from 0 to 1. What the view leaves out is 0."""
    window = window_of(spec, tf.constant(sides, tf.float32), tf)
    corner, blocks, ratio, size, before, _ = (np.asarray(value, int) for value in window)
    # A transformer leaves out the pixels beyond its last whole patch.
    covered = np.multiply(grid.shape, spec.transformer.patch) if spec.transformer else np.array(spec.eval_shape)
    in_view = np.pad(_resized(grid, covered), [(0, left) for left in spec.eval_shape - covered], "edge")
    shown = _resized(in_view[before[0] : before[0] + size[0], before[1] : before[1] + size[1]], blocks * ratio).clip(0)
    heat = np.zeros(sides, np.float32)
    heat[corner[0] : corner[0] + shown.shape[0], corner[1] : corner[1] + shown.shape[1]] = shown / (shown.max() or 1)
    return heat


def _resized(values: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return cv2.resize(values, sides[::-1].tolist(), interpolation=cv2.INTER_CUBIC)
