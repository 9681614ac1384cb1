"""The layouts of Hugging Face's transformers library: ViT, DINOv2 and ResNet."""

import re
from pathlib import Path

import numpy as np

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.pretrained import configs, hub, processors
from resnet.model.pretrained.configs import Config
from resnet.model.pretrained.fitting import Pretrained, misfits
from resnet.model.pretrained.pytorch import converted
from resnet.model.structure import structure_of
from resnet.model.variables import Weights
from resnet.parts.backbones.blocks import BLOCKS, resnet_blocks
from resnet.parts.backbones.transformers import Transformer
from resnet.parts.heads.linear import CLASSIFIER

# Settings that change the arithmetic but no tensor, each with the value that we compute.
_REQUIRED: dict[str, Config] = {
    "vit": {"hidden_act": "gelu", "qkv_bias": True},
    "dinov2": {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False},
    "resnet": {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False},
}
_REQUIRED_OF_ALL = {"auto_map": None, "quantization_config": None, "is_causal": False, "num_channels": 3}
_KNOWN = {
    # These are read, or the tensors tell them.
    *("problem_type", "id2label", "image_size", "patch_size", "hidden_size", "num_hidden_layers", "layer_norm_eps"),
    *("num_attention_heads", "intermediate_size", "mlp_ratio", "layerscale_value", "pruned_heads"),
    *("depths", "layer_type", "embedding_size", "hidden_sizes"),
    # These serve training, or other tasks than classification.
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate", "use_mask_token", "encoder_stride"),
    *("pooler_act", "pooler_output_size", "apply_layernorm", "reshape_hidden_states", "stage_names"),
    *("out_features", "out_indices", "_out_features", "_out_indices"),
    *_REQUIRED_OF_ALL,
    *configs.BOOKKEEPING,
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
    configs.require(config, {**_REQUIRED_OF_ALL, **_REQUIRED[kind]}, path)
    configs.warn_of_unknown(config, {*_KNOWN, *_REQUIRED[kind]}, path.with_name(hub.CONFIG_FILE))
    tensors = {name.removeprefix(f"{kind}."): tensor for name, tensor in hub.read_tensors(path).items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    processor = processors.read_file(path)
    try:
        spec, arrays = (_resnet if kind == "resnet" else _transformer)(config, tensors)
        fields = processors.preprocessing(processor, config, path)
        if has_head := f"{CLASSIFIER}/kernel" in arrays:
            fields |= configs.classes(config, config.get("id2label"), arrays[f"{CLASSIFIER}/kernel"].shape[-1])
        spec, unmet = configs.with_fields(spec, fields)
    except (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} and the configuration beside it make no {kind} ({type(error).__name__}: {error}); "
            "download the model again"
        ) from None
    structure = structure_of(spec)
    shapes = {name: shape for name, shape in structure.shapes.items() if has_head or name not in structure.head}
    if problems := misfits(shapes, arrays):
        raise UserError(f"{path} does not fit its {hub.CONFIG_FILE}: {problems}; give a {kind} for classification")
    weights = {name: np.ascontiguousarray(arrays[name], np.float32) for name in shapes}
    if not processor:
        configs.warn_of_assumed(spec, path, hub.PREPROCESSOR_FILE)
    return Pretrained(spec, weights, "transformers", classifies=has_head, unmet=unmet)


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
