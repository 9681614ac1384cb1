"""The view and the network as one ONNX model. Needs no TensorFlow."""

import json

import numpy as np
from onnx import ModelProto, TensorProto, helper

from resnet.errors import UserError
from resnet.images.views import MIRRORS
from resnet.inference.export.description import description
from resnet.inference.export.onnx_layers import Graph
from resnet.inference.export.onnx_view import as_float_planes, evaluation_view
from resnet.model.architectures import describe_network, forward
from resnet.model.inventory import inventory_of
from resnet.model.pretrained import Pretrained

# Old on purpose: every runtime that a cluster is likely to have reads these.
_OPSET, _IR_VERSION = 13, 7


def build_onnx(model: Pretrained, resize: bool) -> ModelProto:
    """The input is RGB, uint8 [batch, height, width, 3]: whole pictures with `resize`, else their views."""
    spec, graph, inventory = model.spec, Graph(model), inventory_of(model.spec)
    if inventory.has_tensorflow_ops:
        raise UserError(
            f"{describe_network(spec)} uses layers.apply, whose ops cannot be written as ONNX; export a SavedModel"
        )
    pixels = evaluation_view(graph, "images", spec) if resize else as_float_planes(graph, "images")
    mean, std = (graph.constant(np.reshape(colour, (3, 1, 1)) * 255) for colour in (spec.mean, spec.std))
    images, mirrors = graph.node("Div", graph.node("Sub", pixels, mean), std), MIRRORS[spec.eval_flips]
    if len(mirrors) == 1:
        features, logits = forward(spec, graph, images)
    else:
        mirrored = graph.node("Concat", *(_reversed(graph, images, axes) for axes in mirrors), axis=0)
        features, logits = forward(spec, graph, mirrored)
        features = _mean_of_parts(graph, features, len(mirrors), inventory.feature_count)
        logits = _mean_of_parts(graph, logits, len(mirrors), spec.class_num)
    graph.node("Identity", features, output="features")
    graph.node("Identity", logits, output="logits")
    graph.node(spec.activation.capitalize(), logits, output="scores")

    sides = ["height", "width"] if resize else list(spec.eval_shape)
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


def _reversed(graph: Graph, planes: str, axes: tuple[int, ...]) -> str:
    for axis in axes:
        bounds = -1, np.iinfo(np.int64).min, 2 + axis, -1  # start, end, axis and step
        planes = graph.node("Slice", planes, *(graph.constant([bound], np.int64) for bound in bounds))
    return planes


def _mean_of_parts(graph: Graph, rows: str, parts: int, width: int) -> str:
    stacked = graph.node("Reshape", rows, graph.constant([parts, -1, width], np.int64))
    return graph.node("ReduceMean", stacked, axes=[0], keepdims=0)
