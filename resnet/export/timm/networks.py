"""Our backbones as timm's: the name of a model, its arguments and its tensors."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.architectures import describe_network
from resnet.model.pretrained.pytorch import NORM_NAMES
from resnet.model.structure import structure_of
from resnet.model.variables import Weights, bicubic_matrix
from resnet.parts.backbones.standard import VARIANTS
from resnet.parts.backbones.transformers import TRANSFORMERS, usual_shape
from resnet.parts.heads.linear import CLASSIFIER

_KINDS = {ours: theirs for theirs, ours in NORM_NAMES.items()} | {"kernel": "weight", "bias": "bias"}
_TIMMS_EPSILON = 1e-5
_POOLS = {"linear": "avg", "max": "max"}
_OF_TRANSFORMERS = {  # These are applied in turn to a tensor's name.
    r"^patches\.": "patch_embed.proj.",
    r"^pool\.norm2": "pool.norm",
    r"(?<=\d)\.(qkv|proj)\.": r".attn.\1.",
    r"\.(fc\d)\.": r".mlp.\1.",
    r"\.scale(\d)\.weight": r".ls\1.gamma",
    r"^pool\.": "attn_pool.",
}


class Network(NamedTuple):
    name: str
    arguments: dict[str, Any]
    tensors: Weights
    ends: dict[str, str]  # timm finds the first convolution and the classifier by these names.
    has_head: bool


def as_timm(spec: ModelSpec, weights: Mapping[str, np.ndarray], with_head: bool) -> Network:
    """The head goes in too, if timm has one of its kind."""
    structure = structure_of(spec)
    tensors = dict(_renamed(name, weights[name]) for name in structure.shapes if name not in structure.head)
    kernel, bias = (weights[f"{CLASSIFIER}/{kind}"] if with_head else np.empty(0) for kind in ("kernel", "bias"))
    if spec.architecture in TRANSFORMERS:
        network = _transformer(spec, tensors)
        # timm's head reads the class token alone.
        has_head = (
            with_head and spec.head == "linear" and spec.architecture != "siglip" and not kernel[spec.width :].any()
        )
    elif spec.architecture in VARIANTS and spec.width == ModelSpec.width:
        network, has_head = _resnet(spec, tensors), with_head and spec.head in _POOLS
    else:
        raise UserError(f"timm has no {describe_network(spec)} of width {spec.width}; export ONNX or a SavedModel")
    if has_head:
        name, rows = network.ends["classifier"], spec.width if spec.architecture in TRANSFORMERS else None
        network.tensors.update({f"{name}.weight": kernel[:rows].T, f"{name}.bias": bias})
    return network._replace(has_head=has_head)


def _renamed(name: str, value: np.ndarray) -> tuple[str, np.ndarray]:
    layer, _, kind = name.rpartition("/")
    if kind == "kernel":
        value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
    return f"{layer}.{_KINDS.get(kind, kind)}", value


def _resnet(spec: ModelSpec, tensors: Weights) -> Network:
    variant, arguments = VARIANTS[spec.architecture], dict[str, Any](global_pool=_POOLS.get(spec.head, "avg"))
    if variant.stem:
        stem = "deep_tiered" if variant.stem == "t" else "deep"
        arguments |= {"stem_type": stem, "stem_width": spec.width // 2, "avg_down": variant.stem != "c"}
    if not variant.keeps_width:
        arguments |= {"cardinality": variant.groups, "base_width": variant.group_width}
    if variant.excites:
        arguments["block_args"] = {"attn_layer": "se"}
    for name, value in tensors.items():
        if ".se." in name and value.ndim == 2:
            tensors[name] = value[..., None, None]
        elif name.endswith("running_var"):
            tensors[name] = value + np.float32(spec.batch_norm_epsilon - _TIMMS_EPSILON)
    ends = {"first_conv": "conv1.0" if variant.stem else "conv1", "classifier": "fc"}
    return Network(f"resnet{spec.depth}", arguments, tensors, ends, False)


def _transformer(spec: ModelSpec, tensors: Weights) -> Network:
    """The position embeddings are stored at the model's size, since timm resamples them otherwise than we do."""
    shape, width = spec.transformer or usual_shape(spec.architecture, spec.width), spec.width
    down, across = (bicubic_matrix(shape.grid, side // shape.patch) for side in spec.eval_shape)
    positions = (across @ np.tensordot(down, tensors.pop("tokens/positions.value"), 1)).reshape(-1, width)
    arguments: dict[str, Any] = {"img_size": spec.eval_shape, "patch_size": shape.patch, "embed_dim": width}
    ratio = (shape.mlp_width + 0.5 * bool(shape.mlp_width % width)) / width  # timm rounds the product down.
    arguments |= {"depth": spec.depth, "num_heads": shape.heads, "mlp_ratio": ratio}
    if spec.architecture == "siglip":
        name, arguments["act_layer"] = "vit_base_patch16_siglip_224", "gelu_tanh"
        _unfold_pool(tensors, width, shape.heads)
    else:
        name = "vit_small_patch14_dinov2" if spec.architecture == "dinov2" else "vit_base_patch16_224"
        tensors["cls_token"] = tensors.pop("tokens/class.value")[None, None]
        positions = np.vstack([tensors.pop("tokens/class_position.value"), positions])
    renamed = {"pos_embed": positions[None]}
    for key, value in tensors.items():
        for pattern, replacement in _OF_TRANSFORMERS.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    return Network(name, arguments, renamed, {"first_conv": "patch_embed.proj", "classifier": "head"}, False)


def _unfold_pool(tensors: Weights, width: int, heads: int) -> None:
    """We keep only the query's product with the keys. So each head's query picks the one key that has that product."""
    size = width // heads
    query, keys, key_bias = np.zeros(width), np.zeros((width, width)), np.zeros(width)
    query[::size] = np.sqrt(size)
    keys[::size], key_bias[::size] = tensors.pop("pool.scores.weight"), tensors.pop("pool.scores.bias")
    tensors["pool.latent"] = np.zeros((1, 1, width))
    tensors["pool.q.weight"], tensors["pool.q.bias"] = np.zeros((width, width)), query
    tensors["pool.kv.weight"] = np.vstack([keys, tensors.pop("pool.value.weight")])
    tensors["pool.kv.bias"] = np.append(key_bias, tensors.pop("pool.value.bias"))
