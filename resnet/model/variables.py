"""The names, shapes and starting values of a network's variables."""

import zlib

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import last_stage, stage_of
from resnet.model.inventory import MOVING_STATISTICS, NORM_VARIABLES, Inventory, inventory_of

Weights = dict[str, np.ndarray]
_TRUNCATED_DEVIATION = 0.87962566103423978  # A standard normal has this deviation once it is cut at 2.


def variable_shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """Every variable, in the order in which the forward pass uses them."""
    return inventory_of(spec).shapes


def kind_of(name: str) -> str:
    return name.rpartition("/")[2]


def trainable_names(spec: ModelSpec, freeze_stages: int = 0, freeze_bn: bool = False) -> list[str]:
    if freeze_stages > (last := last_stage(spec)):
        raise UserError(f"--freeze_stages={freeze_stages}: {spec.architecture} has {last} after its stem; use fewer")
    inventory = inventory_of(spec)
    batch_norms = [name.removesuffix("moving_mean") for name in inventory.shapes if kind_of(name) == "moving_mean"]
    fixed = {norm + kind for norm in batch_norms for kind in (NORM_VARIABLES if freeze_bn else MOVING_STATISTICS)}
    first_stage = freeze_stages + 1 if freeze_stages else 0
    names = (name for name in inventory.shapes if name in inventory.head or stage_of(spec, name) >= first_stage)
    return [name for name in names if name not in fixed]


def initial_value(name: str, inventory: Inventory, seed: int) -> np.ndarray:
    """A variable's value in a new network; it depends on its name, shape and the seed alone."""
    kind, shape = kind_of(name), inventory.shapes[name]
    if kind not in ("kernel", "value"):
        return np.full(shape, kind in ("gamma", "moving_variance"), np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if kind == "value":
        return generator.normal(*inventory.distributions[name], shape).astype(np.float32)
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
    inventory = inventory_of(spec)
    return {name: initial_value(name, inventory, seed) for name in inventory.shapes}
