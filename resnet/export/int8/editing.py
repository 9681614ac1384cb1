"""Change a float model's nodes and constants in place, and find the nodes that can work in integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from resnet.export.onnx_model import PLANES

_CARRIERS = ("Relu", "Add", "MaxPool")  # A positive factor on a channel passes through these unchanged.


class Editor:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.nodes = model, model.graph.node
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def get(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name])

    def set(self, name: str, value: np.ndarray | float) -> str:
        if name not in self._constants:
            self._constants[name] = self.model.graph.initializer.add()
        self._constants[name].CopyFrom(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def multiply(self, name: str, factor: np.ndarray) -> None:
        self.set(name, self.get(name) * factor)

    def along_inputs(self, layer: NodeProto, values: np.ndarray) -> np.ndarray:
        """Lay out values for each input channel, which is their first axis, to multiply the layer's kernel."""
        if layer.op_type == "MatMul":
            return values[:, None]
        groups, filters = attribute(layer, "group", 1), self._constants[layer.input[1]].dims[0]
        return np.repeat(values.reshape(groups, -1, *values.shape[1:]), filters // groups, axis=0)

    def readers(self, value: str) -> list[NodeProto]:
        return [node for node in self.nodes if value in node.input]

    def insert_gain(self, value: str, readers: list[NodeProto]) -> str:
        """Let `readers` read `value` times a new constant of 1. Returns that product."""
        product = f"{value}_scaled"
        for node in readers:
            node.input[:] = [product if name == value else name for name in node.input]
        gain = helper.make_node("Mul", [value, self.set(f"{value}_gain", 1)], [product], name=f"{product}_node")
        after = next((place for place, node in enumerate(self.nodes) if value in node.output), -1)
        self.nodes.insert(after + 1, gain)
        return product


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def fold_batch_norms(editor: Editor) -> None:
    """Give every convolution a bias, and fold into it a batch norm that alone reads it."""
    for conv in [node for node in editor.nodes if node.op_type == "Conv"]:
        if len(conv.input) < 3:
            conv.input.append(editor.set(f"{conv.output[0]}_bias", np.zeros(len(editor.get(conv.input[1])))))
        readers = editor.readers(conv.output[0])
        if [node.op_type for node in readers] == ["BatchNormalization"]:
            [norm], (_, kernel, bias) = readers, conv.input
            gamma, beta, mean, variance = map(editor.get, norm.input[1:])
            gain = gamma / np.sqrt(variance + attribute(norm, "epsilon"))
            editor.multiply(kernel, gain[:, None, None, None])
            editor.set(bias, (editor.get(bias) - mean) * gain + beta)
            conv.output[0] = norm.output[0]
            editor.nodes.remove(norm)


@dataclass(frozen=True)
class Region:
    layers: list[NodeProto]  # These are the convolutions and dense layers.
    carriers: list[NodeProto]  # These nodes read only integers, so their results can stay integers.

    @property
    def nodes(self) -> list[NodeProto]:
        return self.layers + self.carriers

    @property
    def results(self) -> set[str]:
        """These values are integers. Dense layers give floats, so a transformer's residual stream is not rounded."""
        return {node.output[0] for node in self.nodes if node.op_type != "MatMul"}


def find_region(editor: Editor) -> Region:
    """The first convolution stays in float: it is cheap, and every later layer inherits its error."""
    region, pictures = Region([], []), {PLANES}
    for node in editor.nodes:
        if node.op_type in ("Mul", "Add") and node.input[0] in pictures and editor.is_constant(node.input[1]):
            pictures.add(node.output[0])  # A second backbone normalises them in its own way.
        elif node.op_type in ("Conv", "MatMul") and editor.is_constant(node.input[1]) and node.input[0] not in pictures:
            region.layers.append(node)
        elif node.op_type in _CARRIERS and region.results.issuperset(node.input):
            region.carriers.append(node)
    return region
