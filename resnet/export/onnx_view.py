"""A model's view as ONNX nodes, as `resnet.inputs.viewing` has it in TensorFlow."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from resnet.config.model import ModelSpec
from resnet.export.onnx_layers import Graph
from resnet.images.views import PADDING, TURN_MARGIN, Window, may_lie_on_side, on_side, window_of

_OPERATORS = {
    **{"reduce_min": "ReduceMin", "reduce_max": "ReduceMax", "minimum": "Min", "maximum": "Max"},
    **{"round": "Round", "where": "Where"},
}


class _Arithmetic:
    """TensorFlow's names for the sums that a view does on a picture's sides. All values are float32."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        vars(self).update({name: functools.partial(self.apply, operator) for name, operator in _OPERATORS.items()})

    def apply(self, operator: str, *inputs: Any, **attributes: Any) -> "_Value":
        names = [one.name if isinstance(one, _Value) else self.graph.constant(one) for one in inputs]
        return _Value(self, self.graph.node(operator, *names, **attributes))

    def whole(self, *numbers: int) -> "_Value":
        return _Value(self, self.graph.constant(numbers, np.int64))

    def joined(self, *vectors: Any) -> "_Value":
        """The result is int64, which shapes and indices must be."""
        return self.apply("Cast", self.apply("Concat", *vectors, axis=0), to=TensorProto.INT64)


def _operator(name: str, order: int = 1) -> Callable[["_Value", Any], "_Value"]:
    return lambda self, other: self.ops.apply(name, *(self, other)[::order])


@dataclass(frozen=True)
class _Value:
    ops: _Arithmetic
    name: str

    __array_ufunc__ = None  # This makes a NumPy array on the left of an operator call our method.
    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", -1)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", -1)
    __ge__ = _operator("GreaterOrEqual")

    def __floordiv__(self, other: Any) -> "_Value":
        return self.ops.apply("Floor", self / other)

    def pick(self, *places: int) -> "_Value":
        return self.ops.apply("Gather", self, self.ops.whole(*places))


def as_float_planes(graph: Graph, images: str) -> str:
    return graph.node("Transpose", graph.node("Cast", images, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])


def evaluation_view(graph: Graph, images: str, spec: ModelSpec) -> str:
    """Turn uint8 [batch, height, width, 3] into float32 planes of `spec.eval_shape`."""
    ops = _Arithmetic(graph)
    pictures = _Value(ops, images)
    shape = ops.apply("Cast", ops.apply("Shape", pictures), to=TensorProto.FLOAT)
    window = window_of(spec, shape.pick(1, 2), ops)
    bounds = ops.joined(window.corner), ops.joined(window.corner + window.blocks * window.ratio)
    cut = _Value(ops, as_float_planes(graph, ops.apply("Slice", pictures, *bounds, ops.whole(1, 2)).name))
    if spec.interpolation == "bilinear":
        resized = _bilinear(cut, window, shape.pick(0))
    else:
        resized = _antialiased(cut, window, is_cubic=spec.interpolation == "bicubic")
    margins = ops.joined([0, 0], window.before, [0, 0], window.after)
    padded = ops.apply("Pad", ops.apply("Floor", resized + 0.5), margins, PADDING)
    return ops.apply("Reshape", padded, ops.whole(-1, 3, *spec.eval_shape)).name  # Runtimes plan by known shapes.


def with_turns(graph: Graph, images: str, planes: str, spec: ModelSpec) -> tuple[str, str]:
    """`planes`, followed by both their quarter turns if the pictures may lie on their side, and each part's margin."""
    ops = _Arithmetic(graph)
    shape = ops.apply("Cast", ops.apply("Shape", _Value(ops, images)), to=TensorProto.FLOAT)
    is_odd = may_lie_on_side(spec.view, (shape.pick(1), shape.pick(2)))
    transposed = graph.node("Transpose", evaluation_view(graph, images, on_side(spec)), perm=[0, 1, 3, 2])
    every = graph.node("Concat", planes, *(reversed_planes(graph, transposed, (axis,)) for axis in (0, 1)), axis=0)
    parts = ops.apply("Where", is_odd, [3], [1])
    return (
        ops.apply("Slice", _Value(ops, every), ops.whole(0), ops.joined(parts * shape.pick(0))).name,
        ops.apply("Slice", [0, TURN_MARGIN, TURN_MARGIN], ops.whole(0), ops.joined(parts)).name,
    )


def reversed_planes(graph: Graph, planes: str, axes: tuple[int, ...]) -> str:
    for axis in axes:
        bounds = -1, np.iinfo(np.int64).min, 2 + axis, -1  # start, end, axis and step
        planes = graph.node("Slice", planes, *(graph.constant([bound], np.int64) for bound in bounds))
    return planes


def _bilinear(cut: _Value, window: Window, batch: _Value) -> _Value:
    ops = cut.ops
    split = ops.joined([0, 3], window.blocks.pick(0), window.ratio, window.blocks.pick(1), window.ratio)
    averaged = ops.apply("ReduceMean", ops.apply("Reshape", cut, split), axes=[3, 5], keepdims=0)
    absent, sizes = _Value(ops, ""), ops.joined(batch, [3], window.size)
    how = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
    return ops.apply("Resize", averaged, absent, absent, sizes, **how)


def _antialiased(cut: _Value, window: Window, is_cubic: bool) -> _Value:
    """Two matrix products, since Resize cannot antialias before opset 18."""
    ops = cut.ops
    down, across = (_filter_weights(window.blocks.pick(axis), window.size.pick(axis), is_cubic) for axis in (0, 1))
    resized = ops.apply("MatMul", down, ops.apply("MatMul", cut, ops.apply("Transpose", across)))
    return ops.apply("Clip", resized, 0, 255)


def _filter_weights(length: _Value, size: _Value, is_cubic: bool) -> _Value:
    """Return [size, length] weights: Keys's kernel with a = -0.5, or a triangle, widened by the factor of shrinking."""
    ops, scale = length.ops, length / size
    old, new = (ops.apply("Range", 0.5, ops.apply("Squeeze", count), 1) for count in (length, size))
    distances = ops.apply("Abs", ops.apply("Unsqueeze", new * scale, ops.whole(1)) - old)
    x = ops.apply("Min", distances / ops.apply("Max", scale, 1), 2)
    if is_cubic:
        weights = ops.apply("Where", x >= 1, ((2.5 - 0.5 * x) * x - 4) * x + 2, (1.5 * x - 2.5) * x * x + 1)
    else:
        weights = ops.apply("Max", 1 - x, 0)
    return weights / ops.apply("ReduceSum", weights, ops.whole(1))
