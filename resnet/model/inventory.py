"""List a network's variables, and check its shapes, by running it on shapes alone. Our own parts need no TensorFlow."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import run_backbone, run_head
from resnet.parts.checks import traced_shape
from resnet.parts.layers import Layers, Parameter
from resnet.parts.plugins import describe_failure

MOVING_STATISTICS = ("moving_mean", "moving_variance")
NORM_VARIABLES = ("gamma", "beta", *MOVING_STATISTICS)
_MAP, _VECTOR = 3, 1  # axes after the batch
_KINDS = {_MAP: "a map of [batch, height, width, channels]", _VECTOR: "a vector of [batch, channels]"}


@dataclass
class Inventory:
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # in the order of the forward pass
    head: list[str] = field(default_factory=list)  # the head's variables
    classifier: str | None = None  # the dense layer whose output is the logits, if there is one
    branch_ends: list[str] = field(default_factory=list)  # zeroing one shuts a residual branch, which still learns
    distributions: dict[str, tuple[float, float]] = field(default_factory=dict)  # mean and std of each parameter
    feature_count: int = 0
    has_open_branches: bool = False  # some branch ends in nothing that could be zeroed
    has_dropout: bool = False
    has_tensorflow_ops: bool = False


@dataclass(frozen=True)
class _Symbol:
    sides: tuple[int, ...]  # without the batch
    scaled_by: str | None = None  # the kernel or gamma of the layer that made it
    depth: int = 0  # layers on the longest path to it

    def next(self, sides: Sequence[int], scaled_by: str | None = None) -> "_Symbol":
        return _Symbol(tuple(map(int, sides)), scaled_by, self.depth + 1)

    def __repr__(self) -> str:
        return f"[batch, {', '.join(map(str, self.sides))}]"


def inventory_of(spec: ModelSpec) -> Inventory:
    layers = _Recorder()
    found = layers.found
    with _blaming(f"the backbone {spec.architecture}"):
        feature_map = run_backbone(spec, layers, _Symbol((*spec.shape, 3)))
        found.feature_count = _sides(feature_map, _MAP, "its result")[-1]
    in_backbone = len(found.shapes)
    with _blaming(f"the head {spec.head}"):
        logits = run_head(spec, layers, feature_map)
        if _sides(logits, _VECTOR, "its result") != (spec.class_num,):
            raise UserError(f"it returns {logits}; return one logit for each of the {spec.class_num} classes")
    found.head = list(found.shapes)[in_backbone:]
    found.classifier = logits.scaled_by and logits.scaled_by.removesuffix("/kernel")
    return found


class _Recorder(Layers):
    def __init__(self) -> None:
        self.found = Inventory()

    def conv(self, name: str, x: _Symbol, filters: int, size: int, stride: int = 1) -> _Symbol:
        height, width, channels = _sides(x, _MAP, f"the input of {name}")
        if size % 2 == 0 or stride < 1:
            raise UserError(f"{name} has size {size} and stride {stride}; use an odd size, and a stride of at least 1")
        self._declare(name, kernel=(size, size, channels, filters))
        return x.next((-(-height // stride), -(-width // stride), filters), f"{name}/kernel")

    def norm(self, name: str, x: _Symbol) -> _Symbol:
        self._declare(name, **dict.fromkeys(NORM_VARIABLES, _sides(x, _MAP, f"the input of {name}")[-1:]))
        return x.next(x.sides, f"{name}/gamma")

    def dense(self, name: str, x: _Symbol, units: int) -> _Symbol:
        self._declare(name, kernel=(*_sides(x, _VECTOR, f"the input of {name}"), units), bias=(units,))
        return x.next((units,), f"{name}/kernel")

    def add(self, shortcut: _Symbol, branch: _Symbol) -> _Symbol:
        if shortcut.sides != branch.sides:
            raise UserError(f"it adds {shortcut} and {branch}; give both the same shape")
        longer = max(branch, shortcut, key=lambda x: x.depth)
        if longer.scaled_by:
            self.found.branch_ends.append(longer.scaled_by)
        else:
            self.found.has_open_branches = True
        return longer.next(longer.sides)

    def channels(self, x: _Symbol) -> int:
        return x.sides[-1]

    def relu(self, x: _Symbol) -> _Symbol:
        return x.next(x.sides)

    def max_pool(self, x: _Symbol) -> _Symbol:
        height, width, channels = _sides(x, _MAP, "the input of max_pool")
        return x.next((-(-height // 2), -(-width // 2), channels))

    def mean(self, x: _Symbol) -> _Symbol:
        return x.next(_sides(x, _MAP, "the input of mean")[-1:])

    def dropout(self, x: _Symbol, rate: float) -> _Symbol:
        if not 0 <= rate < 1:
            raise UserError(f"dropout has a rate of {rate}; use one of at least 0 and below 1")
        self.found.has_dropout = True
        return x

    def parameter(self, name: str, shape: Sequence[int], mean: float = 0.0, std: float = 0.0) -> Parameter:
        parameter = super().parameter(name, shape)
        self._declare(name, value=parameter.shape)
        self.found.distributions[parameter.name] = mean, std
        return parameter

    def apply(self, function: Callable[..., Any], *inputs: _Symbol | Parameter) -> _Symbol:
        symbols = [each for each in inputs if not isinstance(each, Parameter)]
        if not symbols or not all(isinstance(each, _Symbol) for each in symbols):
            raise UserError("layers.apply takes maps or vectors, and parameters; put constants inside its function")
        shapes = [each.shape if isinstance(each, Parameter) else (None, *each.sides) for each in inputs]
        result = traced_shape(function, shapes, "a function given to layers.apply")
        if len(result) - 1 not in _KINDS or result[0] is not None or None in result[1:]:
            raise UserError(
                f"a function given to layers.apply returns {result}; return {' or '.join(_KINDS.values())}, "
                "and give a reshape -1 for the batch and numbers for the rest"
            )
        self.found.has_tensorflow_ops = True
        return max(symbols, key=lambda x: x.depth).next(result[1:])

    def _declare(self, layer: str, **shapes: tuple[int, ...]) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w./-]*", layer, re.ASCII):
            raise UserError(f"{layer!r} cannot name a layer; use letters, digits and _ . / -")
        for kind, shape in shapes.items():
            if f"{layer}/{kind}" in self.found.shapes:
                raise UserError(f"two layers are called {layer}; give each its own name")
            if not shape or not all(isinstance(side, Integral) and side > 0 for side in shape):
                raise UserError(f"{layer}/{kind} has the shape {list(shape)}; use one or more whole sizes above 0")
            self.found.shapes[f"{layer}/{kind}"] = tuple(map(int, shape))


def _sides(x: object, axes: int, what: str) -> tuple[int, ...]:
    if not isinstance(x, _Symbol) or len(x.sides) != axes:
        raise UserError(f"{what} is {x}; it must be {_KINDS[axes]}")
    return x.sides


@contextlib.contextmanager
def _blaming(part: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error) if part.removeprefix("the ") in str(error) else f"in {part}, {error}") from error
    except Exception as error:
        cure = (
            "build it from the methods of `layers`, such as layers.channels, and put TensorFlow's ops in layers.apply"
        )
        raise UserError(f"{part} fails with {describe_failure(error)}; {cure}") from error
