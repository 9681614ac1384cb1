"""List a network's variables, and check its shapes, by running it on shapes alone. Our own parts need no TensorFlow."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import part_of, run_backbone
from resnet.parts.backbones import BACKBONES
from resnet.parts.checks import traced_shape
from resnet.parts.heads import HEADS
from resnet.parts.layers import POSITIONS, TOKEN_VARIABLES, Layers, Parameter
from resnet.parts.plugins import describe_failure

MOVING_STATISTICS = ("moving_mean", "moving_variance")
NORM_VARIABLES = ("gamma", "beta", *MOVING_STATISTICS)
_MAP, _SEQUENCE, _VECTOR = 3, 2, 1  # Each has so many axes after the batch.
_KINDS = {
    _MAP: "a map of [batch, height, width, channels]",
    _SEQUENCE: "a sequence of [batch, tokens, channels]",
    _VECTOR: "a vector of [batch, channels]",
}
_TOKEN_DEVIATION = 0.02


@dataclass
class Structure:
    """What running a network on shapes alone tells about it."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # These are in the order of the forward pass.
    head: list[str] = field(default_factory=list)  # These variables belong to the head.
    classifier: str | None = None  # This dense layer has a column of weights and a bias for each logit alone.
    branch_ends: list[str] = field(default_factory=list)  # Zeroing one shuts a residual branch, which still learns.
    distributions: dict[str, tuple[float, float]] = field(default_factory=dict)  # Each is a starting mean and std.
    feature_count: int = 0  # The backbone's map has so many channels, and the height and width below.
    feature_sides: tuple[int, ...] = ()
    has_class_token: bool = False  # That map comes from `token_map`, but for a second backbone's channels.
    head_only_pools: bool = False  # The head reads that map only through `mean` and `max`.
    has_open_branches: bool = False  # Some residual branch ends in no layer that could be zeroed.
    has_dropout: bool = False
    has_tensorflow_ops: bool = False  # Some part calls `layers.apply`.
    needs_sides: bool = False  # A graph of the network needs a known height and width.


@dataclass(frozen=True)
class Symbol:
    """Stands for a tensor, with its shape and where it came from."""

    sides: tuple[int, ...]  # The batch is left out.
    scaled_by: str | None = None  # This is the kernel or gamma of the layer that made it.
    depth: int = 0  # The longest path to it has so many layers.
    columns_of: str | None = None  # It comes from this dense layer, and no layer has mixed its channels since.

    def next(self, sides: Sequence[int], scaled_by: str | None = None) -> "Symbol":
        return Symbol(tuple(map(int, sides)), scaled_by, self.depth + 1)

    def by_column(self, sides: Sequence[int], *others: "Symbol") -> "Symbol":
        """The result of a layer that treats each channel of its inputs apart."""
        is_shared = all(other.columns_of == self.columns_of for other in others)
        return replace(self.next(sides), columns_of=self.columns_of if is_shared else None)

    def __repr__(self) -> str:
        return f"[batch, {', '.join(map(str, self.sides))}]"


def structure_of(spec: ModelSpec) -> Structure:
    layers = ShapeLayers()
    found = layers.found
    part_of(spec, BACKBONES, spec.architecture)  # An unknown name is no fault in a backbone.
    head = part_of(spec, HEADS, spec.head)
    with _blaming(f"the backbone {spec.architecture}"):
        feature_map = run_backbone(spec, layers, Symbol((*spec.shape, 3)))
        sides = _sides(feature_map, _MAP, "its result")
        found.feature_sides, found.feature_count = sides[:-1], sides[-1]
        found.has_class_token = feature_map is layers.last_token_map or spec.second is not None
    in_backbone = len(found.shapes)
    with _blaming(f"the head {spec.head}"):
        watched: Any = _Watched(layers, feature_map)
        logits = head(watched, feature_map, spec.class_num)
        found.head_only_pools = watched.readers <= {"mean", "max", "channels"}
        if _sides(logits, _VECTOR, "its result") != (spec.class_num,):
            raise UserError(f"it returns {logits}; return one logit for each of the {spec.class_num} classes")
    if found.needs_sides and not found.has_tensorflow_ops and spec.eval_shape != spec.shape:
        structure_of(replace(spec, image_size=spec.eval_size or spec.image_size))  # This refuses too small a size.
    found.head = list(found.shapes)[in_backbone:]
    found.classifier = logits.columns_of if f"{logits.columns_of}/bias" in found.shapes else None
    return found


class _Watched:
    """Passes every call on to `layers`, and notes which of them read one tensor."""

    def __init__(self, layers: Layers, tensor: Symbol) -> None:
        self._layers, self._tensor = layers, tensor
        self.readers: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._layers, name)

        def call(*arguments: Any, **named: Any) -> Any:
            if any(each is self._tensor for each in (*arguments, *named.values())):
                self.readers.add(name)
            return method(*arguments, **named)

        return call


