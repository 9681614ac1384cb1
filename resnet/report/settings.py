"""Which of a run's settings took effect. Its settings.json has them all, whether they did or not."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from resnet.config.declare import declarations
from resnet.config.fit import STEP_FLAGS
from resnet.config.inputs import AugmentSettings, GrowthSettings
from resnet.config.train import TrainConfig
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.transformers import TRANSFORMERS
from resnet.parts.heads.kernel import KERNEL
from resnet.parts.losses import LOSSES

_AUGMENTATION = STEP_FLAGS & {*declarations(AugmentSettings), *declarations(GrowthSettings)}
_BATCH_NORM = {"batch_norm_decay", "sync_bn", "recompute_bn", "bn_weight_decay"}
_ONLY_FOR_STEPS = {
    *STEP_FLAGS - {"max_iter"},
    *_BATCH_NORM,
    *("batch_size", "global_batch_size", "compression", "max_skipped_steps", "profile_steps", "log_interval"),
    *("test_interval", "eval_at_start", "snapshot", "snapshot_time", "max_to_keep", "keep_top_k"),
}
# A setting, and those that mean nothing while it is off.
_SWITCHES = {
    "random_crop": {"crop_min_area"},
    "mosaic": {"mosaic_layout"},
    "start_size": {"resize_length", "resize_schedule"},
    "warmup": {"lr_warmup", "lr_warmup_decay_step", "lr_warmup_decay_factor"},
    "weight_decay": {"bn_weight_decay"},
    "pretrain_ckpt": {"restore"},
}
_PARTS = ("view", "sampler", "head", "loss", "optimizer", "lr_schedule")


def effective(settings: Mapping[str, Any]) -> dict[str, Any]:
    idle = set(_without_effect(defaultdict(lambda: None, settings)))
    return {name: value for name, value in settings.items() if name not in idle}


def _without_effect(settings: Mapping[str, Any]) -> Iterator[str]:
    if settings["max_iter"] == 0:
        yield from _ONLY_FOR_STEPS
    if settings["cache_features"]:
        yield from _AUGMENTATION - {"sampler", "balance_power", "mixup"}  # These work on features too.
    if _is_frozen(settings):
        yield from (*_BATCH_NORM, "freeze_bn", "layer_decay")
    if settings["freeze_bn"]:
        yield from _BATCH_NORM
    if settings["architecture"] in TRANSFORMERS:
        yield from ("batch_norm_decay", "batch_norm_epsilon", "sync_bn", "recompute_bn", "freeze_bn")
    if settings["pretrain_ckpt"] and settings["restore"] is not False:
        yield "zero_init_residual"
    else:
        yield from ("pretrain_ckpt", "checkpoint")
    if settings["head"] == KERNEL:
        yield "head_bias"
    elif not settings["cache_features"]:
        yield "feature_precision"
    for switch, names in _SWITCHES.items():
        if not settings[switch]:
            yield from names
    if not (settings["randaugment"] or "randaugment" in str(settings["augmentations"]).split(",")):
        yield from ("randaugment_ops", "randaugment_magnitude")
    if settings["loss"] in LOSSES.built_in() and not LOSSES[settings["loss"]].mlimages_weights:
        yield "neg_select"
    for flag in _PARTS:
        yield from _of_other_parts(flag, settings[flag]) - {"max_iter", "warmup", "class_num"}


def _of_other_parts(flag: str, chosen: str) -> set[str]:
    """A part takes a setting as a parameter of that name. A user's own part may take any."""
    parts = declarations(TrainConfig)[flag].rule.registry
    assert parts is not None
    taken = {name: set(inspect.signature(parts[name].function).parameters) for name in parts.built_in()}
    return set().union(*taken.values()) - taken[chosen] if chosen in taken else set()


def _is_frozen(settings: Mapping[str, Any]) -> bool:
    name, stages = settings["architecture"], settings["freeze_stages"]
    if settings["cache_features"]:
        return True
    return name in BACKBONES.built_in() and stages == len(BACKBONES[name].stages_at(settings["resnet_size"])) - 1
