"""Run layers whose weights do not change, with batch norm folded into the convolutions.

Each convolution or dense layer is put off until it is known what follows. It then runs as one product with its batch
norm, shortcut and activation. This works on the calls of `Layers`, so a user's backbone is folded too.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.model import functional
from resnet.model.architectures import run_backbone
from resnet.model.kernels.ops import Kernels, Norm, Packed
from resnet.model.structure import NORM_VARIABLES
from resnet.parts.layers import Layers, Parameter, Tensor, Unit

_LEAST_WINOGRAD_CHANNELS, _LEAST_WINOGRAD_SIDE = 32, 3
# `Layers` builds these from its other methods. Where their weights are fixed, their pieces are folded one by one.
_COMPOSITES = ("norm_relu", "norm_pool", "conv_norm", "preactivation_block", "residual_block")


@dataclass(frozen=True, eq=False)
class Product:
    """A convolution or dense layer with its neighbours: function(folded(relu(before(x)) * kernel) + addend)."""

    x: Tensor
    name: str
    stride: int = 1
    before: str | None = None  # This names a batch norm.
    folded: tuple[tuple[str, str], ...] = ()  # Each is the method and name of a layer that scales or shifts the result.
    addend: Tensor | None = None
    function: str = "none"


class Folding:
    """Runs a backbone with its layers folded, on TensorFlow's ops.

    Weights are prepared on first use and kept. So the layers of those that are `changing` are not folded.
    """

    def __init__(self, weights: Mapping[str, Any], epsilon: float, changing: Collection[str] = ()) -> None:
        self._weights, self._epsilon = weights, epsilon
        self.changing_layers = {name[:end] for name in changing for end in range(len(name)) if name[end] == "/"}
        self._prepared: dict[Hashable, Any] = {}

    def run_backbone(self, spec: ModelSpec, layers: Layers, images: Tensor) -> Tensor:
        return self.run_network(functools.partial(run_backbone, spec), layers, images)

    def run_network(self, network: Callable[[Layers, Tensor], Tensor], layers: Layers, x: Tensor) -> Tensor:
        deferring: Any = _DeferringLayers(layers, self)
        return deferring.value_of(network(deferring, Deferred(value=x)))

    def run(self, product: Product, layers: Layers) -> Tensor:
        x = layers.relu(layers.norm(product.before, product.x)) if product.before else product.x
        kernel, bias = self._once(
            (product.name, product.folded, x.dtype), lambda: [tf.cast(each, x.dtype) for each in self._folded(product)]
        )
        if kernel.shape.rank == 2:
            y = functional.project(x, kernel, bias)
        else:
            y = functional.convolve(x, kernel, product.stride, "NHWC")
            y = tf.nn.bias_add(y, bias) if product.folded else y
        y = y if product.addend is None else layers.add(product.addend, y)
        return y if product.function == "none" else getattr(layers, product.function)(y)

    def max_pool(self, x: Tensor, layers: Layers) -> Tensor:
        return layers.max_pool(x)

    def _once(self, key: Hashable, prepare: Callable[[], Any]) -> Any:
        if key not in self._prepared:
            with tf.init_scope():  # This runs outside any graph that is being traced.
                self._prepared[key] = prepare()
        return self._prepared[key]

    def _folded(self, product: Product) -> tuple[Tensor, Tensor]:
        """Return the kernel and the bias, with the layers that follow folded in."""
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


class CompiledFolding(Folding):
    """Runs each product as one call of our kernels."""

    def __init__(self, kernels: Kernels, *arguments: Any) -> None:
        super().__init__(*arguments)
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
        return self._kernels.pack(kernel, winograd), bias if product.folded else None

    def _suits_winograd(self, product: Product) -> bool:
        """The choice ignores the batch size, so that the batch cannot change a picture's features."""
        *window, channels, filters = self._weights[f"{product.name}/kernel"].shape
        return (
            (window, product.stride) == ([3, 3], 1)
            and not self._kernels.uses_amx
            and product.function in ("none", "relu")
            and channels % functional.WIDEST_VECTOR == filters % functional.WIDEST_VECTOR == 0
            and min(channels, filters) >= _LEAST_WINOGRAD_CHANNELS
            and min(product.x.shape[1:3]) >= _LEAST_WINOGRAD_SIDE
        )


@dataclass(eq=False)
class Deferred:
    """A tensor that depends on no changing weight, and so needs no gradient."""

    work: Product | Callable[[], tf.Tensor] | None = None  # This is dropped once it has given the value.
    value: tf.Tensor | None = None
    norm: tuple[str, "Deferred"] | None = None  # The tensor is this batch norm of that other tensor.
    is_rectified: bool = False  # A ReLU follows that norm.


