"""The network as training holds it: which variables learn, at what rate, and which of them are stored as one."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from resnet.config.model import ModelSpec
from resnet.config.resolved import OptimizerConfig, UpdateConfig
from resnet.model.architectures import last_stage, stage_of
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.structure import MOVING_STATISTICS, structure_of
from resnet.model.variables import kind_of, trainable_names
from resnet.objective.optimizer import parameter_group


def create_network(config: UpdateConfig, spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> Network:
    flat_groups = _flat_groups(config, spec) if config.execution.paths.xla else None
    network = Network(spec, weights, Backend.for_training(config.execution, config.cache_features), flat_groups)
    moving = moving_statistics(config, spec)
    if config.freeze_stages and all(name in network.structure.head for name in moving):
        network.fold_all_but([*trainable_variables(config, spec), *moving])
    return network


def trainable_variables(config: UpdateConfig, spec: ModelSpec) -> list[str]:
    return trainable_names(spec, config.freeze_stages, config.freeze_bn)


def moving_statistics(config: UpdateConfig, spec: ModelSpec) -> list[str]:
    """Return the names of batch norm's statistics that a step updates."""
    names = structure_of(spec).head if config.cache_features else structure_of(spec).shapes
    return [name for name in names if kind_of(name) in MOVING_STATISTICS and not config.freeze_bn]


def lr_factors(config: OptimizerConfig, spec: ModelSpec) -> dict[str, float]:
    """The backbone's last stage gets the layer decay once, and each stage before it once more."""
    structure, stages = structure_of(spec), last_stage(spec) + 1
    return {
        name: config.head_lr_factor if name in structure.head else config.layer_decay ** (stages - stage_of(spec, name))
        for name in structure.shapes
    }


def _flat_groups(config: UpdateConfig, spec: ModelSpec) -> Callable[[str], Hashable]:
    """Tensors that an update treats alike share a variable. The classifier's large gradient is spared the copy."""
    trainable, moving = set(trainable_variables(config, spec)), set(moving_statistics(config, spec))
    classifier, factors = f"{structure_of(spec).classifier}/kernel", lr_factors(config.optimizer, spec)

    def group(name: str) -> Hashable:
        if name not in trainable:
            return "statistics" if name in moving else "frozen"
        return name if name == classifier else (parameter_group(config.optimizer, name), factors[name])

    return group
