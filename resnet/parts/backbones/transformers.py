"""Vision transformers: ViT (Dosovitskiy et al., 2021), DINOv2 (Oquab et al., 2024) and SigLIP (Zhai et al., 2023).

DINOv2 scales each branch. SigLIP has no class token, and pools its tokens by attention.
"""

from collections.abc import Callable
from typing import NamedTuple

from resnet.parts.backbones import IMAGENET_MEAN, IMAGENET_STD, register_backbone
from resnet.parts.layers import Layers, Tensor

TRANSFORMERS = {"vit": "ViT", "dinov2": "DINOv2", "siglip": "SigLIP"}
USUAL_PATCHES = {"vit": 16, "dinov2": 14, "siglip": 16}  # Pretrained weights bring their own.
Activation = Callable[[Tensor], Tensor]
_HEAD_WIDTH = 64


class Transformer(NamedTuple):
    """What a transformer has besides its depth and width."""

    patch: int
    grid: int  # The stored position embeddings are a square of this side.
    heads: int
    mlp_width: int
    epsilon: float


def _stages(depth: int, *last: str) -> list[tuple[str, ...]]:
    blocks = [(f"blocks.{index}.*",) for index in range(depth)]
    return [("patches/*", "tokens/*"), *blocks[:-1], (*blocks[-1], "norm/*", *last)]


@register_backbone("vit", stages=_stages, depth=12, width=768)
def vit(layers: Layers, images: Tensor, resnet_size: int, width: int, transformer: Transformer | None) -> Tensor:
    shape = transformer or usual_shape("vit", width)
    return _encode(layers, images, resnet_size, width, shape, scales_branches=False)


@register_backbone("dinov2", stages=_stages, mean=IMAGENET_MEAN, std=IMAGENET_STD, depth=12, width=384)
def dinov2(layers: Layers, images: Tensor, resnet_size: int, width: int, transformer: Transformer | None) -> Tensor:
    shape = transformer or usual_shape("dinov2", width)
    return _encode(layers, images, resnet_size, width, shape, scales_branches=True)


@register_backbone("siglip", stages=lambda depth: _stages(depth, "pool.*"), depth=12, width=768)
def siglip(layers: Layers, images: Tensor, resnet_size: int, width: int, transformer: Transformer | None) -> Tensor:
    shape = transformer or usual_shape("siglip", width)
    x = layers.patches("patches", images, width, shape.patch)
    rows, columns = layers.sides(x)
    x = encoder(layers, layers.patch_tokens("tokens", x, shape.grid), resnet_size, shape, layers.gelu_tanh)
    return layers.token_map(x, rows, columns, siglip_embedding(layers, x, shape))


def usual_shape(name: str, width: int) -> Transformer:
    grid, epsilon = 37 if name == "dinov2" else 14, 1e-12 if name == "vit" else 1e-6
    return Transformer(USUAL_PATCHES[name], grid, _heads(width), 4 * width, epsilon)


def siglip_embedding(layers: Layers, x: Tensor, shape: Transformer) -> Tensor:
    """Pool tokens by attention. The one query is a constant, so its products with the keys are a narrow dense layer."""
    width = layers.channels(x)
    pooled = layers.attention_pool(layers.dense("pool.value", x, width), layers.dense("pool.scores", x, shape.heads))
    x = layers.dense("pool.proj", pooled, width)
    return layers.unit_length(layers.add(x, _mlp(layers, "pool", x, shape, layers.gelu_tanh)))


def encoder(
    layers: Layers, x: Tensor, depth: int, shape: Transformer, activation: Activation, scales_branches: bool = False
) -> Tensor:
    """The blocks and the last norm, from a sequence to a sequence."""

    def residual(scale: str, x: Tensor, branch: Tensor) -> Tensor:
        return layers.add(x, layers.scale(scale, branch) if scales_branches else branch)

    width = layers.channels(x)
    for scope in (f"blocks.{index}" for index in range(depth)):
        qkv = layers.dense(f"{scope}.qkv", layers.layer_norm(f"{scope}.norm1", x, shape.epsilon), 3 * width)
        x = residual(f"{scope}.scale1", x, layers.dense(f"{scope}.proj", layers.attention(qkv, shape.heads), width))
        x = residual(f"{scope}.scale2", x, _mlp(layers, scope, x, shape, activation))
    return layers.layer_norm("norm", x, shape.epsilon)


def _mlp(layers: Layers, scope: str, x: Tensor, shape: Transformer, activation: Activation) -> Tensor:
    hidden = layers.dense(f"{scope}.fc1", layers.layer_norm(f"{scope}.norm2", x, shape.epsilon), shape.mlp_width)
    return layers.dense(f"{scope}.fc2", activation(hidden), layers.channels(x))


def _heads(width: int) -> int:
    return next(count for count in range(max(width // _HEAD_WIDTH, 1), 0, -1) if width % count == 0)


def _encode(
    layers: Layers, images: Tensor, depth: int, width: int, shape: Transformer, scales_branches: bool
) -> Tensor:
    x = layers.patches("patches", images, width, shape.patch)
    rows, columns = layers.sides(x)
    x = encoder(layers, layers.tokens("tokens", x, shape.grid), depth, shape, layers.gelu, scales_branches)
    return layers.token_map(x, rows, columns)
