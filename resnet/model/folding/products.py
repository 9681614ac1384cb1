"""Run a convolution or dense layer with all that is folded into it. Weights are prepared on first use, and kept."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from resnet.model import convolution, transformer
from resnet.model.inventory import NORM_VARIABLES
from resnet.model.kernels.ops import Kernels, Norm, Packed, as_map
from resnet.parts.layers import Layers

_WIDEST_VECTOR = 16  # floats
_LEAST_WINOGRAD_CHANNELS, _LEAST_WINOGRAD_SIDE = 32, 3


@dataclass(frozen=True, eq=False)
class Product:
    """function(folded(relu(before(x)) * kernel) + addend)"""

    x: Tensor
    name: str
    stride: int = 1
    before: str | None = None  # a batch norm
    folded: tuple[tuple[str, str], ...] = ()  # the method and the name of each layer that scales or shifts the result
    addend: Tensor | None = None
    function: str = "none"


class Products:
    """On TensorFlow's ops, for any device and type. `weights` are arrays or variables, and must not change."""

    def __init__(self, weights: Mapping[str, Any], epsilon: float) -> None:
        self._weights, self._epsilon = weights, epsilon
        self._prepared: dict[Hashable, Any] = {}

    def run(self, product: Product, layers: Layers) -> Tensor:
        x = layers.relu(layers.norm(product.before, product.x)) if product.before else product.x
        kernel, bias = self._once(
            (product.name, product.folded, x.dtype), lambda: [tf.cast(each, x.dtype) for each in self._folded(product)]
        )
        if kernel.shape.rank == 2:
            y = transformer.project(x, kernel, bias)
        else:
            y = convolution.convolve(x, kernel, product.stride, "NHWC")
            y = tf.nn.bias_add(y, bias) if product.folded else y
        y = y if product.addend is None else layers.add(product.addend, y)
        return y if product.function == "none" else getattr(layers, product.function)(y)

    def max_pool(self, x: Tensor, layers: Layers) -> Tensor:
        return layers.max_pool(x)

    def _once(self, key: Hashable, prepare: Callable[[], Any]) -> Any:
        if key not in self._prepared:
            with tf.init_scope():  # outside any graph that is being traced
                self._prepared[key] = prepare()
        return self._prepared[key]

    def _folded(self, product: Product) -> tuple[Tensor, Tensor]:
        """The kernel and the bias."""
        kernel = tf.convert_to_tensor(self._weights[f"{product.name}/kernel"], tf.float32)
        factor, bias = np.ones(kernel.shape[-1]), np.zeros(kernel.shape[-1])
        for method, name in product.folded:
            if method == "norm":
                mean, scale, offset, _ = self._norm_table(name)
            elif method == "scale":
                mean, scale, offset = 0, self._row(f"{name}/gamma"), 0
            else:
                mean, scale, offset = 0, 1, self._row(f"{name}/bias")
            factor, bias = factor * scale, (bias - mean) * scale + offset
        return kernel if (factor == 1).all() else kernel * factor.astype(np.float32), tf.constant(bias, tf.float32)

    def _norm_table(self, name: str) -> Any:
        gamma, beta, mean, variance = (self._row(f"{name}/{kind}") for kind in NORM_VARIABLES)
        inverse = 1 / np.sqrt(variance + self._epsilon)
        return np.stack([mean, gamma * inverse, beta, inverse])

    def _row(self, name: str) -> Any:
        return np.asarray(self._weights[name]).astype(np.float64)


class CompiledProducts(Products):
    """Each is one call of our kernels."""

    def __init__(self, weights: Mapping[str, Any], epsilon: float, kernels: Kernels) -> None:
        super().__init__(weights, epsilon)
        self._kernels = kernels

    def run(self, product: Product, layers: Layers) -> Tensor:
        x, addend, norm, winograd = product.x, product.addend, None, self._suits_winograd(product)
        kernel, bias = self._once((product.name, product.folded, winograd), lambda: self._packed(product, winograd))
        if before := product.before:
            norm = self._once(before, lambda: Norm(tf.constant(self._norm_table(before), tf.float32)))
        return self._kernels.convolve_packed(x, kernel, product.stride, norm, addend, bias, product.function)

    def max_pool(self, x: Tensor, layers: Layers) -> Tensor:
        return self._kernels.max_pool(x)

    def _packed(self, product: Product, winograd: bool) -> tuple[Packed, Tensor | None]:
        kernel, bias = self._folded(product)
        packed = self._kernels.pack(kernel if kernel.shape.rank == 4 else as_map(kernel), winograd)
        return packed, bias if product.folded else None

    def _suits_winograd(self, product: Product) -> bool:
        """The batch has no say, so that it cannot change a picture's features."""
        *window, channels, filters = self._weights[f"{product.name}/kernel"].shape
        return (
            (window, product.stride) == ([3, 3], 1)
            and product.function != "gelu"
            and channels % _WIDEST_VECTOR == filters % _WIDEST_VECTOR == 0
            and min(channels, filters) >= _LEAST_WINOGRAD_CHANNELS
            and min(product.x.shape[1:3]) >= _LEAST_WINOGRAD_SIDE
        )
