"""A network's layers as ONNX nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, compose, helper, numpy_helper

from resnet.model.pretrained import Pretrained
from resnet.model.structure import NORM_VARIABLES
from resnet.model.variables import TANH_CUBIC, TANH_LINEAR, bicubic_matrix
from resnet.parts.layers import POSITIONS, TOKEN_VARIABLES, Layers


class Graph(Layers):
    """Layers whose tensors are the names of values. Maps are NCHW; sequences have their channels last."""

    def __init__(self, model: Pretrained) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._weights = model.weights | (model.unfamiliar or {})
        self._shapes: dict[str, tuple[int, ...]] = {}  # A result's shape lacks the batch, and has the channels last.
        self._image_shape = (*model.spec.eval_shape, 3)
        self._epsilon = model.spec.batch_norm_epsilon

    def node(
        self, operator: str, *inputs: str, output: str | None = None, shape: Sequence[int] = (), **attributes: Any
    ) -> str:
        output = output or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], name=f"{output}_node", **attributes))
        self._shapes[output] = tuple(map(int, shape)) or self._shape(inputs[0])
        return output

    def constant(self, value: Any, kind: type = np.float32, name: str | None = None) -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, kind), name))
        return name

    def include(self, model: ModelProto, x: str, shape: Sequence[int]) -> str:
        """Apply a model of one input and one output."""
        other = compose.add_prefix_graph(model.graph, f"part_{len(self.nodes)}/")
        self.node("Identity", x, output=other.input[0].name)
        self.nodes += other.node
        self.constants += other.initializer
        return self.node("Identity", other.output[0].name, shape=shape)

    def channels(self, x: str) -> int:
        return self._shape(x)[-1]

    def sides(self, x: str) -> tuple[int, int]:
        height, width, _ = self._shape(x)
        return height, width

    def conv(self, name: str, x: str, filters: int, size: int, stride: int = 1) -> str:
        return self.grouped_conv(name, x, filters, size, stride, 1)

    def grouped_conv(self, name: str, x: str, filters: int, size: int, stride: int, groups: int) -> str:
        window = self._window(x, filters, size, stride)
        return self.node("Conv", x, self._variable(f"{name}/kernel"), pads=[size // 2] * 4, group=groups, **window)

    def norm(self, name: str, x: str) -> str:
        variables = [self._variable(f"{name}/{kind}") for kind in NORM_VARIABLES]
        return self.node("BatchNormalization", x, *variables, epsilon=self._epsilon)

    def relu(self, x: str) -> str:
        return self.node("Relu", x)

    def gelu(self, x: str) -> str:
        """As in layer norm, the nodes are in the order that ONNX Runtime can fuse."""
        gate = self.add(self.node("Erf", self.node("Div", x, self.constant(np.sqrt(2)))), self.constant(1))
        return self.multiply(self.multiply(x, gate), 0.5)

    def gelu_tanh(self, x: str) -> str:
        """This, too, is a form that ONNX Runtime fuses."""
        cubic = self.multiply(self.node("Pow", x, self.constant(3)), TANH_CUBIC / TANH_LINEAR)
        gate = self.add(self.node("Tanh", self.multiply(self.add(x, cubic), TANH_LINEAR / 2)), self.constant(1))
        return self.multiply(self.multiply(x, 0.5), gate)

    def unit_length(self, x: str) -> str:
        return self.node("Div", x, self.node("Max", self.node("ReduceL2", x, axes=[1]), self.constant(1e-6)))

    def sigmoid(self, x: str) -> str:
        return self.node("Sigmoid", x)

    def exp(self, x: str) -> str:
        return self.node("Exp", x)

    def add(self, shortcut: str, branch: str) -> str:
        return self.node("Add", shortcut, branch)

    def multiply(self, x: str, factor: str | float) -> str:
        if not isinstance(factor, str):
            factor = self.constant(factor)
        elif self._is_map(x) and not self._is_map(factor):
            factor = self._reshape(factor, 0, 0, 1, 1)
        return self.node("Mul", x, factor)

    def concat(self, *inputs: str) -> str:
        shape = (*self._shape(inputs[0])[:-1], sum(map(self.channels, inputs)))
        return self.node("Concat", *inputs, axis=self._channel_axis(inputs[0]), shape=shape)

    def spread(self, x: str, height: int, width: int) -> str:
        sides = self.constant([1, 1, height, width], np.int64)
        return self.node("Expand", self._reshape(x, 0, 0, 1, 1), sides, shape=(height, width, self.channels(x)))

    def rescale(self, x: str, factors: Sequence[float], offsets: Sequence[float]) -> str:
        factor, offset = (self.constant(np.reshape(each, (-1, 1, 1))) for each in (factors, offsets))
        return self.add(self.node("Mul", x, factor), offset)

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", x, pads=[1] * 4, **self._window(x, self.channels(x), 3, 2))

    def average_pool(self, x: str) -> str:
        return self.node("AveragePool", x, pads=[0, 0, 1, 1], **self._window(x, self.channels(x), 2, 2))

    def mean(self, x: str) -> str:
        return self.node("Flatten", self.node("GlobalAveragePool", x), shape=[self.channels(x)])

    def max(self, x: str) -> str:
        return self.node("Flatten", self.node("GlobalMaxPool", x), shape=[self.channels(x)])

    def softmax_pool(self, values: str, scores: str) -> str:
        weights = self.node("Softmax", self._reshape(scores, 0, 0, -1), axis=2)
        weighted = self.node("Mul", self._reshape(values, 0, 0, -1), weights)
        return self.node("ReduceSum", weighted, self.constant([2], np.int64), keepdims=0, shape=[self.channels(values)])

    def dense(self, name: str, x: str, units: int) -> str:
        if len(self._shape(x)) > 1:
            return self.bias(name, self._project(name, x, self._weights[f"{name}/kernel"]))
        return self.node("Gemm", x, self._variable(f"{name}/kernel"), self._variable(f"{name}/bias"), shape=[units])

    def unit_dense(self, name: str, x: str, units: int) -> str:
        kernel = self._weights[f"{name}/kernel"]
        return self._project(name, x, kernel / np.linalg.norm(kernel, axis=0).clip(1e-6))

    def bias(self, name: str, x: str) -> str:
        return self.add(x, self._per_channel(f"{name}/bias", x))

    def scale(self, name: str, x: str) -> str:
        return self.node("Mul", x, self._per_channel(f"{name}/gamma", x))

    def layer_norm(self, name: str, x: str, epsilon: float = 1e-6) -> str:
        axes = [self._channel_axis(x)]
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes=axes))
        variance = self.node("ReduceMean", self.node("Pow", centred, self.constant(2)), axes=axes)
        unit = self.node("Div", centred, self.node("Sqrt", self.add(variance, self.constant(epsilon))))
        return self.add(self.scale(name, unit), self._per_channel(f"{name}/beta", x))

    def patches(self, name: str, x: str, filters: int, size: int) -> str:
        variables = self._variable(f"{name}/kernel"), self._variable(f"{name}/bias")
        shape = (*(side // size for side in self.sides(x)), filters)
        return self.node("Conv", x, *variables, kernel_shape=[size] * 2, strides=[size] * 2, shape=shape)

    def tokens(self, name: str, x: str, grid: int) -> str:
        class_token, class_position, _ = (self._weights[f"{name}/{kind}"] for kind in TOKEN_VARIABLES)
        embeddings = np.vstack([class_token + class_position, self._positions(name, x, grid)])
        sequence = self.node("Transpose", self._reshape(x, 0, 0, -1), perm=[0, 2, 1])
        padded = self.node("Pad", sequence, self.constant([0, 1, 0, 0, 0, 0], np.int64), shape=embeddings.shape)
        return self.add(padded, self.constant(embeddings, name=f"{name}/embeddings"))

    def patch_tokens(self, name: str, x: str, grid: int) -> str:
        embeddings = self._positions(name, x, grid)
        sequence = self.node("Transpose", self._reshape(x, 0, 0, -1), perm=[0, 2, 1], shape=embeddings.shape)
        return self.add(sequence, self.constant(embeddings, name=f"{name}/embeddings"))

    def attention(self, x: str, heads: int) -> str:
        count, width = self._shape(x)[0], self.channels(x) // 3
        query, key, value = (
            self.node("Transpose", self._reshape(self._slice(x, 2, start, start + width), 0, 0, heads, -1), perm=order)
            for start, order in ((0, [0, 2, 1, 3]), (width, [0, 2, 3, 1]), (2 * width, [0, 2, 1, 3]))
        )
        scores = self.multiply(self.node("MatMul", query, key), (width // heads) ** -0.5)
        mixed = self.node("MatMul", self.node("Softmax", scores, axis=3), value)
        return self._reshape(self.node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, width, shape=(count, width))

    def attention_pool(self, values: str, scores: str) -> str:
        heads, width = self.channels(scores), self.channels(values)
        weights = self._reshape(self.node("Softmax", scores, axis=1), 0, 0, heads, 1)
        weighted = self.node("Mul", self._reshape(values, 0, 0, heads, width // heads), weights)
        pooled = self.node("ReduceSum", weighted, self.constant([1], np.int64), keepdims=0)
        return self._reshape(pooled, 0, width, shape=[width])

    def token_map(self, x: str, height: int, width: int, summary: str | None = None) -> str:
        first = self._reshape(summary, 0, 1, -1, shape=self._shape(x)) if summary else self._slice(x, 1, 0, 1)
        first = self.node("Expand", first, self.constant([1, height * width, 1], np.int64))
        others = x if summary else self._slice(x, 1, 1, 1 + height * width)
        both = self.node("Transpose", self.concat(first, others), perm=[0, 2, 1])
        return self._reshape(both, 0, 0, height, width, shape=(height, width, self.channels(both)))

    def _positions(self, name: str, x: str, grid: int) -> np.ndarray:
        """The embedding of each of a map's positions, in rows."""
        (height, width, channels), stored = self._shape(x), self._weights[f"{name}/{POSITIONS}"]
        resampled = bicubic_matrix(grid, width) @ np.tensordot(bicubic_matrix(grid, height), stored, 1)
        return resampled.reshape(-1, channels)

    def _shape(self, x: str) -> tuple[int, ...]:
        return self._shapes.get(x, self._image_shape)

    def _is_map(self, x: str) -> bool:
        return len(self._shape(x)) == 3

    def _channel_axis(self, x: str) -> int:
        return 1 if self._is_map(x) else -1

    def _variable(self, name: str) -> str:
        value = self._weights[name]
        return self.constant(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value, name=name)

    def _per_channel(self, name: str, x: str) -> str:
        return self.constant(self._weights[name].reshape((-1, 1, 1) if self._is_map(x) else -1), name=name)

    def _window(self, x: str, channels: int, size: int, stride: int) -> dict[str, Any]:
        shape = (*(-(-side // stride) for side in self.sides(x)), channels)
        return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "shape": shape}

    def _project(self, name: str, x: str, kernel: np.ndarray) -> str:
        operator, laid_out = ("Conv", kernel.T[..., None, None]) if self._is_map(x) else ("MatMul", kernel)
        shape = (*self._shape(x)[:-1], kernel.shape[1])
        return self.node(operator, x, self.constant(laid_out, name=f"{name}/kernel"), shape=shape)

    def _reshape(self, x: str, *sides: int, shape: Sequence[int] = ()) -> str:
        """A side of 0 stays as it is."""
        return self.node("Reshape", x, self.constant(sides, np.int64), shape=shape)

    def _slice(self, x: str, axis: int, start: int, end: int) -> str:
        return self.node("Slice", x, *(self.constant([each], np.int64) for each in (start, end, axis)))
