"""A network is a backbone and a head, each found by the name in its ModelSpec."""

import inspect
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from resnet.config.model import SECOND, ModelSpec, Size, shape_of
from resnet.errors import UserError
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.transformers import TRANSFORMERS, USUAL_PATCHES
from resnet.parts.heads import HEADS
from resnet.parts.layers import Layers, Tensor
from resnet.parts.registry import Registry


def forward(spec: ModelSpec, layers: Layers, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the averaged feature map and the logits, for normalised images."""
    feature_map = run_backbone(spec, layers, images)
    return layers.mean(feature_map), run_head(spec, layers, feature_map)


def run_backbone(spec: ModelSpec, layers: Layers, images: Tensor) -> Tensor:
    backbone = part_of(spec, BACKBONES, spec.architecture)
    if not (second := spec.second):
        return backbone(layers, images)
    factors = [ours / theirs for ours, theirs in zip(spec.std, second.std, strict=True)]
    offsets = [(ours - theirs) / std for ours, theirs, std in zip(spec.mean, second.mean, second.std, strict=True)]
    prefixed: Any = _Prefixed(layers)
    # It never learns, so it runs first, where a backward pass has nothing to keep.
    averaged = layers.mean(run_backbone(second, prefixed, layers.rescale(images, factors, offsets)))
    feature_map = backbone(layers, images)
    return layers.concat(feature_map, layers.spread(averaged, *layers.sides(feature_map)))


class _Prefixed:
    """Passes every call on to `layers`, with the name of the second backbone's layer."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = getattr(self._layers, method)
        if "name" not in inspect.signature(getattr(Layers, method)).parameters:
            return call
        return lambda name, *arguments: call(SECOND + name, *arguments)


def check_both_see_all(spec: ModelSpec, size: Size | None, flag: str) -> None:
    """Each transformer leaves out what lies beyond its last whole patch, so two must agree on where that is."""
    if size is None or not spec.second:
        return
    both = spec, spec.second
    patches = [each.transformer.patch if each.transformer else USUAL_PATCHES[each.architecture] for each in both]
    step = math.lcm(*patches)
    if any(side % step for side in shape_of(size)):
        raise UserError(
            f"--{flag}={size} does not suit two backbones with patches of {patches[0]} and {patches[1]} px; "
            f"use sides that are multiples of {step}"
        )


def run_head(spec: ModelSpec, layers: Layers, feature_map: Tensor) -> Tensor:
    return part_of(spec, HEADS, spec.head)(layers, feature_map, spec.class_num)


def last_stage(spec: ModelSpec) -> int:
    """The number of stages after the stem."""
    return len(BACKBONES[spec.architecture].stages_at(spec.depth)) - 1


def stage_of(spec: ModelSpec, variable: str) -> int:
    """Return the stage that holds one of the backbone's variables. The stem and a second backbone are stage 0."""
    if spec.second and variable.startswith(SECOND):
        return 0
    stages = enumerate(BACKBONES[spec.architecture].stages_at(spec.depth))
    found = [number for number, patterns in stages if any(fnmatchcase(variable, pattern) for pattern in patterns)]
    if len(found) != 1:
        raise UserError(
            f"{variable} is in {len(found) or 'none'} of the stages that the backbone {spec.architecture} declares; "
            f"make it match exactly one, with a pattern such as '{variable.rpartition('/')[0]}/*'"
        )
    return found[0]


def describe_network(spec: ModelSpec) -> str:
    if spec.architecture in TRANSFORMERS:
        backbone = f"{TRANSFORMERS[spec.architecture]} ({spec.depth} blocks of width {spec.width})"
    elif spec.architecture in BACKBONES.built_in():
        backbone = f"ResNet-{spec.depth} ({spec.architecture})"
    else:
        backbone = f"backbone {spec.architecture}"
    backbone += f" and {describe_network(spec.second)}" if spec.second else ""
    return backbone + ("" if spec.head == ModelSpec.head else f" with head {spec.head}")


def part_of(spec: ModelSpec, registry: Registry[Any], name: str) -> Callable[..., Tensor]:
    """A part may depend only on what its checkpoint describes, since prediction has no other flags."""
    settings = {
        "resnet_size": spec.depth,
        "width": spec.width,
        "class_num": spec.class_num,
        "head_dropout": spec.head_dropout,
        "prototypes": spec.prototypes,
        "random_features": spec.random_features,
        "transformer": spec.transformer,
    }
    return registry.bind(registry.choose(name, settings))
