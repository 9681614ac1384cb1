"""A network's layers as ONNX nodes."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from resnet.model.inventory import NORM_VARIABLES
from resnet.model.pretrained import Pretrained
from resnet.parts.layers import Layers


class Graph(Layers):
    """Layers whose tensors are the names of values in NCHW."""

    def __init__(self, model: Pretrained) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._weights = model.weights
        self._channels: dict[str, int] = {}
        self._epsilon = model.spec.batch_norm_epsilon

    def node(self, operator: str, *inputs: str, output: str | None = None, channels: int = 0, **attributes: Any) -> str:
        output = output or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], name=f"{output}_node", **attributes))
        self._channels[output] = channels or self.channels(inputs[0])
        return output

    def channels(self, x: str) -> int:
        return self._channels.get(x, 3)

    def constant(self, value: Any, kind: type = np.float32, name: str | None = None) -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, kind), name))
        return name

    def _variable(self, name: str) -> str:
        value = self._weights[name]
        return self.constant(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value, name=name)

    def conv(self, name: str, x: str, filters: int, size: int, stride: int = 1) -> str:
        kernel = self._variable(f"{name}/kernel")
        return self.node(
            "Conv", x, kernel, channels=filters, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4
        )

    def norm(self, name: str, x: str) -> str:
        variables = [self._variable(f"{name}/{kind}") for kind in NORM_VARIABLES]
        return self.node("BatchNormalization", x, *variables, epsilon=self._epsilon)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def add(self, shortcut: str, branch: str) -> str:
        return self.node("Add", shortcut, branch)

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean(self, x: str) -> str:
        return self.node("Flatten", self.node("GlobalAveragePool", x))

    def dense(self, name: str, x: str, units: int) -> str:
        return self.node("Gemm", x, self._variable(f"{name}/kernel"), self._variable(f"{name}/bias"), channels=units)
