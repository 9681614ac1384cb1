"""The view and the network as one ONNX model. Needs no TensorFlow."""

import json
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.activation import to_probability
from resnet.export.description import description
from resnet.export.onnx_layers import Graph
from resnet.export.onnx_view import as_float_planes, evaluation_view, reversed_planes, with_turns
from resnet.images.views import MIRRORS, ODD_AXIS
from resnet.model.architectures import describe_network, run_backbone, run_head
from resnet.model.pretrained import Pretrained
from resnet.model.structure import structure_of
from resnet.model.unfamiliar import LIMIT, unfamiliar_score

# Old on purpose: every runtime that a cluster is likely to have reads these.
_OPSET, _IR_VERSION = 13, 7
PLANES = "planes"  # This names the input of a Backbone.


@dataclass(frozen=True)
class Backbone:
    """A backbone as a model of its own, from normalised planes to the feature map."""

    onnx: ModelProto
    shape: tuple[int, ...]  # The feature map has this height, width and number of channels.


def check_exportable(spec: ModelSpec) -> None:
    if structure_of(spec).has_tensorflow_ops:
        raise UserError(
            f"{describe_network(spec)} uses layers.apply, whose ops cannot be written as ONNX; export a SavedModel"
        )


def build_onnx(model: Pretrained, resize: bool, backbone: Backbone | None = None) -> ModelProto:
    """The input is RGB, uint8 [batch, height, width, 3]: whole pictures with `resize`, else their views.

    `backbone` takes the place of the model's own.
    """
    check_exportable(model.spec)
    spec, graph, structure = model.spec, Graph(model), structure_of(model.spec)
    pixels = evaluation_view(graph, "images", spec) if resize else as_float_planes(graph, "images")
    pixels, margins = with_turns(graph, "images", pixels, spec) if resize and spec.view in ODD_AXIS else (pixels, None)
    mean, std = map(graph.constant, normalisation(spec))
    images, mirrors = graph.node("Div", graph.node("Sub", pixels, mean), std), MIRRORS[spec.eval_flips]
    if len(mirrors) > 1:
        images = graph.node("Concat", *(reversed_planes(graph, images, axes) for axes in mirrors), axis=0)
    maps = graph.include(backbone.onnx, images, backbone.shape) if backbone else run_backbone(spec, graph, images)
    features, logits = graph.mean(maps), run_head(spec, graph, maps)
    if len(mirrors) > 1:
        features = _mean_of_parts(graph, features, len(mirrors), structure.feature_count)
        logits = _mean_of_parts(graph, logits, len(mirrors), spec.class_num)
    if margins:
        features, logits = _over_turns(graph, features, logits, margins, spec)
    logits = _answer_odds(graph, logits, spec)
    graph.node("Identity", features, output="features")
    graph.node("Identity", logits, output="logits")
    graph.node(spec.activation.capitalize(), logits, output="scores")

    sides = ["height", "width"] if resize else list(spec.eval_shape)
    widths = {"scores": spec.class_num, "logits": spec.class_num, "features": structure.feature_count}
    inputs = [helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", *sides, 3])]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size]) for name, size in widths.items()]
    graph.node("GreaterOrEqual", *_to_compare(graph, logits, model), output="decisions")
    outputs.append(helper.make_tensor_value_info("decisions", TensorProto.BOOL, ["batch", spec.class_num]))
    if model.unfamiliar:
        score = unfamiliar_score(graph, features, model.unfamiliar)
        graph.node("Reshape", score, graph.constant([-1], np.int64), output="unfamiliar_score")
        graph.node("Greater", "unfamiliar_score", graph.constant(LIMIT), output="unfamiliar")
        kinds = {"unfamiliar": TensorProto.BOOL, "unfamiliar_score": TensorProto.FLOAT}
        outputs += [helper.make_tensor_value_info(name, kind, ["batch"]) for name, kind in kinds.items()]
    exported = _as_model(graph, spec, inputs, outputs)
    helper.set_model_props(exported, {key: json.dumps(value) for key, value in description(model).items()})
    return exported


def build_backbone(model: Pretrained) -> Backbone:
    spec, graph = model.spec, Graph(model)
    maps = run_backbone(spec, graph, PLANES)
    sides, channels = graph.sides(maps), graph.channels(maps)
    planes = helper.make_tensor_value_info(PLANES, TensorProto.FLOAT, ["batch", 3, *spec.eval_shape])
    result = helper.make_tensor_value_info(maps, TensorProto.FLOAT, ["batch", channels, *sides])
    return Backbone(_as_model(graph, spec, [planes], [result]), (*sides, channels))


def normalisation(spec: ModelSpec) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of planes from 0 to 255."""
    return np.reshape(spec.mean, (3, 1, 1)) * 255, np.reshape(spec.std, (3, 1, 1)) * 255


def _as_model(graph: Graph, spec: ModelSpec, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> ModelProto:
    return helper.make_model(
        helper.make_graph(graph.nodes, f"resnet{spec.depth}", inputs, outputs, graph.constants),
        producer_name="resnet-horovod",
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )


def _answer_odds(graph: Graph, logits: str, spec: ModelSpec) -> str:
    """Do what `answers.answer_odds` does."""
    for question in spec.competing:
        own = graph.node("Gather", logits, graph.constant([question.classes], np.int64), axis=1)
        rivals = graph.add(own, graph.constant(question.without_own))
        places = np.zeros((len(question.classes), spec.class_num))
        places[range(len(places)), question.classes] = 1
        others = graph.node("ReduceLogSumExp", rivals, axes=[2], keepdims=0)
        logits = graph.node("Sub", logits, graph.node("MatMul", others, graph.constant(places)))
    return logits


def _to_compare(graph: Graph, logits: str, model: Pretrained) -> tuple[str, str]:
    """A class is present where the first reaches the second. In float32, a sure softmax would round to 1."""
    if model.spec.activation != "softmax":
        return logits, graph.constant(0 if model.cuts is None else model.cuts)
    if model.cuts is None:
        return logits, graph.node("ReduceMax", logits, axes=[1])
    scores = graph.node("Softmax", graph.node("Cast", logits, to=TensorProto.DOUBLE))
    return scores, graph.constant(to_probability(model.cuts), np.float64)


def _over_turns(graph: Graph, features: str, logits: str, margins: str, spec: ModelSpec) -> tuple[str, str]:
    """Do what `viewing.over_turns` does. The rows are in as many parts as there are `margins`."""

    def in_parts(rows: str, width: int) -> str:
        shape = graph.node("Concat", graph.node("Shape", margins), graph.constant([-1, width], np.int64), axis=0)
        return graph.node("Reshape", rows, shape)

    upright = graph.node("Gather", in_parts(features, structure_of(spec).feature_count), graph.constant(0, np.int64))
    margin_of_part = graph.node("Reshape", margins, graph.constant([-1, 1, 1], np.int64))
    lowered = graph.node("Sub", in_parts(logits, spec.class_num), margin_of_part)
    upright = graph.node("Identity", upright, shape=[structure_of(spec).feature_count])
    return upright, graph.node("ReduceMax", lowered, axes=[0], keepdims=0)


def _mean_of_parts(graph: Graph, rows: str, parts: int, width: int) -> str:
    stacked = graph.node("Reshape", rows, graph.constant([parts, -1, width], np.int64))
    return graph.node("ReduceMean", stacked, axes=[0], keepdims=0, shape=[width])