class _DeferringLayers:
    """Stands in for `layers`, and passes on whatever it cannot fold."""

    def __init__(self, layers: Layers, folding: Folding) -> None:
        self._layers, self._folding = layers, folding

    def value_of(self, x: Any) -> Any:
        if not isinstance(x, Deferred):
            return x
        if (work := x.work) is not None:
            x.value = self._folding.run(work, self._layers) if isinstance(work, Product) else work()
            x.work = x.norm = None  # This frees the inputs.
        return x.value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._passed_on, name)

    def conv(self, name: str, x: Tensor, filters: int, size: int, stride: int = 1) -> Tensor:
        if not self._is_fixed(name, x):
            return self._passed_on("conv", name, x, filters, size, stride)
        before, x = x.norm if x.norm and x.is_rectified else (None, x)
        return Deferred(Product(self.value_of(x), name, stride, before))

    def dense(self, name: str, x: Tensor, units: int) -> Tensor:
        if not self._is_fixed(name, x):
            return self._passed_on("dense", name, x, units)
        return Deferred(Product(self.value_of(x), name, folded=(("bias", name),)))

    def norm(self, name: str, x: Tensor) -> Tensor:
        if self._is_fixed(name, x) and not _open(x):
            return Deferred(lambda: self._layers.norm(name, self.value_of(x)), norm=(name, x))
        return self._folded("norm", name, x)

    def scale(self, name: str, x: Tensor) -> Tensor:
        return self._folded("scale", name, x)

    def bias(self, name: str, x: Tensor) -> Tensor:
        return self._folded("bias", name, x)

    def add(self, shortcut: Tensor, branch: Tensor) -> Tensor:
        if isinstance(shortcut, Deferred) and shortcut is not branch and (product := _open(branch)):
            return Deferred(replace(product, addend=self.value_of(shortcut)))
        return self._passed_on("add", shortcut, branch)

    def relu(self, x: Tensor) -> Tensor:
        if isinstance(x, Deferred) and x.norm:
            return Deferred(lambda: self._layers.relu(self.value_of(x)), norm=x.norm, is_rectified=True)
        return self._ended("relu", x)

    def gelu(self, x: Tensor) -> Tensor:
        return self._ended("gelu", x)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return self._ended("gelu_tanh", x)

    def max_pool(self, x: Tensor) -> Tensor:
        if isinstance(x, Deferred):
            return Deferred(value=self._folding.max_pool(self.value_of(x), self._layers))
        return self._layers.max_pool(x)

    def preactivation_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor) -> Tensor:
        self.value_of(x)  # It is read twice, so nothing may be folded into it.
        return self._passed_on("preactivation_block", projection, branch, x)

    def _folded(self, method: str, name: str, x: Tensor) -> Tensor:
        if self._is_fixed(name, x) and (product := _open(x)):
            return Deferred(replace(product, folded=(*product.folded, (method, name))))
        return self._passed_on(method, name, x)

    def _ended(self, function: str, x: Tensor) -> Tensor:
        if isinstance(x, Deferred) and isinstance(x.work, Product) and x.work.function == "none":
            return Deferred(replace(x.work, function=function))
        return self._passed_on(function, x)

    def _passed_on(self, method: str, *arguments: Any, **named: Any) -> Any:
        is_fixed = self._is_fixed(*arguments, *named.values())
        if is_fixed and method in _COMPOSITES:
            return getattr(Layers, method)(self, *arguments, **named)
        given = {key: self.value_of(each) for key, each in named.items()}
        result = getattr(self._layers, method)(*map(self.value_of, arguments), **given)
        return Deferred(value=result) if is_fixed and isinstance(result, tf.Tensor) else result

    def _is_fixed(self, *arguments: Any) -> bool:
        """Whether a layer's tensors are all deferred, and its names those of weights that do not change."""
        return not any(
            isinstance(each, tf.Tensor) or (isinstance(each, str) and each in self._folding.changing_layers)
            for each in tf.nest.flatten([_layer_of(argument) for argument in arguments])
        )


def _layer_of(argument: Any) -> Any:
    return argument.name.removesuffix("/value") if isinstance(argument, Parameter) else argument


def _open(x: Tensor) -> Product | None:
    """Return the product behind `x`, if it has not run yet and can still take a factor or a term."""
    product = x.work if isinstance(x, Deferred) else None
    return product if isinstance(product, Product) and product.addend is None and product.function == "none" else None
