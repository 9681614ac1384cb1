"""ResNet v1.5 and timm's variants of it, with timm's module names."""

import functools
from typing import NamedTuple

from resnet.errors import UserError
from resnet.parts.backbones import IMAGENET_MEAN, IMAGENET_STD, register_backbone
from resnet.parts.backbones.blocks import Block, resnet_blocks
from resnet.parts.heads.linear import CLASSIFIER
from resnet.parts.layers import Layers, Tensor, Unit


class Variant(NamedTuple):
    # The stem "c" is three 3x3 convolutions. "d" adds shortcuts that average, and "t" also narrows the first one.
    stem: str = ""
    groups: int = 1
    group_width: int = 64  # A group in the first stage has so many channels at --width=64.
    excites: bool = False  # Each block ends in squeeze and excitation.

    @property
    def keeps_width(self) -> bool:
        return (self.groups, self.group_width) == (1, 64)


_SHAPES = {
    "resnetd": Variant("d"),
    "resnett": Variant("t"),
    "resnext_32x4d": Variant("", 32, 4),
    "resnext_32x8d": Variant("", 32, 8),
    "resnext_64x4d": Variant("", 64, 4),
    "resnextd_32x4d": Variant("d", 32, 4),
}
# Each is called as in timm, without the depth.
VARIANTS = {
    "v1.5": Variant(),
    "resnetc": Variant("c"),
    "wide_resnet_2": Variant(group_width=128),
    **_SHAPES,
    "resnext_32x16d": Variant("", 32, 16),
    "resnext_32x32d": Variant("", 32, 32),
    "seresnet": Variant(excites=True),
    **{f"se{name}": variant._replace(excites=True) for name, variant in _SHAPES.items()},
    "seresnextd_32x8d": Variant("d", 32, 8, excites=True),
    "seresnextt_32x4d": Variant("t", 32, 4, excites=True),
}


def standard(
    layers: Layers, images: Tensor, resnet_size: int, width: int, variant: Variant = VARIANTS["v1.5"]
) -> Tensor:
    x = layers.norm_pool("bn1", _stem(layers, images, width, variant))
    for block in resnet_blocks(resnet_size, width):
        x = _block(layers, f"layer{block.stage + 1}.{block.index}", x, block, variant)
    return x


def _stem(layers: Layers, x: Tensor, width: int, variant: Variant) -> Tensor:
    if not variant.stem:
        return layers.conv("conv1", x, width, 7, 2)
    first = 3 * (width // 8) if variant.stem == "t" else width // 2
    x = layers.norm_relu("conv1.1", layers.conv("conv1.0", x, max(first, 1), 3, 2))
    x = layers.norm_relu("conv1.4", layers.conv("conv1.3", x, max(width // 2, 1), 3))
    return layers.conv("conv1.6", x, width, 3)


def _block(layers: Layers, scope: str, x: Tensor, block: Block, variant: Variant) -> Tensor:
    stride = 2 if block.index == 0 and block.stage > 0 else 1
    branch, projection, shortcut = _branch(scope, block, stride, variant), None, x
    if block.index == 0 and (block.stage > 0 or block.bottleneck):
        projection = Unit(f"{scope}.downsample.1", f"{scope}.downsample.0", block.channels, 1, stride)
        if variant.stem in ("d", "t"):
            projection = Unit(f"{scope}.downsample.2", f"{scope}.downsample.1", block.channels, 1, 1)
            shortcut = layers.average_pool(x) if stride > 1 else x
    if variant.groups == 1 and not variant.excites:
        return layers.residual_block(projection, branch, x, shortcut)
    shortcut = layers.conv_norm(projection, shortcut) if projection else shortcut
    for unit in branch[:-1]:
        x = layers.norm_relu(unit.norm, _convolved(layers, unit, x, variant.groups))
    x = layers.conv_norm(branch[-1], x)
    x = _excited(layers, f"{scope}.se", x, block.channels) if variant.excites else x
    return layers.relu(layers.add(shortcut, x))


def _branch(scope: str, block: Block, stride: int, variant: Variant) -> list[Unit]:
    if not block.bottleneck and not variant.keeps_width:
        raise UserError("wide and grouped blocks are bottlenecks; use --resnet_size=26, or 50 or more")
    inner = max(block.filters * variant.group_width // 64, 1) * variant.groups
    return [
        Unit(f"{scope}.bn{number}", f"{scope}.conv{number}", inner if number < 3 else filters, size, step)
        for number, (filters, size, step) in enumerate(block.convolutions(stride), start=1)
    ]


def _convolved(layers: Layers, unit: Unit, x: Tensor, groups: int) -> Tensor:
    if unit.size > 1 and groups > 1:
        return layers.grouped_conv(unit.conv, x, unit.filters, unit.size, unit.stride, groups)
    return layers.conv(unit.conv, x, unit.filters, unit.size, unit.stride)


def _excited(layers: Layers, scope: str, x: Tensor, channels: int) -> Tensor:
    squeezed = max((channels // 16 + 4) // 8 * 8, 8)  # This rounds a sixteenth to a multiple of 8.
    hidden = layers.relu(layers.dense(f"{scope}.fc1", layers.mean(x), squeezed))
    return layers.multiply(x, layers.sigmoid(layers.dense(f"{scope}.fc2", hidden, channels)))


for _name, _variant in VARIANTS.items():
    register_backbone(
        _name,
        stages=[("conv1[/.]*", "bn1/*"), "layer1.*", "layer2.*", "layer3.*", "layer4.*"],
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        weight_names=lambda module: CLASSIFIER if module == "fc" else module,
    )(functools.partial(standard, variant=_variant))
