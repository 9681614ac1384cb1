"""The preprocessing of transformers' image processors: resize, crop the centre, rescale, normalise."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.model.pretrained import configs, hub
from resnet.model.pretrained.configs import Config, Fields, Unmet
from resnet.parts.backbones import IMAGENET_MEAN, IMAGENET_STD

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers
_CONVNEXT_SQUASHES_FROM = 384
# What a processor does where its file is silent.
_DEFAULTS: Config = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": _BICUBIC,
    "do_center_crop": False,
    "crop_size": 224,
    "do_pad": False,
    "pad_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CLIP: Config = {
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_PROCESSORS: Mapping[str, Config] = {
    "ViT": {"resample": _BILINEAR},
    "DeiT": {"size": 256, "do_center_crop": True},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": {"size": [224, 224], "default_to_square": False},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
}
# For each type of model: its processor, and the settings of its published weights, which are assumed without a file.
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_USUAL: Mapping[str, tuple[str, Config]] = {
    "vit": ("ViT", {}),
    "dinov2": ("Bit", _IMAGENET | {"size": 256}),
    "siglip": ("Siglip", {}),
    "resnet": ("ConvNext", _IMAGENET | {"size": 224}),
}
_WITHOUT_EFFECT = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class", "_valid_processor_keys"),
    *("do_convert_rgb", "data_format", "input_data_format", "device", "return_tensors", "disable_grouping"),
}


def read_file(weights: Path) -> Config:
    """Empty if there is none. As in transformers, a processor's own file comes before the image processor's."""
    nested = hub.read_config(weights.with_name(hub.PROCESSOR_FILE)).get("image_processor")
    return nested or hub.read_config(weights.with_name(hub.PREPROCESSOR_FILE))


def preprocessing(given: Config, model: Config, weights: Path) -> Fields:
    """`given` is what `read_file` found, and `model` is config.json."""
    usual, published = _USUAL[model["model_type"]]
    if not given:  # the library runs a ViT at its own size only
        given = {"size": model["image_size"]} if model["model_type"] in ("vit", "siglip") else published
    configs.require(given, {"auto_map": None}, weights)
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or usual
    processor = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    defaults = {**_DEFAULTS, **_PROCESSORS.get(processor, _PROCESSORS[usual])}
    configs.warn_of_unknown(given, defaults.keys() | _WITHOUT_EFFECT, weights.with_name(hub.PREPROCESSOR_FILE))
    config = {key: default if given.get(key) is None else given[key] for key, default in defaults.items()}

    mean, std = (config["image_mean"], config["image_std"]) if config["do_normalize"] else (0, 1)
    fields = configs.colours(mean, std, 255 * config["rescale_factor"] if config["do_rescale"] else 255)
    filters = {_BILINEAR: configs.FILTERS["bilinear"], _BICUBIC: configs.FILTERS["bicubic"]}
    fields["interpolation"] = filters.get(config["resample"], Unmet(f"resample={config['resample']}"))
    fields |= _view(config)
    return fields if processor in _PROCESSORS else fields | {"view": Unmet(f"image_processor_type={named}")}


def _view(config: Config) -> Fields:
    """Every picture must come out at one size, with no border."""
    if not config["do_resize"]:
        return {"view": Unmet("do_resize=False")}
    if config["do_pad"] and config["pad_size"]:
        return {"view": Unmet(f"pad_size={config['pad_size']}")}
    size = _as_mapping(config["size"], config["default_to_square"])
    crop = _as_mapping(config["crop_size"], True) if config["do_center_crop"] else None
    unmet = {"view": Unmet(f"size={size} with " + (f"crop_size={crop}" if crop else "do_center_crop=False"))}

    if size.keys() == {"height", "width"}:
        view, height, width, share = "squash", size["height"], size["width"], 1.0
    elif size.keys() == {"shortest_edge"} and "crop_pct" in config:
        height = width = size["shortest_edge"]
        view, share = ("crop", config["crop_pct"]) if width < _CONVNEXT_SQUASHES_FROM else ("squash", 1.0)
    elif size.keys() == {"shortest_edge"} and crop:
        view, height, width, share = "crop", size["shortest_edge"], size["shortest_edge"], 1.0
    else:
        return unmet
    if not crop:
        return configs.central_view(view, height, width, share)
    if crop["height"] * width != crop["width"] * height:
        return unmet
    return configs.central_view(view, crop["height"], crop["width"], share * crop["width"] / width)


def _as_mapping(size: Any, is_square: bool) -> Mapping[str, int]:
    if isinstance(size, Mapping):
        return {name: side for name, side in size.items() if side}
    if isinstance(size, list):
        return dict(zip(("height", "width"), size, strict=True))
    return {"height": size, "width": size} if is_square else {"shortest_edge": size}