class ShapeLayers(Layers):
    """Layers that compute only shapes, and record the variables that they would need."""

    def __init__(self) -> None:
        self.found = Structure()
        self.last_token_map: Symbol | None = None

    def conv(self, name: str, x: Symbol, filters: int, size: int, stride: int = 1) -> Symbol:
        return self.grouped_conv(name, x, filters, size, stride, 1)

    def grouped_conv(self, name: str, x: Symbol, filters: int, size: int, stride: int, groups: int) -> Symbol:
        height, width, channels = _sides(x, _MAP, f"the input of {name}")
        if size % 2 == 0 or stride < 1:
            raise UserError(f"{name} has size {size} and stride {stride}; use an odd size, and a stride of at least 1")
        if groups < 1 or channels % groups or filters % groups:
            raise UserError(f"{name} has {groups} groups; use a number that divides {channels} and {filters}")
        self._declare(name, kernel=(size, size, channels // groups, filters))
        return x.next((-(-height // stride), -(-width // stride), filters), f"{name}/kernel")

    def norm(self, name: str, x: Symbol) -> Symbol:
        self._declare(name, **dict.fromkeys(NORM_VARIABLES, _sides(x, (_MAP, _VECTOR), f"the input of {name}")[-1:]))
        return x.next(x.sides, f"{name}/gamma")

    def dense(self, name: str, x: Symbol, units: int) -> Symbol:
        return replace(self.bias(name, self.unit_dense(name, x, units)), scaled_by=f"{name}/kernel", depth=x.depth + 1)

    def unit_dense(self, name: str, x: Symbol, units: int) -> Symbol:
        self._declare(name, kernel=(*_channels(x, name), units))
        return replace(x.next((*x.sides[:-1], units)), columns_of=name)

    def bias(self, name: str, x: Symbol) -> Symbol:
        self._declare(name, bias=_channels(x, name))
        return x.by_column(x.sides)

    def scale(self, name: str, x: Symbol) -> Symbol:
        self._declare(name, gamma=_channels(x, name))
        return x.next(x.sides, f"{name}/gamma")

    def layer_norm(self, name: str, x: Symbol, epsilon: float = 1e-6) -> Symbol:
        self._declare(name, gamma=_channels(x, name), beta=_channels(x, name))
        return x.next(x.sides, f"{name}/gamma")

    def add(self, shortcut: Symbol, branch: Symbol) -> Symbol:
        if shortcut.sides != branch.sides:
            raise UserError(f"it adds {shortcut} and {branch}; give both the same shape")
        if shortcut.columns_of and shortcut.columns_of == branch.columns_of:  # This is a sum of two poolings.
            return branch.by_column(branch.sides)
        longer = max(branch, shortcut, key=lambda x: x.depth)
        if longer.scaled_by:
            self.found.branch_ends.append(longer.scaled_by)
        else:
            self.found.has_open_branches = True
        return longer.next(longer.sides)

    def channels(self, x: Symbol) -> int:
        return x.sides[-1]

    def relu(self, x: Symbol) -> Symbol:
        return x.next(x.sides)

    gelu = gelu_tanh = sigmoid = exp = relu

    def unit_length(self, x: Symbol) -> Symbol:
        return x.next(_sides(x, _VECTOR, "the input of unit_length"))

    def multiply(self, x: Symbol, factor: Symbol | float) -> Symbol:
        if isinstance(factor, Real):
            return replace(x.by_column(x.sides), scaled_by=x.scaled_by)
        if not isinstance(factor, Symbol) or factor.sides not in (x.sides, x.sides[2:]):
            raise UserError(f"it multiplies {x} by {factor}; use a number, the same shape, or a vector for a map")
        return replace(x.next(x.sides, x.scaled_by), depth=max(x.depth, factor.depth) + 1)

    def concat(self, *inputs: Symbol) -> Symbol:
        if len({x.sides[:-1] for x in inputs}) != 1:
            raise UserError(f"it concatenates {list(inputs)}; let them differ only in their channels")
        return max(inputs, key=lambda x: x.depth).next((*inputs[0].sides[:-1], sum(x.sides[-1] for x in inputs)))

    def spread(self, x: Symbol, height: int, width: int) -> Symbol:
        return x.next((height, width, *_sides(x, _VECTOR, "the input of spread")))

    def rescale(self, x: Symbol, factors: Sequence[float], offsets: Sequence[float]) -> Symbol:
        if not len(factors) == len(offsets) == _sides(x, _MAP, "the input of rescale")[-1]:
            raise UserError(f"it rescales {x}; give a factor and an offset for each channel")
        return x.next(x.sides)

    def max_pool(self, x: Symbol) -> Symbol:
        height, width, channels = _sides(x, _MAP, "the input of a pool")
        return x.next((-(-height // 2), -(-width // 2), channels))

    average_pool = max_pool

    def mean(self, x: Symbol) -> Symbol:
        return x.by_column(_sides(x, _MAP, "the input of mean")[-1:])

    def max(self, x: Symbol) -> Symbol:
        return x.by_column(_sides(x, _MAP, "the input of max")[-1:])

    def softmax_pool(self, values: Symbol, scores: Symbol) -> Symbol:
        height, width, channels = _sides(values, _MAP, "the input of softmax_pool")
        if scores.sides not in (values.sides, (height, width, 1)):
            raise UserError(f"it pools {values} by {scores}; give the scores the same shape, or one channel")
        return values.by_column((channels,), scores)

    def sides(self, x: Symbol) -> tuple[int, int]:
        self.found.needs_sides = True
        height, width, _ = _sides(x, _MAP, "the input of sides")
        return height, width

    def patches(self, name: str, x: Symbol, filters: int, size: int) -> Symbol:
        height, width = self.sides(x)
        if min(height, width) < size:
            raise UserError(f"{width}x{height} px hold no patch of {size}; use sides of at least {size}")
        self._declare(name, kernel=(size, size, x.sides[-1], filters), bias=(filters,))
        return x.next((height // size, width // size, filters), f"{name}/kernel")

    def tokens(self, name: str, x: Symbol, grid: int) -> Symbol:
        (height, width), channels = self.sides(x), x.sides[-1]
        shapes = dict(zip(TOKEN_VARIABLES, [(channels,), (channels,), (grid, grid, channels)], strict=True))
        self._declare(name, **shapes)
        self.found.distributions |= {f"{name}/{kind}": (0.0, _TOKEN_DEVIATION) for kind in shapes}
        return x.next((1 + height * width, channels))

    def patch_tokens(self, name: str, x: Symbol, grid: int) -> Symbol:
        (height, width), channels = self.sides(x), x.sides[-1]
        self._declare(name, **{POSITIONS: (grid, grid, channels)})
        self.found.distributions[f"{name}/{POSITIONS}"] = 0.0, _TOKEN_DEVIATION
        return x.next((height * width, channels))

    def attention(self, x: Symbol, heads: int) -> Symbol:
        count, channels = _sides(x, _SEQUENCE, "the input of attention")
        if heads < 1 or channels % (3 * heads):
            raise UserError(f"{channels} channels are not the queries, keys and values of {heads} heads of one width")
        return x.next((count, channels // 3))

    def attention_pool(self, values: Symbol, scores: Symbol) -> Symbol:
        count, channels = _sides(values, _SEQUENCE, "the input of attention_pool")
        if scores.sides[:-1] != (count,) or channels % scores.sides[-1]:
            raise UserError(f"it pools {values} by {scores}; give each token a score for each head of one width")
        return values.next((channels,))

    def token_map(self, x: Symbol, height: int, width: int, summary: Symbol | None = None) -> Symbol:
        count, channels = _sides(x, _SEQUENCE, "the input of token_map")
        if summary and (count, *summary.sides) != (height * width, channels):
            raise UserError(f"{x} and {summary} are not {height} x {width} tokens and a vector of their channels")
        if not summary and count != 1 + height * width:
            raise UserError(f"{x} is no class token and {height} x {width} others; give the sides of its map")
        self.last_token_map = x.next((height, width, 2 * channels))
        return self.last_token_map

    def dropout(self, x: Symbol, rate: float) -> Symbol:
        if not 0 <= rate < 1:
            raise UserError(f"dropout has a rate of {rate}; use one of at least 0 and below 1")
        self.found.has_dropout = True
        return x

    def parameter(self, name: str, shape: Sequence[int], mean: float = 0.0, std: float = 0.0) -> Parameter:
        parameter = super().parameter(name, shape)
        self._declare(name, value=parameter.shape)
        self.found.distributions[parameter.name] = mean, std
        return parameter

    def apply(self, function: Callable[..., Any], *inputs: Symbol | Parameter) -> Symbol:
        symbols = [each for each in inputs if not isinstance(each, Parameter)]
        if not symbols or not all(isinstance(each, Symbol) for each in symbols):
            raise UserError("layers.apply takes maps or vectors, and parameters; put constants inside its function")
        shapes = [each.shape if isinstance(each, Parameter) else (None, *each.sides) for each in inputs]
        result = traced_shape(function, shapes, "a function given to layers.apply")
        if len(result) - 1 not in (_MAP, _VECTOR) or result[0] is not None or None in result[1:]:
            raise UserError(
                f"a function given to layers.apply returns {result}; return {_KINDS[_MAP]} or {_KINDS[_VECTOR]}, "
                "and give a reshape -1 for the batch and numbers for the rest"
            )
        self.found.has_tensorflow_ops = self.found.needs_sides = True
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


def _sides(x: object, axes: int | tuple[int, ...], what: str) -> tuple[int, ...]:
    allowed = (axes,) if isinstance(axes, int) else axes
    if not isinstance(x, Symbol) or len(x.sides) not in allowed:
        raise UserError(f"{what} is {x}; it must be {' or '.join(_KINDS[each] for each in allowed)}")
    return x.sides


def _channels(x: object, layer: str) -> tuple[int, ...]:
    return _sides(x, tuple(_KINDS), f"the input of {layer}")[-1:]


@contextlib.contextmanager
def _blaming(part: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in {part}, {error}") from error
    except Exception as error:
        cure = (
            "build it from the methods of `layers`, such as layers.channels, and put TensorFlow's ops in layers.apply"
        )
        raise UserError(f"{part} fails with {describe_failure(error)}; {cure}") from error
