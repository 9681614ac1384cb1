"""A network's variables in TensorFlow, and its forward pass."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.config.execution import PLAIN, FastPaths, InferenceSettings
from resnet.config.model import ModelSpec
from resnet.model import matmul
from resnet.model import pixels as inputs
from resnet.model.architectures import run_backbone, run_head
from resnet.model.folding import CompiledProducts, Deferred, FoldingLayers
from resnet.model.fused.layers import FusedLayers
from resnet.model.inventory import inventory_of
from resnet.model.kernels.layers import CompiledLayers
from resnet.model.kernels.ops import Kernels
from resnet.model.layers import BatchStatistics, PlainLayers
from resnet.model.packing import Packing
from resnet.model.predictor import Predictor


class Network:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        precision: str = "float32",
        channels_first: bool = False,
        kernels: Kernels | None = None,
        flat_groups: Callable[[str], Hashable] | None = None,
        paths: FastPaths = PLAIN,
    ) -> None:
        """`flat_groups` is for XLA: variables for which it gives the same answer are held as one."""
        self.spec = spec
        self.dtype = tf.as_dtype(precision)
        self.layout = "NCHW" if channels_first and not flat_groups else "NHWC"  # XLA chooses its own
        self.inventory = inventory_of(spec)
        self.packing = Packing(self.inventory.shapes, flat_groups)
        groups = dict.fromkeys(self.packing.group_of.values())
        self.variables = {name: tf.Variable(self.packing.array_of(name, weights), dtype=tf.float32) for name in groups}
        self._is_for_xla = flat_groups is not None
        self._paths = paths
        self.kernels = kernels
        self._frozen: tuple[CompiledProducts, Collection[str]] | None = None
        self.is_on_cpu = not tf.config.get_visible_devices("GPU")
        self._infer = self._inference_function()

    def fold_all_but(self, changing: Collection[str]) -> None:
        """From now on our kernels run the other layers as inference does, up to the first that changes."""
        if self.kernels:
            self._frozen = CompiledProducts(self.variables, self.spec.batch_norm_epsilon, self.kernels), changing

    def for_inference(self) -> "Network | Predictor":
        """Good until the weights next change. A graph reads them afresh, so it need not be compiled again."""
        if not self.kernels:
            return self
        return Predictor(self.spec, self.variables, InferenceSettings(cpu_kernels=self.kernels.instruction_set))

    def sharing(self, variables: Mapping[str, tf.Variable]) -> "Network":
        """The same network over other variables, which stay live."""
        other = copy.copy(self)
        other.variables = dict(variables)
        other._infer = other._inference_function()
        return other

    def _inference_function(self) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        sides = self.spec.eval_shape if self.inventory.needs_sides else (None, None)
        signature = [tf.TensorSpec([None, *sides, 3], tf.float32)]
        return tf.function(
            self.predict, signature, jit_compile=self._is_for_xla and not self.is_on_cpu, autograph=False
        )

    def predict(self, pixels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Features and logits for RGB from 0 to 255, each averaged over the mirror images of --eval_flips."""
        return inputs.over_mirrors(self.spec, self.apply, self.normalise(pixels))

    def normalise(self, pixels: tf.Tensor) -> tf.Tensor:
        return inputs.normalise(self.spec, pixels)

    def apply(
        self,
        images: tf.Tensor,
        statistics: BatchStatistics | None = None,
        values: Mapping[str, tf.Tensor] | None = None,
        dropout_seed: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return float32 features and logits for normalised NHWC images. `values` replace the variables."""
        images = tf.cast(images, self.dtype)
        if self.layout == "NCHW":
            images = tf.transpose(images, [0, 3, 1, 2])
        layers = self._layers(images, statistics, values)
        layers.dtype, layers.dropout_seed = self.dtype, dropout_seed
        if self._frozen and values and isinstance(layers, CompiledLayers):
            folding: Any = FoldingLayers(layers, *self._frozen)
            feature_map = folding.value_of(run_backbone(self.spec, folding, Deferred(value=images)))
        else:
            feature_map = run_backbone(self.spec, layers, images)
        if values and self._paths.tf32:
            layers.matmul = matmul.without_tf32
        return layers.mean(feature_map), run_head(self.spec, layers, feature_map)

    def feature_map(self, pixels: tf.Tensor) -> tf.Tensor:
        """The first half of inference in float32 and NHWC, for RGB from 0 to 255."""
        images = self.normalise(pixels)
        return run_backbone(self.spec, self._layers(images, None, None), images)

    def head(self, feature_map: tf.Tensor) -> tf.Tensor:
        """The second half, which gives the logits."""
        return run_head(self.spec, self._layers(feature_map, None, None), feature_map)

    def _layers(
        self, images: tf.Tensor, statistics: BatchStatistics | None, values: Mapping[str, tf.Tensor] | None
    ) -> PlainLayers:
        epsilon = self.spec.batch_norm_epsilon
        if self._is_for_xla and values:
            return FusedLayers(self.packing.for_layers(values), statistics, epsilon, self._paths)
        # cuDNN chooses its own methods, and an exported graph should hold plain convolutions.
        is_tunable = self.is_on_cpu and (self.layout, self.dtype) == ("NHWC", tf.float32)
        if self.kernels and statistics and not values:
            values = {name: variable.value() for name, variable in self.variables.items()}
        if not (self.kernels and values and is_tunable and images.shape.is_fully_defined()):
            values = values or self.packing.for_layers(self.packing.unpack(self.variables))
            return PlainLayers(values, statistics, self.layout, epsilon)
        return CompiledLayers(values, statistics, epsilon, self.kernels)

    def infer(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, logits = self._infer(tf.cast(pixels, tf.float32))
        return features.numpy(), logits.numpy()
