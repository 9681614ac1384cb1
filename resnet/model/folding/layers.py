"""Put off each convolution or dense layer until it is known what follows, so that all of it runs as one product."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from resnet.model.folding.products import Product, Products
from resnet.parts.layers import Layers, Parameter, Tensor, Unit


@dataclass(eq=False)
class Deferred:
    """A tensor that depends on no changing weight, and so needs no gradient."""

    work: Product | Callable[[], tf.Tensor] | None = None  # until it has a value
    value: tf.Tensor | None = None
    norm: tuple[str, "Deferred"] | None = None  # if it is that batch norm of another
    is_rectified: bool = False  # after that norm


class FoldingLayers:
    """Stands in for `layers`, and passes on whatever it cannot fold. `changing` are the variables that learn."""

    def __init__(self, layers: Layers, products: Products, changing: Collection[str] = ()) -> None:
        self._layers, self._products = layers, products
        self._changing = {name[:end] for name in changing for end in range(len(name)) if name[end] == "/"}

    def value_of(self, x: Any) -> Any:
        if not isinstance(x, Deferred):
            return x
        if (work := x.work) is not None:
            x.value = self._products.run(work, self._layers) if isinstance(work, Product) else work()
            x.work = x.norm = None  # frees the inputs
        return x.value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **named: self._passed_on(name, *arguments, **named)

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

    def max_pool(self, x: Tensor) -> Tensor:
        if isinstance(x, Deferred):
            return Deferred(value=self._products.max_pool(self.value_of(x), self._layers))
        return self._layers.max_pool(x)

    def norm_relu(self, name: str, x: Tensor) -> Tensor:
        return self._composed("norm_relu", self._is_fixed(name, x), name, x)

    def conv_norm(self, unit: Unit, x: Tensor) -> Tensor:
        return self._composed("conv_norm", self._is_fixed(unit, x), unit, x)

    def norm_pool(self, name: str, x: Tensor) -> Tensor:
        return self._composed("norm_pool", self._is_fixed(name, x), name, x)

    def preactivation_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor) -> Tensor:
        self.value_of(x)  # it is read twice, so nothing may be folded into it
        return self._composed("preactivation_block", self._is_fixed(projection, branch, x), projection, branch, x)

    def residual_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor, shortcut: Tensor) -> Tensor:
        arguments = projection, branch, x, shortcut
        return self._composed("residual_block", self._is_fixed(*arguments), *arguments)

    def _composed(self, method: str, is_fixed: bool, *arguments: Any) -> Tensor:
        return getattr(Layers, method)(self, *arguments) if is_fixed else self._passed_on(method, *arguments)

    def _folded(self, method: str, name: str, x: Tensor) -> Tensor:
        if self._is_fixed(name, x) and (product := _open(x)):
            return Deferred(replace(product, folded=(*product.folded, (method, name))))
        return self._passed_on(method, name, x)

    def _ended(self, function: str, x: Tensor) -> Tensor:
        if isinstance(x, Deferred) and isinstance(x.work, Product) and x.work.function == "none":
            return Deferred(replace(x.work, function=function))
        return self._passed_on(function, x)

    def _passed_on(self, method: str, *arguments: Any, **named: Any) -> Any:
        given = {key: self.value_of(each) for key, each in named.items()}
        result = getattr(self._layers, method)(*map(self.value_of, arguments), **given)
        is_fixed = isinstance(result, tf.Tensor) and self._is_fixed(*arguments, *named.values())
        return Deferred(value=result) if is_fixed else result

    def _is_fixed(self, *arguments: Any) -> bool:
        """Whether a layer's tensors are all deferred, and its names those of weights that do not change."""
        return not any(
            isinstance(each, tf.Tensor) or (isinstance(each, str) and each in self._changing)
            for each in tf.nest.flatten([_layer_of(argument) for argument in arguments])
        )


def _layer_of(argument: Any) -> Any:
    return argument.name.removesuffix("/value") if isinstance(argument, Parameter) else argument


def _open(x: Tensor) -> Product | None:
    """Its product, if that has not run and can still take a factor or a term."""
    product = x.work if isinstance(x, Deferred) else None
    return product if isinstance(product, Product) and product.addend is None and product.function == "none" else None
