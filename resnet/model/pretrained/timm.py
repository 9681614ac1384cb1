"""timm's ResNets."""

import dataclasses
import logging
import re
from pathlib import Path

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.images.views import PADDING
from resnet.model.architectures import describe_network
from resnet.model.pretrained import configs, hub
from resnet.model.pretrained.configs import Config, Fields, Unmet
from resnet.model.pretrained.fitting import Pretrained, fitted, infer_spec
from resnet.model.pretrained.pytorch import converted
from resnet.model.variables import Weights, variable_shapes
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import resnet_blocks
from resnet.parts.backbones.standard import VARIANTS

log = logging.getLogger(__name__)
# With the prefixes, suffixes and tags by which timm has named the source of a network's weights.
_NAME = re.compile(r"(?:tv_|ssl_|swsl_|ig_|gluon_)?([a-z_]+)\d+(?:_v1b?)?(\w*)(?:\..*)?")
_HEADS = {"avg": "linear", "fast": "linear", "max": "max"}
# Arguments of timm's ResNet that change what it predicts but none of its tensors, each with the value that we compute.
_REQUIRED = {"output_stride": 32, "act_layer": "relu", "aa_layer": None, "norm_layer": "batchnorm", "block_args": None}
# The other arguments that may be given: the tensors tell them, or they serve only training.
_FREE_ARGUMENTS = {
    *("num_classes", "in_chans", "layers", "channels", "cardinality", "base_width", "stem_width", "stem_type"),
    *("avg_down", "down_kernel_size", "replace_stem_pool", "block_reduce_first", "global_pool"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
}
_KNOWN = {
    # These are read, or the tensors tell them.
    *("architecture", "model_args", "global_pool", "pretrained_cfg", "num_classes", "num_features", "problem_type"),
    *("input_size", "crop_pct", "crop_mode", "interpolation", "mean", "std", "label_names", "labels", "label_offset"),
    # timm reads these only when it is asked for its test size.
    *("test_input_size", "test_crop_pct", "test_pool_size"),
    # These describe the weights, and where they are from.
    *("min_input_size", "fixed_input_size", "pool_size", "first_conv", "classifier", "label_descriptions"),
    *("url", "file", "hf_hub_id", "hf_hub_filename", "source", "tag", "custom_load", "do_pooling"),
    *("license", "description", "origin_url", "paper_name", "paper_ids", "notes", "id2label"),
    *configs.BOOKKEEPING,
}


def read_model(path: Path, config: Config) -> Pretrained:
    """`config` is the config.json that timm keeps beside its weights, or empty."""
    arrays = converted(hub.read_tensors(path), BACKBONES["v1.5"].weight_names)
    # Squeeze and excitation is two 1x1 convolutions there, and two dense layers here.
    arrays |= {name: array[0, 0] for name, array in arrays.items() if ".se." in name and array.shape[:2] == (1, 1)}
    try:
        config = {**config.get("pretrained_cfg", {}), **config}  # older files have everything at the top
        configs.warn_of_unknown(config, _KNOWN, path.with_name(hub.CONFIG_FILE))
        named = _named_by(config, path)
        spec = dataclasses.replace(infer_spec("v1.5", arrays, str(path)), **named)
        if "architecture" not in named:
            spec = _closest_variant(spec, arrays)
        names = config.get("label_names") or config.get("labels") or config.get("id2label")
        fields = configs.classes(config, names, spec.class_num)
        spec, unmet = configs.with_fields(spec, fields | _preprocessing(config, spec))
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{path.with_name(hub.CONFIG_FILE)} is not a timm configuration ({error}); download it again, or remove it"
        ) from None
    weights = fitted(spec, arrays, str(path))
    if "architecture" not in named:
        log.warning(
            "No config.json names the architecture of %s, so it is read as %s. That is wrong for resnetblur and "
            "resnetaa, which have the same tensors",
            path,
            describe_network(spec),
        )
    if "mean" not in config:
        configs.warn_of_assumed(spec, path, f"{hub.CONFIG_FILE} with its preprocessing")
    return Pretrained(spec, weights, "timm", unmet=unmet)


def _named_by(config: Config, path: Path) -> Fields:
    """Tensors cannot tell all networks apart: resnetblur50 and resnetaa50 have those of resnet50."""
    arguments = config.get("model_args") or {}
    configs.require(arguments, _REQUIRED | dict.fromkeys(arguments.keys() - _FREE_ARGUMENTS - _REQUIRED.keys()), path)
    configs.require(config, {"label_offset": 0}, path)
    if (pool := arguments.get("global_pool", config.get("global_pool") or "avg")) not in _HEADS:
        raise UserError(f"{path} has global_pool={pool}, which is not built here; give a ResNet with avg or max")
    if not (name := config.get("architecture")):
        return {"head": _HEADS[pool]}
    match = _NAME.fullmatch(name)
    backbone = match and match[1] + match[2]
    if (backbone := "v1.5" if backbone == "resnet" else backbone) not in VARIANTS:
        raise UserError(
            f"{path} is timm's {name}, which is not built here; give a ResNet that docs/models.md lists, "
            "or plug in a backbone for it"
        )
    return {"head": _HEADS[pool], "architecture": backbone}


def _closest_variant(plain: ModelSpec, arrays: Weights) -> ModelSpec:
    found = {(name, array.shape) for name, array in arrays.items()}
    has_bottlenecks = resnet_blocks(plain.depth, plain.width)[0].bottleneck
    distances = {}
    for name, variant in VARIANTS.items():
        if has_bottlenecks or variant.keeps_width:
            spec = dataclasses.replace(plain, architecture=name)
            distances[spec] = len(variable_shapes(spec).items() ^ found)
            if not distances[spec]:
                break
    return min(distances, key=distances.__getitem__)


def _preprocessing(config: Config, spec: ModelSpec) -> Fields:
    """That of timm's `resolve_data_config` and `create_transform`, with their defaults."""
    fields = configs.colours(config.get("mean") or spec.mean, config.get("std") or spec.std)
    interpolation = config.get("interpolation") or "bicubic"
    fields["interpolation"] = configs.FILTERS.get(interpolation, Unmet(f"interpolation={interpolation}"))
    _, height, width = config.get("input_size") or (3, 224, 224)
    mode, share = config.get("crop_mode") or "center", float(config.get("crop_pct") or 0.875)
    fields |= configs.central_view("squash" if mode == "squash" else "crop", height, width, share)
    if mode == "border" and share == 1 and {round(255 * each) for each in fields["mean"]} == {PADDING}:
        fields["view"] = "pad"  # timm's bars have the mean's colour, and ours are grey
    elif mode not in ("center", "squash"):
        fields["view"] = Unmet(f"crop_mode={mode}")
    return fields
