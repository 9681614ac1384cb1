"""Each variable's share of the learning rate."""

from resnet.config.model import ModelSpec
from resnet.config.objective import OptimizerConfig
from resnet.model.architectures import last_stage, stage_of
from resnet.model.structure import structure_of


def rate_factors(config: OptimizerConfig, spec: ModelSpec) -> dict[str, float]:
    """The backbone's last stage gets the layer decay once, and each stage before it once more."""
    structure, stages = structure_of(spec), last_stage(spec) + 1
    return {
        name: config.head_lr_factor if name in structure.head else config.layer_decay ** (stages - stage_of(spec, name))
        for name in structure.shapes
    }
