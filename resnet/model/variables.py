"""The names, shapes and starting values of a network's variables. Needs no TensorFlow."""

import zlib

import numpy as np

from resnet.config.model import ModelSpec
from resnet.model.architectures import HEAD, Layers, forward

Weights = dict[str, np.ndarray]
MOVING_STATISTICS = ("moving_mean", "moving_variance")
NORM_VARIABLES = ("gamma", "beta", *MOVING_STATISTICS)
_TRUNCATED_DEVIATION = 0.87962566103423978  # of a standard normal cut at two deviations


class _ShapeRecorder(Layers):
    """Layers whose tensors are channel counts."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}

    def conv(self, name: str, x: int, filters: int, size: int, stride: int = 1) -> int:
        self.shapes[f"{name}/kernel"] = (size, size, x, filters)
        return filters

    def norm(self, name: str, x: int) -> int:
        self.shapes.update({f"{name}/{kind}": (x,) for kind in NORM_VARIABLES})
        return x

    def dense(self, name: str, x: int, units: int) -> int:
        self.shapes.update({f"{name}/kernel": (x, units), f"{name}/bias": (units,)})
        return units

    def add(self, a: int, b: int) -> int:
        return a

    def relu(self, x: int) -> int:
        return x

    max_pool = mean = relu


def variable_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every variable, in the order in which the forward pass uses them."""
    recorder = _ShapeRecorder()
    forward(spec, recorder, 3)
    return recorder.shapes


def kind_of(name: str) -> str:
    return name.rpartition("/")[2]


def initial_value(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A variable's value in a new network; it depends on its name, shape and the seed alone."""
    kind = kind_of(name)
    if kind != "kernel":
        return np.full(shape, kind in ("gamma", "moving_variance"), np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if name.startswith(HEAD):
        return (generator.random(shape, np.float32) * 2 - 1) * np.float32(np.sqrt(6 / sum(shape)))
    values = generator.standard_normal(np.prod(shape), np.float32)
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = generator.standard_normal(outside.size, np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    values *= np.float32(np.sqrt(1 / np.prod(shape[:3])) / _TRUNCATED_DEVIATION)
    return values.reshape(shape)


def initial_weights(spec: ModelSpec, seed: int) -> Weights:
    return {name: initial_value(name, shape, seed) for name, shape in variable_shapes(spec).items()}
