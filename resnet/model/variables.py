"""The names, shapes and starting values of a network's variables, and how they serve at another input size."""

import dataclasses
import zlib

import numpy as np

from resnet.config.model import SECOND, ModelSpec, Size
from resnet.errors import UserError
from resnet.model.architectures import check_both_see_all, describe_network, last_stage, stage_of
from resnet.model.structure import MOVING_STATISTICS, NORM_VARIABLES, Structure, structure_of

Weights = dict[str, np.ndarray]
_TRUNCATED_DEVIATION = 0.87962566103423978  # A standard normal has this deviation once it is cut at 2.
# GELU's approximation by tanh is x * sigmoid(TANH_LINEAR * x + TANH_CUBIC * x ** 3).
TANH_LINEAR = (8 / np.pi) ** 0.5
TANH_CUBIC = 0.044715 * TANH_LINEAR
_CUBIC = -0.75  # This is PyTorch's coefficient; Pillow and TensorFlow take -0.5.


def variable_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every variable, in the order in which the forward pass uses them."""
    return structure_of(spec).shapes


def kind_of(name: str) -> str:
    return name.rpartition("/")[2]


def trainable_names(spec: ModelSpec, freeze_stages: int = 0, freeze_bn: bool = False) -> list[str]:
    if freeze_stages > (last := last_stage(spec)):
        raise UserError(f"--freeze_stages={freeze_stages}: {spec.architecture} has {last} after its stem; use fewer")
    structure = structure_of(spec)
    batch_norms = [name.removesuffix("moving_mean") for name in structure.shapes if kind_of(name) == "moving_mean"]
    fixed = {norm + kind for norm in batch_norms for kind in (NORM_VARIABLES if freeze_bn else MOVING_STATISTICS)}
    fixed |= {name for name in structure.shapes if spec.second and name.startswith(SECOND)}
    first_stage = freeze_stages + 1 if freeze_stages else 0
    names = (name for name in structure.shapes if name in structure.head or stage_of(spec, name) >= first_stage)
    return [name for name in names if name not in fixed]


def initial_value(name: str, structure: Structure, seed: int) -> np.ndarray:
    """A variable's value in a new network; it depends on its name, shape and the seed alone."""
    kind, shape = kind_of(name), structure.shapes[name]
    if kind not in ("kernel", "value"):
        return np.full(shape, kind in ("gamma", "moving_variance"), np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if kind == "value":
        return generator.normal(*structure.distributions[name], shape).astype(np.float32)
    if len(shape) == 2:  # Glorot's uniform for a dense layer; LeCun's truncated normal for a convolution
        return (generator.random(shape, np.float32) * 2 - 1) * np.float32(np.sqrt(6 / sum(shape)))
    values = generator.standard_normal(np.prod(shape), np.float32)
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = generator.standard_normal(outside.size, np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    values *= np.float32(np.sqrt(1 / np.prod(shape[:3])) / _TRUNCATED_DEVIATION)
    return values.reshape(shape)


def initial_weights(spec: ModelSpec, seed: int) -> Weights:
    structure = structure_of(spec)
    return {name: initial_value(name, structure, seed) for name in structure.shapes}


def check_other_size(spec: ModelSpec, size: Size | None, flag: str) -> None:
    """Refuse an input size at which the network would need weights of other shapes."""
    if size is None or size == spec.image_size:
        return
    check_both_see_all(spec, size, flag)
    if variable_shapes(dataclasses.replace(spec, image_size=size)) != variable_shapes(spec):
        raise UserError(f"the weights of {describe_network(spec)} fit only {spec.image_size} px; drop --{flag}")


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """Return the [new, old] weights that resample a transformer's position embeddings along one axis.

    They are those of PyTorch's `interpolate`, without aligned corners or antialiasing.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t = np.abs(taps - centres)
    weights = np.where(t <= 1, ((_CUBIC + 2) * t - _CUBIC - 3) * t * t + 1, _CUBIC * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
