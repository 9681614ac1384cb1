"""Load a user's parts and try them out, so that a faulty one is refused before the first step."""

import functools
from collections.abc import Iterator
from typing import Any

from resnet.config.declare import declarations
from resnet.config.model import shape_of
from resnet.config.resolved import Run
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.images.views import check_view
from resnet.inputs.sampling import check_sampler
from resnet.model.variables import check_other_size, trainable_names
from resnet.parts.augmentations import AUGMENTATIONS
from resnet.parts.backbones import BACKBONES
from resnet.parts.checks import traced_shape
from resnet.parts.heads import HEADS
from resnet.parts.losses import LOSSES
from resnet.parts.mosaics import MOSAICS
from resnet.parts.plugins import describe_failure, load_plugins
from resnet.parts.registry import Registry
from resnet.parts.resize_schedules import RESIZE_SCHEDULES
from resnet.parts.samplers import SAMPLERS
from resnet.parts.views import VIEWS

_TRIAL_BATCH = 6


def load_parts(asked: TrainConfig) -> None:
    load_plugins(asked.plugins)
    asked.check_parts()


def has_own_parts(asked: TrainConfig) -> bool:
    """Return whether the user brings any part. If so, even --check_only needs TensorFlow."""
    named = ((LOSSES, asked.loss), (HEADS, asked.head), (BACKBONES, asked.architecture))
    return bool(asked.plugins) or any(name not in (None, *registry.built_in()) for registry, name in named)


def try_parts(run: Run) -> None:
    trainable_names(run.spec, run.settings.freeze_stages)  # This checks the network's shapes and stages.
    check_other_size(run.spec, run.spec.eval_size, "eval_size")
    for _, size in run.inputs.growth:
        check_other_size(run.spec, size, "start_size")
    if run.inputs.sampler.name not in SAMPLERS.built_in():
        check_sampler(run.inputs.sampler, run.data.count, run.spec.class_num)
    check_view(run.inputs.view, run.inputs.shape)
    for choice in run.inputs.augmentations:
        if choice.name not in AUGMENTATIONS.built_in():
            from resnet.inputs.augmentation import check_augmentation

            for shape in {run.inputs.shape, *(shape_of(size) for _, size in run.inputs.growth)}:
                check_augmentation(choice, shape)
    if run.loss.name not in LOSSES.built_in():
        _try_loss(run)


def overruled_flags(asked: TrainConfig, run: Run) -> Iterator[str]:
    """Warn of each flag that the user set and that a part ignores, because it has a default of its own."""
    changed = {name for name, declared in declarations(TrainConfig).items() if getattr(asked, name) != declared.default}
    parts: list[tuple[Registry[Any], str]] = [
        (LOSSES, run.loss.name),
        (SAMPLERS, run.inputs.sampler.name),
        (MOSAICS, asked.mosaic_layout),
        (RESIZE_SCHEDULES, asked.resize_schedule),
        (VIEWS, run.spec.view),
        (HEADS, run.spec.head),
        (BACKBONES, run.spec.architecture),
    ]
    for registry, name in [*parts, *((AUGMENTATIONS, choice.name) for choice in run.inputs.augmentations)]:
        for flag in sorted(changed.intersection(registry.defaulted(name))):
            yield f"--{flag} does not reach the {registry.kind} {name}; for that, remove its parameter's default"


def _try_loss(run: Run) -> None:
    from resnet.training.loss import costs_of

    choice, shape = run.loss, (_TRIAL_BATCH, run.spec.class_num)
    try:
        found = traced_shape(functools.partial(costs_of, run), [shape] * 3, f"the loss {choice.name}")
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the loss {choice.name} fails with {describe_failure(error)}") from error
    if found != shape:  # It would broadcast against the mask, and train on something else.
        raise UserError(
            f"the loss {choice.name} returns the shape {list(found)} for logits of {list(shape)}; "
            "return a cost for each image and class, without a sum or mean"
        )
