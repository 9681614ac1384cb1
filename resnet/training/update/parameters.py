"""The network as training holds it: which variables learn, at what rate, and which of them are stored as one."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.config.objective import OptimizerConfig
from resnet.config.resolved import ExecutionConfig, UpdateConfig
from resnet.model.architectures import last_stage, stage_of
from resnet.model.frozen import HeadNetwork
from resnet.model.inventory import MOVING_STATISTICS, inventory_of
from resnet.model.kernels import library
from resnet.model.network import Network
from resnet.model.variables import kind_of, trainable_names
from resnet.objective.optimizer import parameter_group


def create_network(config: UpdateConfig, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Network:
    execution = config.execution
    kernels = library.load(execution.cpu_kernels) if uses_cpu_kernels(execution) else None
    flat_groups = _flat_groups(config, spec) if execution.paths.xla else None
    kind = HeadNetwork if config.cache_features else Network
    channels_first = execution.data_format == "NCHW"
    network = kind(spec, weights, execution.precision, channels_first, kernels, flat_groups, execution.paths)
    moving = moving_statistics(config, spec)
    if config.freeze_stages and all(name in network.inventory.head for name in moving):
        network.fold_all_but([*trainable_variables(config, spec), *moving])
    return network


def uses_cpu_kernels(config: ExecutionConfig) -> bool:
    """Return whether --cpu_kernels has any effect."""
    return config.precision == "float32" and not config.paths.xla and not tf.config.get_visible_devices("GPU")


def trainable_variables(config: UpdateConfig, spec: ModelSpec) -> list[str]:
    return trainable_names(spec, config.freeze_stages, config.freeze_bn)


def moving_statistics(config: UpdateConfig, spec: ModelSpec) -> list[str]:
    """Return the names of batch norm's statistics that a step updates."""
    names = inventory_of(spec).head if config.cache_features else inventory_of(spec).shapes
    return [name for name in names if kind_of(name) in MOVING_STATISTICS and not config.freeze_bn]


def lr_factors(config: OptimizerConfig, spec: ModelSpec) -> dict[str, float]:
    """The backbone's last stage gets the layer decay once, and each stage before it once more."""
    inventory, stages = inventory_of(spec), last_stage(spec) + 1
    return {
        name: config.head_lr_factor if name in inventory.head else config.layer_decay ** (stages - stage_of(spec, name))
        for name in inventory.shapes
    }


def _flat_groups(config: UpdateConfig, spec: ModelSpec) -> Callable[[str], Hashable]:
    """Tensors that an update treats alike share a variable. The classifier's large gradient is spared the copy."""
    trainable, moving = set(trainable_variables(config, spec)), set(moving_statistics(config, spec))
    classifier, factors = f"{inventory_of(spec).classifier}/kernel", lr_factors(config.optimizer, spec)

    def group(name: str) -> Hashable:
        if name not in trainable:
            return "statistics" if name in moving else "frozen"
        return name if name == classifier else (parameter_group(config.optimizer, name), factors[name])

    return group
