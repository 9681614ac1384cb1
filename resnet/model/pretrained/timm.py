"""timm's ResNets."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import describe_network
from resnet.model.pretrained import hub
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


def read_model(path: Path, config: dict[str, Any]) -> Pretrained:
    """`config` is the config.json that timm keeps beside its weights, or empty."""
    arrays = converted(hub.read_tensors(path), BACKBONES["v1.5"].weight_names)
    # Squeeze and excitation is two 1x1 convolutions there, and two dense layers here.
    arrays |= {name: array[0, 0] for name, array in arrays.items() if ".se." in name and array.shape[:2] == (1, 1)}
    try:
        named = _named_by(config, path)
        spec = dataclasses.replace(infer_spec("v1.5", arrays, str(path)), activation="softmax", **named)
        if "architecture" not in named:
            spec = _closest_variant(spec, arrays)
        if "pretrained_cfg" in config:
            spec = dataclasses.replace(spec, **_described_by(config, spec))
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
    return Pretrained(spec, weights, "timm")


def _named_by(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Tensors cannot tell all networks apart: resnetblur50 and resnetaa50 have those of resnet50."""
    arguments = config.get("model_args") or {}
    pool = arguments.get("global_pool") or config.get("global_pool") or "avg"
    refused = [f"{key}={arguments[key]}" for key, value in _REQUIRED.items() if arguments.get(key) not in (None, value)]
    if pool not in _HEADS:
        refused.append(f"global_pool={pool}")
    if refused:
        raise UserError(f"{path} has {' and '.join(refused)}, which is not built here; give a ResNet without that")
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


def _described_by(config: dict[str, Any], spec: ModelSpec) -> dict[str, Any]:
    preprocessing, names = config["pretrained_cfg"], config.get("label_names")
    red, green, blue = zip(preprocessing.get("mean", spec.mean), preprocessing.get("std", spec.std), strict=True)
    return {
        "mean": (float(red[0]), float(green[0]), float(blue[0])),
        "std": (float(red[1]), float(green[1]), float(blue[1])),
        "image_size": int(preprocessing.get("input_size", [spec.image_size])[-1]),
        "eval_crop": min(1.0, float(preprocessing.get("crop_pct", spec.eval_crop))),
        "class_names": tuple(map(str, names)) if isinstance(names, list) and len(names) == spec.class_num else None,
    }
