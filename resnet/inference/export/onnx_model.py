"""The view and the network as one ONNX model. Needs no TensorFlow."""

import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.images.views import central_square
from resnet.inference.export.description import description
from resnet.inference.export.onnx_layers import Graph
from resnet.model.architectures import describe_network, forward
from resnet.model.inventory import inventory_of
from resnet.model.pretrained import Pretrained

# Old on purpose: every runtime that a cluster is likely to have reads these.
_OPSET, _IR_VERSION = 13, 7


class _Arithmetic:
    """TensorFlow's names for the sums that a view does on a picture's sides. All values are float32."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.reduce_min, self.reduce_max, self.round, self.maximum, self.where = (
            functools.partial(self.apply, operator) for operator in ("ReduceMin", "ReduceMax", "Round", "Max", "Where")
        )

    def apply(self, operator: str, *inputs: "_Value | float") -> "_Value":
        names = [(one if isinstance(one, _Value) else self.constant(one)).name for one in inputs]
        return _Value(self, self._graph.node(operator, *names))

    def constant(self, numbers: Any) -> "_Value":
        return _Value(self, self._graph.constant(numbers))

    def cast(self, whole_numbers: "_Value", kind: str) -> "_Value":
        return whole_numbers  # float32 holds them exactly


@dataclass(frozen=True)
class _Value:
    ops: _Arithmetic
    name: str

    def __sub__(self, other: "_Value | float") -> "_Value":
        return self.ops.apply("Sub", self, other)

    def __mul__(self, other: "_Value | float") -> "_Value":
        return self.ops.apply("Mul", self, other)

    def __floordiv__(self, other: "_Value | float") -> "_Value":
        return self.ops.apply("Floor", self.ops.apply("Div", self, other))

    def __le__(self, other: "_Value | float") -> "_Value":
        return self.ops.apply("LessOrEqual", self, other)


def build_onnx(model: Pretrained, resize: bool) -> ModelProto:
    """The input is RGB, uint8 [batch, height, width, 3]: whole pictures with `resize`, else the central squares."""
    spec, graph, inventory = model.spec, Graph(model), inventory_of(model.spec)
    if inventory.has_tensorflow_ops:
        raise UserError(
            f"{describe_network(spec)} uses layers.apply, whose ops cannot be written as ONNX; export a SavedModel"
        )
    pixels = _central_view(graph, "images", spec) if resize else _as_float_planes(graph, "images")
    mean, std = (graph.constant(np.reshape(colour, (3, 1, 1)) * 255) for colour in (spec.mean, spec.std))
    features, logits = forward(spec, graph, graph.node("Div", graph.node("Sub", pixels, mean), std))
    graph.node("Identity", features, output="features")
    graph.node("Identity", logits, output="logits")
    graph.node(spec.activation.capitalize(), logits, output="scores")

    sides = ["height", "width"] if resize else [spec.image_size] * 2
    widths = {"scores": spec.class_num, "logits": spec.class_num, "features": inventory.feature_count}
    inputs = [helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", *sides, 3])]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size]) for name, size in widths.items()]
    exported = helper.make_model(
        helper.make_graph(graph.nodes, f"resnet{spec.depth}", inputs, outputs, graph.constants),
        producer_name="resnet-horovod",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    helper.set_model_props(exported, {key: json.dumps(value) for key, value in description(model).items()})
    return exported


def _as_float_planes(graph: Graph, images: str) -> str:
    return graph.node("Transpose", graph.node("Cast", images, to=TensorProto.FLOAT), perm=[0, 3, 1, 2])


def _central_view(graph: Graph, images: str, spec: ModelSpec) -> str:
    """Cut, average and resize, as `resnet.inputs.decoding.central_view` does in TensorFlow."""

    def whole(*values: int) -> str:
        return graph.constant(values, np.int64)

    shape = graph.node("Shape", images)
    sides = graph.node("Cast", graph.node("Gather", shape, whole(1, 2)), to=TensorProto.FLOAT)
    ops = _Arithmetic(graph)
    square = central_square(_Value(ops, sides), spec.image_size, spec.eval_crop, ops)
    corner, blocks, ratio = (value.name for value in square)
    side = graph.node("Mul", blocks, ratio)
    bounds = [graph.node("Cast", bound, to=TensorProto.INT64) for bound in (corner, graph.add(corner, side))]
    centre = _as_float_planes(graph, graph.node("Slice", images, *bounds, whole(1, 2)))
    split = graph.node("Concat", graph.constant([0, 3]), blocks, ratio, blocks, ratio, axis=0)
    squares = graph.node("Reshape", centre, graph.node("Cast", split, to=TensorProto.INT64))
    centre = graph.node("ReduceMean", squares, axes=[3, 5], keepdims=0)
    sizes = graph.node("Concat", graph.node("Gather", shape, whole(0)), whole(3, *[spec.image_size] * 2), axis=0)
    resized = graph.node("Resize", centre, "", "", sizes, mode="linear", coordinate_transformation_mode="half_pixel")
    return graph.node("Floor", graph.add(resized, graph.constant(0.5)))
