"""A network whose weights are final, arranged for inference."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from resnet.comm.runtime import may_fuse_attention
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model import pixels as inputs
from resnet.model.architectures import run_backbone, run_head
from resnet.model.folding import CompiledProducts, Deferred, FoldingLayers, Products
from resnet.model.inventory import inventory_of
from resnet.model.kernels import library
from resnet.model.kernels.layers import CompiledLayers
from resnet.model.layers import PlainLayers

# A large batch goes through the backbone in parts, which saves memory and is no slower.
_PIXELS_PER_THREAD = 8 * 224 * 224


class Predictor:
    """On a CPU it runs eagerly: its ops are few and large, and tracing would delay the first result."""

    def __init__(self, spec: ModelSpec, weights: Mapping[str, Any], settings: InferenceSettings | None = None) -> None:
        """`weights` are arrays, or variables that do not change while it is in use."""
        settings, has_gpu = settings or InferenceSettings(), bool(tf.config.get_visible_devices("GPU"))
        self.spec, self._values, self._dtype = spec, _Tensors(weights), tf.as_dtype(settings.precision)
        # A user's own ops may be ones that XLA lacks.
        self._xla = has_gpu and not inventory_of(spec).has_tensorflow_ops if settings.xla is None else settings.xla
        self._uses_graph, self._starts_eagerly = has_gpu or self._xla, settings.xla is None
        is_compiled = self._dtype == tf.float32 and not self._uses_graph
        self._kernels = kernels = library.load(settings.cpu_kernels) if is_compiled else None
        epsilon = spec.batch_norm_epsilon
        self._products = CompiledProducts(weights, epsilon, kernels) if kernels else Products(weights, epsilon)
        self._infer = self.batched(self._outputs)

    def infer(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Features and logits for RGB from 0 to 255, each averaged over the mirror images of --eval_flips."""
        features, logits = self._infer(pixels)
        if self._dtype == tf.float16 and not np.isfinite(logits).all():
            raise UserError("this network's numbers outgrow float16; use --precision=bfloat16 or float32")
        return features, logits

    def batched(self, function: Callable[[Tensor], Any]) -> Callable[[np.ndarray], Any]:
        """A function from pixels to tensors as one from an array to arrays, which is compiled if that is wanted."""
        if self._uses_graph:
            return _Compiled(function, self._xla, self._starts_eagerly)
        return lambda pixels: tf.nest.map_structure(lambda rows: rows.numpy(), function(tf.constant(pixels)))

    def feature_map(self, pixels: Tensor) -> Tensor:
        if not self._kernels:
            return self._backbone(pixels)
        count, threads = len(pixels), max(tf.config.threading.get_intra_op_parallelism_threads(), 1)
        step = math.ceil(count / max(round(math.prod(pixels.shape[:3]) / (threads * _PIXELS_PER_THREAD)), 1))
        return tf.concat([self._backbone(pixels[first : first + step]) for first in range(0, count, step)], 0)

    def _outputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        def run(pixels: Tensor) -> tuple[Tensor, Tensor]:
            feature_map, layers = self.feature_map(pixels), self._plain_layers()
            return layers.mean(feature_map), run_head(self.spec, layers, feature_map)

        return inputs.over_mirrors(self.spec, run, pixels)

    def _backbone(self, pixels: Tensor) -> Tensor:
        kernels, epsilon = self._kernels, self.spec.batch_norm_epsilon
        unfolded = CompiledLayers(self._values, None, epsilon, kernels) if kernels else self._plain_layers()
        layers: Any = FoldingLayers(unfolded, self._products)
        images = tf.cast(inputs.normalise(self.spec, pixels), self._dtype)
        return layers.value_of(run_backbone(self.spec, layers, Deferred(value=images)))

    def _plain_layers(self) -> PlainLayers:
        layers = PlainLayers(self._values, None, "NHWC", self.spec.batch_norm_epsilon)
        layers.dtype = self._dtype
        layers.fuses_attention = not tf.executing_eagerly() and self._xla and self._may_fuse_attention
        return layers

    @functools.cached_property
    def _may_fuse_attention(self) -> bool:
        return inventory_of(self.spec).has_class_token and may_fuse_attention(self._dtype.name)


class _Tensors(dict[str, Tensor]):
    """Copies a weight to the device when a layer first asks for it. A folded one never does."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = weights

    def __missing__(self, name: str) -> Tensor:
        with tf.init_scope():
            self[name] = tf.convert_to_tensor(self._weights[name], tf.float32)
        return self[name]


class _Compiled:
    """Compiling takes many seconds for each shape. So a short batch is filled up, and the first may go without."""

    def __init__(self, function: Callable[[Tensor], Any], xla: bool, starts_eagerly: bool) -> None:
        self._graph = tf.function(function, jit_compile=xla, autograph=False)
        self._next = function if starts_eagerly else self._graph
        self._rows = 0

    def __call__(self, pixels: np.ndarray) -> Any:
        count, self._rows = len(pixels), max(len(pixels), self._rows)
        function, self._next = self._next, self._graph
        filled = pixels if count == self._rows else np.resize(pixels, (self._rows, *pixels.shape[1:]))
        return tf.nest.map_structure(lambda rows: rows.numpy()[:count], function(tf.constant(filled)))
