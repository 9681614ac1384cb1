"""Vision transformers: ViT (Dosovitskiy et al., 2021), and DINOv2 (Oquab et al., 2024), which scales each branch."""

from typing import NamedTuple

from resnet.parts.backbones import IMAGENET_MEAN, IMAGENET_STD, register_backbone
from resnet.parts.layers import Layers, Tensor

TRANSFORMERS = {"vit": "ViT", "dinov2": "DINOv2"}
_HEAD_WIDTH = 64


class Transformer(NamedTuple):
    """What a transformer has besides its depth and width."""

    patch: int
    grid: int  # The stored position embeddings are a square of this side.
    heads: int
    mlp_width: int
    epsilon: float


def _stages(depth: int) -> list[tuple[str, ...]]:
    blocks = [
        (f"blocks.{index}.*", "norm/*") if index == depth - 1 else (f"blocks.{index}.*",) for index in range(depth)
    ]
    return [("patches/*", "tokens/*"), *blocks]


@register_backbone("vit", stages=_stages, depth=12, width=768)
def vit(layers: Layers, images: Tensor, resnet_size: int, width: int, transformer: Transformer | None) -> Tensor:
    shape = transformer or Transformer(16, 14, _heads(width), 4 * width, 1e-12)
    return _encode(layers, images, resnet_size, width, shape, scales_branches=False)


@register_backbone("dinov2", stages=_stages, mean=IMAGENET_MEAN, std=IMAGENET_STD, depth=12, width=384)
def dinov2(layers: Layers, images: Tensor, resnet_size: int, width: int, transformer: Transformer | None) -> Tensor:
    shape = transformer or Transformer(14, 37, _heads(width), 4 * width, 1e-6)
    return _encode(layers, images, resnet_size, width, shape, scales_branches=True)


def _heads(width: int) -> int:
    return next(count for count in range(max(width // _HEAD_WIDTH, 1), 0, -1) if width % count == 0)


def _encode(
    layers: Layers, images: Tensor, depth: int, width: int, shape: Transformer, scales_branches: bool
) -> Tensor:
    def residual(scale: str, x: Tensor, branch: Tensor) -> Tensor:
        return layers.add(x, layers.scale(scale, branch) if scales_branches else branch)

    x = layers.patches("patches", images, width, shape.patch)
    rows, columns = layers.sides(x)
    x = layers.tokens("tokens", x, shape.grid)
    for scope in (f"blocks.{index}" for index in range(depth)):
        qkv = layers.dense(f"{scope}.qkv", layers.layer_norm(f"{scope}.norm1", x, shape.epsilon), 3 * width)
        x = residual(f"{scope}.scale1", x, layers.dense(f"{scope}.proj", layers.attention(qkv, shape.heads), width))
        hidden = layers.dense(f"{scope}.fc1", layers.layer_norm(f"{scope}.norm2", x, shape.epsilon), shape.mlp_width)
        x = residual(f"{scope}.scale2", x, layers.dense(f"{scope}.fc2", layers.gelu(hidden), width))
    return layers.token_map(layers.layer_norm("norm", x, shape.epsilon), rows, columns)
