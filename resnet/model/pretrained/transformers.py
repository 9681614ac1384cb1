"""The layouts of Hugging Face's transformers library: ViT, DINOv2 and ResNet."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.pretrained import hub
from resnet.model.pretrained.fitting import Pretrained, misfits
from resnet.model.pretrained.pytorch import converted
from resnet.model.structure import structure_of
from resnet.model.variables import Weights
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.blocks import BLOCKS, resnet_blocks
from resnet.parts.backbones.transformers import Transformer
from resnet.parts.heads.linear import CLASSIFIER

log = logging.getLogger(__name__)
Config = Mapping[str, Any]
# Settings that change the arithmetic but no tensor, each with the value that we compute.
_REQUIRED: dict[str, Config] = {
    "vit": {"hidden_act": "gelu", "qkv_bias": True},
    "dinov2": {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False},
    "resnet": {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}
_UNUSED = ("embeddings.mask_token", "pooler.")
_RENAMED = {  # applied in turn to a module's name
    r"^classifier(\.1)?$": CLASSIFIER,
    r"^embeddings\.patch_embeddings\.projection$": "patches",
    r"^layernorm$": "norm",
    r"^encoder\.layer\.": "blocks.",
    r"attention\.output\.dense$": "proj",
    r"attention\.attention\.": "",
    r"(intermediate\.dense|mlp\.fc1)$": "fc1",
    r"(output\.dense|mlp\.fc2)$": "fc2",
    r"layernorm_before$": "norm1",
    r"layernorm_after$": "norm2",
    r"layer_scale": "scale",
    r"^embedder\.embedder\.convolution$": "conv1",
    r"^embedder\.embedder\.normalization$": "bn1",
    r"shortcut\.convolution$": "downsample.0",
    r"shortcut\.normalization$": "downsample.1",
}
_COUNTED_FROM_ONE = {
    r"^encoder\.stages\.(\d+)\.layers": "layer",
    r"layer\.(\d+)\.convolution$": "conv",
    r"layer\.(\d+)\.normalization$": "bn",
}


def read_model(path: Path, config: Config) -> Pretrained:
    kind = str(config["model_type"])
    if kind not in _REQUIRED:
        raise UserError(f"{path} is a model of type {kind}; give one of type {', '.join(_REQUIRED)}, or a timm ResNet")
    for key, value in _REQUIRED[kind].items():
        if config.get(key, value) != value:
            raise UserError(f"{path} has {key}={config[key]}, which is not built here; give a model with {key}={value}")
    tensors = {name.removeprefix(f"{kind}."): tensor for name, tensor in hub.read_tensors(path).items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    try:
        spec, arrays = (_resnet if kind == "resnet" else _transformer)(config, tensors)
        spec = dataclasses.replace(spec, **_preprocessing(spec, path), **_classes(config, arrays))
    except (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} and the configuration beside it make no {kind} ({type(error).__name__}: {error}); "
            "download the model again"
        ) from None
    structure = structure_of(spec)
    has_head = f"{CLASSIFIER}/kernel" in arrays
    shapes = {name: shape for name, shape in structure.shapes.items() if has_head or name not in structure.head}
    if problems := misfits(shapes, arrays):
        raise UserError(f"{path} does not fit its {hub.CONFIG_FILE}: {problems}; give a {kind} for classification")
    weights = {name: np.ascontiguousarray(arrays[name], np.float32) for name in shapes}
    return Pretrained(spec, weights, "transformers", classifies=has_head)


def _layer_of(module: str) -> str:
    for pattern, name in _RENAMED.items():
        module = re.sub(pattern, name, module)
    for pattern, name in _COUNTED_FROM_ONE.items():
        if match := re.search(pattern, module):
            module = module.replace(match[0], f"{name}{int(match[1]) + 1}")
    return module


def _transformer(config: Config, tensors: dict[str, np.ndarray]) -> tuple[ModelSpec, Weights]:
    width, patch = int(config["hidden_size"]), int(config["patch_size"])
    grid = int(config["image_size"]) // patch
    class_token, positions = tensors.pop("embeddings.cls_token"), tensors.pop("embeddings.position_embeddings")[0]
    arrays = converted({name.replace(".lambda1", ".weight"): tensor for name, tensor in tensors.items()}, _layer_of)
    arrays["tokens/class/value"], arrays["tokens/class_position/value"] = class_token.reshape(-1), positions[0]
    arrays["tokens/positions/value"] = positions[1:].reshape(grid, grid, width)
    for name in [name for name in arrays if ".query/" in name]:
        parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        arrays[name.replace("query", "qkv")] = np.concatenate(parts, -1)
    if config["model_type"] == "vit" and (kernel := arrays.get(f"{CLASSIFIER}/kernel")) is not None:
        arrays[f"{CLASSIFIER}/kernel"] = np.concatenate([kernel, np.zeros_like(kernel)])  # it reads no patch token
    mlp_width, epsilon = arrays["blocks.0.fc1/bias"].size, float(config["layer_norm_eps"])
    shape = Transformer(patch, grid, int(config["num_attention_heads"]), mlp_width, epsilon)
    depth = int(config["num_hidden_layers"])
    return ModelSpec(
        architecture=config["model_type"], depth=depth, width=width, transformer=shape, class_num=1
    ), arrays


def _resnet(config: Config, tensors: dict[str, np.ndarray]) -> tuple[ModelSpec, Weights]:
    blocks = tuple(config["depths"]), config["layer_type"] == "bottleneck"
    depths = [depth for depth, counts in BLOCKS.items() if (counts, resnet_blocks(depth, 1)[0].bottleneck) == blocks]
    if not depths:
        raise UserError(
            f"no ResNet here has {config['layer_type']} blocks in stages of {config['depths']}; use another"
        )
    spec = ModelSpec(architecture="v1.5", depth=depths[0], width=int(config["embedding_size"]), class_num=1)
    return spec, converted(tensors, _layer_of)


def _classes(config: Config, arrays: Weights) -> dict[str, Any]:
    if (kernel := arrays.get(f"{CLASSIFIER}/kernel")) is None:
        return {}
    names = [config.get("id2label", {}).get(str(number)) for number in range(kernel.shape[-1])]
    return {
        "class_num": len(names),
        "class_names": None if None in names else tuple(map(str, names)),
        "activation": "sigmoid" if config.get("problem_type") == "multi_label_classification" else "softmax",
    }


def _preprocessing(spec: ModelSpec, weights: Path) -> dict[str, Any]:
    config, backbone = hub.read_config(weights.with_name(hub.PREPROCESSOR_FILE)), BACKBONES[spec.architecture]
    if not config:
        log.warning("%s has no %s; assuming a mean of %s", weights.parent, hub.PREPROCESSOR_FILE, backbone.mean)
        return {"mean": backbone.mean, "std": backbone.std}
    mean, std = config.get("image_mean", backbone.mean), config.get("image_std", backbone.std)
    if not config.get("do_normalize", True):
        mean, std = 0, 1
    white = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    size = _side(config.get("size", spec.image_size))
    view: dict[str, Any]
    if config.get("do_center_crop") and config.get("crop_size"):
        view = {"image_size": _side(config["crop_size"]), "eval_crop": min(1.0, _side(config["crop_size"]) / size)}
    elif config.get("crop_pct") and size < 384:  # from there on, ConvNeXt's processor does not crop
        view = {"image_size": size, "eval_crop": float(config["crop_pct"])}
    else:
        view = {"image_size": size, "view": "squash"}
    return {
        "mean": tuple(map(float, np.broadcast_to(mean, 3) / white)),
        "std": tuple(map(float, np.broadcast_to(std, 3) / white)),
        "interpolation": "bicubic" if config.get("resample") == 3 else "bilinear",  # Pillow's number
        **view,
    }


def _side(size: int | Mapping[str, int]) -> int:
    return int(min(filter(None, size.values())) if isinstance(size, Mapping) else size)
