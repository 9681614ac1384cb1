"""The network as training holds it: which variables learn, at what rate, and which of them are stored as one."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np

from resnet.config.resolved import Run
from resnet.model.architectures import last_stage, stage_of
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.structure import MOVING_STATISTICS, structure_of
from resnet.model.variables import kind_of, trainable_names
from resnet.training.optimizer import parameter_group


def create_network(run: Run, weights: Mapping[str, np.ndarray]) -> Network:
    flat_groups = _flat_groups(run) if run.paths.xla else None
    network = Network(run.spec, weights, Backend.for_training(run), flat_groups)
    moving = moving_statistics(run)
    if run.settings.freeze_stages and all(name in network.structure.head for name in moving):
        network.fold_all_but([*trainable_variables(run), *moving])
    return network


def trainable_variables(run: Run) -> list[str]:
    return trainable_names(run.spec, run.settings.freeze_stages, run.settings.freeze_bn)


def moving_statistics(run: Run) -> list[str]:
    """Return the names of batch norm's statistics that a step updates."""
    names = structure_of(run.spec).head if run.settings.cache_features else structure_of(run.spec).shapes
    return [name for name in names if kind_of(name) in MOVING_STATISTICS and not run.settings.freeze_bn]


def lr_factors(run: Run) -> dict[str, float]:
    """The backbone's last stage gets the layer decay once, and each stage before it once more."""
    spec, settings = run.spec, run.settings
    head, stages = structure_of(spec).head, last_stage(spec) + 1
    return {
        name: settings.head_lr_factor if name in head else settings.layer_decay ** (stages - stage_of(spec, name))
        for name in structure_of(spec).shapes
    }


def _flat_groups(run: Run) -> Callable[[str], Hashable]:
    """Tensors that an update treats alike share a variable. The classifier's large gradient is spared the copy."""
    trainable, moving = set(trainable_variables(run)), set(moving_statistics(run))
    classifier, factors = f"{structure_of(run.spec).classifier}/kernel", lr_factors(run)

    def group(name: str) -> Hashable:
        if name not in trainable:
            return "statistics" if name in moving else "frozen"
        return name if name == classifier else (parameter_group(run, name), factors[name])

    return group
