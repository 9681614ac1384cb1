"""The network: its weights, and the one forward pass that training, prediction, heat maps and SavedModels share."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.images.views import MIRRORS
from resnet.model import frozen, matmul
from resnet.model.architectures import run_backbone, run_head
from resnet.model.backend import Backend, has_gpu
from resnet.model.folding import CompiledFolding, Folding
from resnet.model.fused.layers import FusedLayers
from resnet.model.kernels.layers import CompiledLayers
from resnet.model.layers import BatchStatistics, PlainLayers
from resnet.model.packing import Packing
from resnet.model.structure import structure_of

# On our CPU kernels, a large batch goes through the backbone in parts, which saves memory and is no slower.
_PIXELS_PER_THREAD = 8 * 224 * 224


class Network:
    """`features` and `head` are the forward pass. Training calls them through `apply`, and inference through `infer`.

    Pixels are RGB from 0 to 255, as [batch, height, width, 3]. Images are pixels after `normalise`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, Any],
        backend: Backend | None = None,
        flat_groups: Callable[[str], Hashable] | None = None,
    ) -> None:
        """`flat_groups` is for XLA: weights for which it gives the same answer are held as one variable."""
        self.spec, self.structure = spec, structure_of(spec)
        self.backend = backend = backend or Backend()
        self.kernels, self.is_on_cpu = backend.kernels, not has_gpu()
        self._eager_layers = CompiledLayers if backend.kernels and not backend.head_only else PlainLayers
        self._step_layers = FusedLayers if backend.step_paths.xla else self._eager_layers
        self.packing = Packing(self.structure.shapes, flat_groups)
        self.variables = _Constants(weights) if backend.folds else self.packing.variables_of(weights)
        self._folding = self._fold(weights) if backend.folds else None
        self._infer, self._cache_entries = _Runner(self.predict, self), _Runner(self._compact_features, self)

    @classmethod
    def frozen(cls, spec: ModelSpec, weights: Mapping[str, Any], settings: InferenceSettings | None = None) -> Self:
        """The fastest network for weights that will not change. Its backbone has no gradient."""
        return cls(spec, weights, Backend.for_inference(spec, settings or InferenceSettings()))

    def normalise(self, pixels: Tensor) -> Tensor:
        pixels = tf.cast(pixels, tf.float32)
        if self.backend.head_only:
            return pixels
        # Broadcasting over three channels is slow, so the first and the last case avoid it.
        mean, std = (np.array(colour, np.float32) * 255 for colour in (self.spec.mean, self.spec.std))
        if len(set(mean)) == len(set(std)) == 1:
            return (pixels - mean[0]) / std[0]
        if not pixels.shape.is_fully_defined():
            return (pixels - mean) / std
        width = pixels.shape[-2]
        rows = tf.reshape(pixels, [-1, 3 * width])
        return tf.reshape((rows - np.tile(mean, width)) / np.tile(std, width), pixels.shape)

    def features(self, images: Tensor, layers: PlainLayers | None = None) -> Tensor:
        """The backbone's feature map, in the back end's type and layout. Only `apply` passes `layers`."""
        if self.backend.head_only:
            return images
        images, layers = tf.cast(images, self.backend.dtype), layers or self._layers(self._eager_layers)
        if self.backend.layout == "NCHW":
            images = tf.transpose(images, [0, 3, 1, 2])
        if self._folding:
            return self._folding.run_backbone(self.spec, layers, images)
        return run_backbone(self.spec, layers, images)

    def head(self, feature_map: Tensor, layers: PlainLayers | None = None) -> Tensor:
        """The float32 logits. In inference a head runs on plain ops, whether its map is fresh or from the cache."""
        return run_head(self.spec, layers or self.plain_layers(), feature_map)

    def apply(
        self,
        images: Tensor,
        statistics: BatchStatistics | None = None,
        values: Mapping[str, Tensor] | None = None,
        dropout_seed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The averaged features and the logits. A training step passes the `values` of the weights to differentiate."""
        layers = self._layers(self._step_layers if values else self._eager_layers, values, statistics, dropout_seed)
        feature_map = self.features(images, layers)
        if values and self.backend.step_paths.tf32:
            layers.matmul = matmul.without_tf32  # TF32 would move a head's logits too far.
        return layers.mean(feature_map), self.head(feature_map, layers)

    def predict(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The averaged features and the logits, each as the mean over the mirror images of --eval_flips."""
        mirrors = MIRRORS[self.spec.eval_flips]
        if len(mirrors) > 1:
            # LiteRT crashes on a reversal of no axes, which the first mirror image would be.
            pixels = tf.concat([pixels, *(tf.reverse(pixels, [1 + axis for axis in axes]) for axes in mirrors[1:])], 0)
        feature_map, layers = self._features_in_parts(pixels), self.plain_layers()
        features, logits = layers.mean(feature_map), self.head(feature_map, layers)
        if len(mirrors) > 1:
            features, logits = (tf.add_n(tf.split(rows, len(mirrors))) / len(mirrors) for rows in (features, logits))
        return features, logits

    def infer(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `predict`, from an array to arrays. A network that is only a head takes the result of `maps`."""
        if self.backend.head_only:
            outputs = self.apply(self.normalise(pixels.reshape(-1, *pixels.shape[2:])))
            features, logits = (rows.numpy().reshape(*pixels.shape[:2], -1).mean(axis=1) for rows in outputs)
        else:
            features, logits = self._infer(pixels)
        if self.backend.folds and self.backend.dtype == tf.float16 and not np.isfinite(logits).all():
            raise UserError("this network's numbers outgrow float16; use --precision=bfloat16 or float32")
        return features, logits

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """What the feature cache keeps of these pictures: [pictures, mirror images, height, width, channels]."""
        mirrored = (np.flip(pixels, tuple(1 + axis for axis in axes)) for axes in MIRRORS[self.spec.eval_flips])
        return np.stack(list(map(self._cache_entries, mirrored)), axis=1).astype(frozen.kept_type(self.structure))

    def fold_all_but(self, changing: Collection[str]) -> None:
        """From now on our kernels run the other layers as inference does, up to the first that changes."""
        if self.kernels:
            self._folding = self._fold(self.variables, changing)

    def for_inference(self) -> "Network":
        """A network to evaluate with until the weights next change. A graph reads them afresh, so it is kept."""
        if self.backend.uses_graph:
            return self
        return Network(self.spec, self.variables, replace(self.backend, folds=True))

    def sharing(self, variables: Mapping[str, tf.Variable]) -> Self:
        """The same network over other variables, such as the moving averages of these."""
        other = copy.copy(self)
        other.variables = dict(variables)
        other._infer, other._cache_entries = _Runner(other.predict, other), _Runner(other._compact_features, other)
        return other

    def plain_layers(self) -> PlainLayers:
        return self._layers(PlainLayers)

    def _fold(self, weights: Mapping[str, Any], changing: Collection[str] = ()) -> Folding:
        arguments = weights, self.spec.batch_norm_epsilon, changing
        return CompiledFolding(self.kernels, *arguments) if self.kernels else Folding(*arguments)

    def _layers(
        self,
        kind: type[PlainLayers],
        values: Mapping[str, Tensor] | None = None,
        statistics: BatchStatistics | None = None,
        dropout_seed: Tensor | None = None,
    ) -> PlainLayers:
        if self.backend.folds:
            values = self.variables
        else:
            values = self.packing.for_layers(values or self.packing.unpack(self.variables))
        return kind(values, self.spec.batch_norm_epsilon, self.backend, statistics, dropout_seed)

    def _features_in_parts(self, pixels: Tensor) -> Tensor:
        if not self.kernels:
            return self.features(self.normalise(pixels))
        count, threads = len(pixels), max(tf.config.threading.get_intra_op_parallelism_threads(), 1)
        step = math.ceil(count / max(round(math.prod(pixels.shape[:3]) / (threads * _PIXELS_PER_THREAD)), 1))
        parts = (pixels[first : first + step] for first in range(0, count, step))
        return tf.concat([self.features(self.normalise(part)) for part in parts], 0)

    def _compact_features(self, pixels: Tensor) -> Tensor:
        return frozen.compact(self._features_in_parts(pixels), self.structure)


class _Constants(dict[str, Tensor]):
    """Copies a weight to the device when a layer first asks for it. A folded layer never asks."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def __missing__(self, name: str) -> Tensor:
        with tf.init_scope():
            self[name] = tf.convert_to_tensor(self._weights[name], tf.float32)
        return self[name]


class _Runner:
    """Calls a network's function of pixels with an array, eagerly or as a graph, and returns arrays.

    A network that learns has one graph for any batch. A folded one takes many seconds to compile for each shape, so
    there a short batch is filled up to the longest so far.
    """

    def __init__(self, function: Callable[[Tensor], Any], network: Network) -> None:
        self._backend = backend = network.backend
        sides = network.spec.eval_shape if network.structure.needs_sides else (None, None)
        signature = None if backend.folds else [tf.TensorSpec([None, *sides, 3], tf.float32)]
        self.graph = tf.function(function, signature, jit_compile=backend.uses_xla, autograph=False)
        self._later = self.graph if backend.uses_graph else function
        self._next = function if backend.starts_eagerly else self._later
        self._rows = 0

    def __call__(self, pixels: np.ndarray) -> Any:
        count, self._rows = len(pixels), max(len(pixels), self._rows)
        if self._backend.folds and self._backend.uses_graph and count < self._rows:
            pixels = np.resize(pixels, (self._rows, *pixels.shape[1:]))
        function, self._next = self._next, self._later
        outputs = function(tf.constant(pixels) if self._backend.folds else tf.cast(pixels, tf.float32))
        return tf.nest.map_structure(lambda rows: rows.numpy()[:count], outputs)
