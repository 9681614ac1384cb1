"""timm's ResNets."""

import dataclasses
from pathlib import Path
from typing import Any

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.pretrained import hub
from resnet.model.pretrained.fitting import Pretrained, fitted, infer_spec
from resnet.model.pretrained.pytorch import converted
from resnet.parts.backbones import BACKBONES


def read_model(path: Path, config: dict[str, Any]) -> Pretrained:
    """`config` is the config.json that timm keeps beside its weights, or empty."""
    arrays = converted(hub.read_tensors(path), BACKBONES["v1.5"].weight_names)
    spec = dataclasses.replace(infer_spec("v1.5", arrays, str(path)), activation="softmax")
    weights = fitted(spec, arrays, str(path))
    try:
        described = _described_by(config, spec) if "pretrained_cfg" in config else {}
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise UserError(
            f"{path.with_name(hub.CONFIG_FILE)} is not a timm configuration ({error}); download it again, or remove it"
        ) from None
    return Pretrained(dataclasses.replace(spec, **described), weights, "timm")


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
