"""Which nodes of a backbone work in integers."""

from dataclasses import dataclass

from onnx import NodeProto

from resnet.export.int8.editing import Editor
from resnet.export.onnx_model import PLANES

_CARRIERS = ("Relu", "Add", "MaxPool")  # a positive factor on a channel passes through these unchanged


@dataclass(frozen=True)
class Region:
    layers: list[NodeProto]  # convolutions and dense layers
    carriers: list[NodeProto]  # nodes that read only integers, and so need not leave them

    @property
    def nodes(self) -> list[NodeProto]:
        return self.layers + self.carriers

    @property
    def results(self) -> set[str]:
        """Those held as integers. A dense layer gives floats, so a transformer's residual stream is never rounded."""
        return {node.output[0] for node in self.nodes if node.op_type != "MatMul"}


def find_region(editor: Editor) -> Region:
    """The first convolution stays in float: it is cheap, and every later layer inherits its error."""
    region = Region([], [])
    for node in editor.nodes:
        if node.op_type in ("Conv", "MatMul") and editor.is_constant(node.input[1]) and node.input[0] != PLANES:
            region.layers.append(node)
        elif node.op_type in _CARRIERS and region.results.issuperset(node.input):
            region.carriers.append(node)
    return region
