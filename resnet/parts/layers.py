"""What backbones and heads are built from.

TensorFlow, our CPU kernels, the ONNX exporter and the listing of variables each supply their own `Layers`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

Tensor = Any
POSITIONS = "positions/value"
TOKEN_VARIABLES = ("class/value", "class_position/value", POSITIONS)


class Unit(NamedTuple):
    """A convolution, and the batch norm that comes before it or after it."""

    norm: str
    conv: str
    filters: int
    size: int
    stride: int


class Parameter(NamedTuple):
    """A variable that belongs to no layer. Only `Layers.apply` takes it."""

    name: str
    shape: tuple[int, ...]


class Layers(Protocol):
    """A tensor is a map of [batch, height, width, channels] or a vector of [batch, channels]. Treat it as opaque.

    Within a transformer it is a sequence of [batch, tokens, channels].
    """

    def conv(self, name: str, x: Tensor, filters: int, size: int, stride: int = 1) -> Tensor:
        """Convolve with `name/kernel` (HWIO), padding (size - 1) / 2 on every side. The size is odd."""

    def norm(self, name: str, x: Tensor) -> Tensor:
        """Batch norm of a map or a vector, with gamma, beta, moving_mean and moving_variance."""

    def relu(self, x: Tensor) -> Tensor: ...

    def add(self, shortcut: Tensor, branch: Tensor) -> Tensor:
        """--zero_init_residual zeroes the layer that ends the longer of the two paths."""

    def max_pool(self, x: Tensor) -> Tensor:
        """Pool over 3x3 windows, with stride 2 and padding 1."""

    def mean(self, x: Tensor) -> Tensor:
        """Average a map over height and width."""

    def dense(self, name: str, x: Tensor, units: int) -> Tensor:
        """Multiply the channels by `name/kernel` (in, out) and add `name/bias`."""

    def channels(self, x: Tensor) -> int:
        return int(x.shape[-1])

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        """Drop values, in training only. The mask follows from the seed and the place in the sample stream."""
        return x

    def parameter(self, name: str, shape: Sequence[int], mean: float = 0.0, std: float = 0.0) -> Parameter:
        """The variable `name/value`, which starts from a normal distribution."""
        return Parameter(f"{name}/value", tuple(shape))

    def apply(self, function: Callable[..., Any], *inputs: Tensor | Parameter) -> Tensor:
        """Call a function of TensorFlow's ops. It gets and returns float32 tensors, with the channels last."""
        raise TypeError(f"{type(self).__name__} cannot run TensorFlow's ops")

    def sides(self, x: Tensor) -> tuple[int, int]:
        """A map's height and width. A network that asks is traced for one size at a time."""
        raise _lacking(self)

    def grouped_conv(self, name: str, x: Tensor, filters: int, size: int, stride: int, groups: int) -> Tensor:
        """As `conv`, but each group of filters sees only its own share of the channels."""
        raise _lacking(self)

    def average_pool(self, x: Tensor) -> Tensor:
        """Pool over 2x2 windows, with stride 2. The last row or column of an odd side is averaged alone."""
        raise _lacking(self)

    def unit_dense(self, name: str, x: Tensor, units: int) -> Tensor:
        """As `dense`, with each column of `name/kernel` scaled to length 1, and no bias."""
        raise _lacking(self)

    def bias(self, name: str, x: Tensor) -> Tensor:
        """Add `name/bias` to the channels."""
        raise _lacking(self)

    def scale(self, name: str, x: Tensor) -> Tensor:
        """Multiply the channels by `name/gamma`."""
        raise _lacking(self)

    def layer_norm(self, name: str, x: Tensor, epsilon: float = 1e-6) -> Tensor:
        """Normalise over the channels, with gamma and beta."""
        raise _lacking(self)

    def gelu(self, x: Tensor) -> Tensor:
        """This is the exact GELU, not the approximation by tanh."""
        raise _lacking(self)

    def gelu_tanh(self, x: Tensor) -> Tensor:
        """This is the approximation."""
        raise _lacking(self)

    def unit_length(self, x: Tensor) -> Tensor:
        """Scale a vector to length 1."""
        raise _lacking(self)

    def sigmoid(self, x: Tensor) -> Tensor:
        raise _lacking(self)

    def exp(self, x: Tensor) -> Tensor:
        raise _lacking(self)

    def multiply(self, x: Tensor, factor: Tensor | float) -> Tensor:
        """Multiply by a number, by a tensor of the same shape, or a map by a vector of its channels."""
        raise _lacking(self)

    def concat(self, *inputs: Tensor) -> Tensor:
        """Join tensors along their channels."""
        raise _lacking(self)

    def spread(self, x: Tensor, height: int, width: int) -> Tensor:
        """The map that has one vector at every position."""
        raise _lacking(self)

    def rescale(self, x: Tensor, factors: Sequence[float], offsets: Sequence[float]) -> Tensor:
        """Multiply each channel of a map by a constant, and add another."""
        raise _lacking(self)

    def max(self, x: Tensor) -> Tensor:
        """The vector of a map's largest values."""
        raise _lacking(self)

    def softmax_pool(self, values: Tensor, scores: Tensor) -> Tensor:
        """Average a map, weighted by the softmax over positions of a map with as many channels, or with one."""
        raise _lacking(self)

    def patches(self, name: str, x: Tensor, filters: int, size: int) -> Tensor:
        """Embed each whole square with `name/kernel` (HWIO) and `name/bias`. The rest of the map is left out."""
        raise _lacking(self)

    def tokens(self, name: str, x: Tensor, grid: int) -> Tensor:
        """The sequence of a class token and a map's positions, with embeddings resampled from `grid` x `grid`."""
        raise _lacking(self)

    def patch_tokens(self, name: str, x: Tensor, grid: int) -> Tensor:
        """As `tokens`, without a class token."""
        raise _lacking(self)

    def attention(self, x: Tensor, heads: int) -> Tensor:
        """Self-attention over a sequence whose channels are the queries, then the keys, then the values."""
        raise _lacking(self)

    def attention_pool(self, values: Tensor, scores: Tensor) -> Tensor:
        """Average a sequence. `scores` has a channel for each head, whose softmax weights its share of the channels."""
        raise _lacking(self)

    def token_map(self, x: Tensor, height: int, width: int, summary: Tensor | None = None) -> Tensor:
        """A map with twice the sequence's channels: the class token, then the token of that position.

        For a sequence without a class token, the vector `summary` takes its place.
        """
        raise _lacking(self)

    def norm_relu(self, name: str, x: Tensor) -> Tensor:
        """On a GPU this moves fewer bytes than the two calls."""
        return self.relu(self.norm(name, x))

    def preactivation_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor) -> Tensor:
        """The block of ML-Images, where a norm and a ReLU come before each convolution."""

        def norm_conv(unit: Unit, x: Tensor) -> Tensor:
            return self.conv(unit.conv, self.norm_relu(unit.norm, x), unit.filters, unit.size, unit.stride)

        shortcut = norm_conv(projection, x) if projection else x
        for unit in branch:
            x = norm_conv(unit, x)
        return self.add(shortcut, x)

    def residual_block(self, projection: Unit | None, branch: Sequence[Unit], x: Tensor, shortcut: Tensor) -> Tensor:
        """The standard block, where each norm follows its convolution. `shortcut` is `x`, or a pool of it."""
        shortcut = self.conv_norm(projection, shortcut) if projection else shortcut
        for unit in branch[:-1]:
            x = self.norm_relu(unit.norm, self.conv(unit.conv, x, unit.filters, unit.size, unit.stride))
        return self.relu(self.add(shortcut, self.conv_norm(branch[-1], x)))

    def conv_norm(self, unit: Unit, x: Tensor) -> Tensor:
        return self.norm(unit.norm, self.conv(unit.conv, x, unit.filters, unit.size, unit.stride))

    def norm_pool(self, name: str, x: Tensor) -> Tensor:
        return self.max_pool(self.norm_relu(name, x))


def _lacking(layers: Layers) -> TypeError:
    """Subclasses need only the layers that their networks use."""
    return TypeError(f"{type(layers).__name__} lacks this layer")
