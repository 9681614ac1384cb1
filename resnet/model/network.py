"""A network's variables in TensorFlow, and its forward pass."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from resnet.comm.collectives import Collectives
from resnet.config.model import ModelSpec
from resnet.model import convolution, normalisation
from resnet.model.architectures import Layers, forward
from resnet.model.cpu import activated, methods
from resnet.model.variables import MOVING_STATISTICS, NORM_VARIABLES, variable_shapes


@dataclass
class BatchStatistics:
    """Asks a forward pass to normalise with the batch's own statistics, and collects them.

    Moving statistics change only with the weights, so that a skipped step leaves no trace.
    """

    across: Collectives | None = None
    values: dict[str, tf.Tensor] = field(default_factory=dict)  # by the name of the moving statistic

    def note(self, norm: str, moments: list[tf.Tensor]) -> None:
        self.values.update(zip((f"{norm}/{kind}" for kind in MOVING_STATISTICS), moments, strict=True))


class Network:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        precision: str = "float32",
        channels_first: bool = False,
    ) -> None:
        self.spec = spec
        self.dtype = tf.as_dtype(precision)
        self.layout = "NCHW" if channels_first else "NHWC"
        self.variables = {name: tf.Variable(weights[name], dtype=tf.float32) for name in variable_shapes(spec)}
        self.is_on_cpu = not tf.config.get_visible_devices("GPU")
        self._infer = self._inference_function()

    def sharing(self, variables: Mapping[str, tf.Variable]) -> "Network":
        """The same network over other variables, which stay live."""
        other = copy.copy(self)
        other.variables = dict(variables)
        other._infer = other._inference_function()
        return other

    def _inference_function(self) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        signature = [tf.TensorSpec([None, None, None, 3], tf.float32)]
        return tf.function(lambda pixels: self.apply(self.normalise(pixels)), signature, autograph=False)

    def normalise(self, pixels: tf.Tensor) -> tf.Tensor:
        """RGB from 0 to 255, to the network's input."""
        mean, std = (np.array(colour, np.float32) * 255 for colour in (self.spec.mean, self.spec.std))
        if len(set(mean)) == len(set(std)) == 1:
            mean, std = mean[0], std[0]  # broadcasting over three channels is slow
        return (tf.cast(pixels, tf.float32) - mean) / std

    def apply(
        self,
        images: tf.Tensor,
        statistics: BatchStatistics | None = None,
        values: Mapping[str, tf.Tensor] | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return float32 features and logits for normalised NHWC images. `values` replace the variables."""
        images = tf.cast(images, self.dtype)
        if self.layout == "NCHW":
            images = tf.transpose(images, [0, 3, 1, 2])
        # cuDNN chooses its own methods, and an exported graph should hold plain convolutions.
        is_tuned = values and self.is_on_cpu and (self.layout, self.dtype) == ("NHWC", tf.float32)
        layers = _CpuTrainingLayers if is_tuned and images.shape.is_fully_defined() else _Layers
        return forward(self.spec, layers(self, values or self.variables, statistics), images)

    def infer(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, logits = self._infer(tf.cast(pixels, tf.float32))
        return features.numpy(), logits.numpy()


class _Layers(Layers):
    def __init__(self, network: Network, values: Mapping[str, tf.Tensor], statistics: BatchStatistics | None) -> None:
        self._values = values
        self._statistics = statistics
        self._layout = network.layout
        self._epsilon = network.spec.batch_norm_epsilon

    def conv(self, name: str, x: tf.Tensor, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        kernel = tf.cast(self._values[f"{name}/kernel"], x.dtype)
        return convolution.convolve(x, kernel, stride, self._layout)

    def norm(self, name: str, x: tf.Tensor) -> tf.Tensor:
        gamma, beta, mean, variance = (self._values[f"{name}/{kind}"] for kind in NORM_VARIABLES)
        if self._statistics is None:
            return normalisation.with_statistics(x, gamma, beta, mean, variance, self._epsilon, self._layout)
        if across := self._statistics.across:
            y, *batch = normalisation.across_ranks(x, gamma, beta, self._epsilon, self._layout, across, name)
        else:
            y, *batch = normalisation.within_batch(x, gamma, beta, self._epsilon, self._layout)
        self._statistics.note(name, batch)
        return y

    def relu(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.relu(x)

    def add(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        return a + b

    def max_pool(self, x: tf.Tensor) -> tf.Tensor:
        # It always follows a ReLU, so padding with zeros changes no maximum.
        padded = tf.pad(x, convolution.padding(1, self._layout))
        return tf.nn.max_pool2d(padded, 3, 2, "VALID", data_format=self._layout)

    def mean(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.cast(x, tf.float32), [1, 2] if self._layout == "NHWC" else [2, 3])

    def dense(self, name: str, x: tf.Tensor, units: int) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(x, self._values[f"{name}/kernel"]), self._values[f"{name}/bias"])


class _CpuTrainingLayers(_Layers):
    def conv(self, name: str, x: tf.Tensor, filters: int, size: int, stride: int = 1) -> tf.Tensor:
        if x.shape[-1] == 3:  # the stem, whose input needs no gradient
            return super().conv(name, x, filters, size, stride)
        return methods.convolve(x, self._values[f"{name}/kernel"], stride)

    def activated_conv(self, norm: str, name: str, x: tf.Tensor, filters: int, size: int, stride: int) -> tf.Tensor:
        if self._statistics is None or self._statistics.across:
            return super().activated_conv(norm, name, x, filters, size, stride)
        weights = [self._values[key] for key in (f"{norm}/gamma", f"{norm}/beta", f"{name}/kernel")]
        y, *batch = activated.convolve(x, weights, stride, self._epsilon)
        self._statistics.note(norm, batch)
        return y
