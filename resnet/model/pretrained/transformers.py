"""The layouts of Hugging Face's transformers library: ViT, DINOv2, SigLIP and ResNet."""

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
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "vision_use_head": True},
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
    *("attention_dropout", "initializer_factor"),
    # These belong to SigLIP's text tower, whose tensors and tokenizer tell them.
    *("text_config", "vocab_size", "max_position_embeddings", "projection_size"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
    *_REQUIRED_OF_ALL,
    *configs.BOOKKEEPING,
}
TEXT_TENSORS = ("text_model.", "logit_scale", "logit_bias")
_UNUSED = ("embeddings.mask_token", "pooler.", *TEXT_TENSORS)
# SigLIP's files leave out what has the library's default.
_SIGLIP_DEFAULTS: Config = {
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-6},
    **{"image_size": 224, "patch_size": 16},
}
MALFORMED = (KeyError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError)
_RENAMED = {  # applied in turn to a module's name
    r"^classifier(\.1)?$": CLASSIFIER,
    r"^embeddings\.patch_embedding(s\.projection)?$": "patches",
    r"^(layernorm|post_layernorm|final_layer_norm)$": "norm",
    r"^encoder\.layers?\.": "blocks.",
    r"^head\.layernorm$": "pool.norm2",
    r"^head\.": "pool.",
    r"(self_attn|attention)\.out_proj$": "proj",
    r"self_attn\.q_proj$": "query",
    r"self_attn\.k_proj$": "key",
    r"self_attn\.v_proj$": "value",
    r"\.layer_norm(?=[12]$)": ".norm",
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
    if config["model_type"] in ("siglip", "siglip_vision_model"):
        config = siglip_tower(config, "vision_config", path)
    kind = str(config["model_type"])
    if kind not in _REQUIRED:
        raise UserError(f"{path} is a model of type {kind}; give one of type {', '.join(_REQUIRED)}, or a timm ResNet")
    check_config(config, path)
    prefix = "vision_model." if kind == "siglip" else f"{kind}."
    tensors = hub.read_tensors(path, lambda name: not name.removeprefix(prefix).startswith(_UNUSED))
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    processor = processors.read_file(path)
    try:
        spec, arrays = {"resnet": _resnet, "siglip": _siglip}.get(kind, _with_class_token)(config, tensors)
        fields = processors.preprocessing(processor, config, path)
        if has_head := f"{CLASSIFIER}/kernel" in arrays:
            fields |= configs.classes(config, config.get("id2label"), arrays[f"{CLASSIFIER}/kernel"].shape[-1])
        spec, unmet = configs.with_fields(spec, fields)
    except MALFORMED as error:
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


def check_config(config: Config, path: Path) -> None:
    required = _REQUIRED[config["model_type"]]
    configs.require(config, {**_REQUIRED_OF_ALL, **required}, path)
    configs.warn_of_unknown(config, {*_KNOWN, *required}, path.with_name(hub.CONFIG_FILE))


def siglip_tower(config: Config, key: str, path: Path) -> Config:
    """The settings of one tower, which are under `key`, with those of the whole model."""
    own = config.get(key) or {}
    if not isinstance(own, dict):
        raise UserError(f"the {key} in {path.with_name(hub.CONFIG_FILE)} holds no settings; download the model again")
    shared = {name: value for name, value in config.items() if name not in ("vision_config", "text_config")}
    if config["model_type"] == "siglip":  # The library takes no tower's sizes from here.
        shared = {name: value for name, value in shared.items() if name not in _SIGLIP_DEFAULTS}
    return {**_SIGLIP_DEFAULTS, **own, **shared, "model_type": "siglip"}


def encoder_weights(tensors: Weights) -> Weights:
    """Convert a transformer's layers. Each block's queries, keys and values become one dense layer."""
    arrays = converted({name.replace(".lambda1", ".weight"): tensor for name, tensor in tensors.items()}, _layer_of)
    for name in [name for name in arrays if ".query/" in name]:
        parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        arrays[name.replace("query", "qkv")] = np.concatenate(parts, -1)
    return arrays


def transformer_spec(config: Config, arrays: Weights) -> ModelSpec:
    width, depth, patch = (int(config[key]) for key in ("hidden_size", "num_hidden_layers", "patch_size"))
    mlp_width, epsilon = arrays["blocks.0.fc1/bias"].size, float(config["layer_norm_eps"])
    shape = Transformer(
        patch, int(config["image_size"]) // patch, int(config["num_attention_heads"]), mlp_width, epsilon
    )
    return ModelSpec(architecture=config["model_type"], depth=depth, width=width, transformer=shape, class_num=1)


def _layer_of(module: str) -> str:
    for pattern, name in _RENAMED.items():
        module = re.sub(pattern, name, module)
    for pattern, name in _COUNTED_FROM_ONE.items():
        if match := re.search(pattern, module):
            module = module.replace(match[0], f"{name}{int(match[1]) + 1}")
    return module


def _as_grid(positions: np.ndarray, config: Config) -> np.ndarray:
    grid = int(config["image_size"]) // int(config["patch_size"])
    return positions.reshape(grid, grid, int(config["hidden_size"]))


def _with_class_token(config: Config, tensors: dict[str, np.ndarray]) -> tuple[ModelSpec, Weights]:
    class_token, positions = tensors.pop("embeddings.cls_token"), tensors.pop("embeddings.position_embeddings")[0]
    arrays = encoder_weights(tensors)
    arrays["tokens/class/value"], arrays["tokens/class_position/value"] = class_token.reshape(-1), positions[0]
    arrays["tokens/positions/value"] = _as_grid(positions[1:], config)
    if config["model_type"] == "vit" and (kernel := arrays.get(f"{CLASSIFIER}/kernel")) is not None:
        arrays[f"{CLASSIFIER}/kernel"] = np.concatenate([kernel, np.zeros_like(kernel)])  # it reads no patch token
    return transformer_spec(config, arrays), arrays


def _siglip(config: Config, tensors: dict[str, np.ndarray]) -> tuple[ModelSpec, Weights]:
    positions, heads = tensors.pop("embeddings.position_embedding.weight"), int(config["num_attention_heads"])
    probe, kernels, biases = (
        tensors.pop(f"head.{name}").astype(np.float64)
        for name in ("probe", "attention.in_proj_weight", "attention.in_proj_bias")
    )
    arrays = encoder_weights(tensors)
    arrays["tokens/positions/value"] = _as_grid(positions, config)
    (to_query, to_key, to_value), (query_bias, _, value_bias) = np.split(kernels, 3), np.split(biases, 3)
    query = (to_query @ probe.reshape(-1) + query_bias).reshape(heads, -1)
    scores = np.einsum("hc,hcw->wh", query, to_key.reshape(*query.shape, -1)) / np.sqrt(query.shape[1])
    # The keys' bias would add the same to each token's score, which changes no softmax.
    arrays["pool.scores/kernel"], arrays["pool.scores/bias"] = scores, np.zeros(heads)
    arrays["pool.value/kernel"], arrays["pool.value/bias"] = to_value.T, value_bias
    if (kernel := arrays.get(f"{CLASSIFIER}/kernel")) is not None:
        arrays[f"{CLASSIFIER}/kernel"] = np.concatenate([np.zeros_like(kernel), kernel])  # it reads only the tokens
    return transformer_spec(config, arrays), arrays


def _resnet(config: Config, tensors: dict[str, np.ndarray]) -> tuple[ModelSpec, Weights]:
    blocks = tuple(config["depths"]), config["layer_type"] == "bottleneck"
    depths = [depth for depth, counts in BLOCKS.items() if (counts, resnet_blocks(depth, 1)[0].bottleneck) == blocks]
    if not depths:
        raise UserError(
            f"no ResNet here has {config['layer_type']} blocks in stages of {config['depths']}; use another"
        )
    spec = ModelSpec(architecture="v1.5", depth=depths[0], width=int(config["embedding_size"]), class_num=1)
    return spec, converted(tensors, _layer_of)
