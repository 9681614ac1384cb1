"""What a checkpoint says about its model: enough to rebuild and use it with no flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.parts.backbones import Colour
from resnet.parts.backbones.transformers import Transformer

# Before the bilinear resize, blocks of the largest of these sides that leaves enough pixels are averaged.
SHRINK_RATIOS = (1, 2, 4, 8)
Size = int | str  # It is the side of a square, or text such as "192x128" with the width first.
_LEAST_SIDE, _MOST_SIDE = 8, 4096
BACKBONE_FIELDS = ("architecture", "depth", "width", "transformer", "mean", "std")
SECOND = "second/"  # The names of a second backbone's variables begin so.


def parse_size(value: Any) -> Size:
    """A square is always a number, so that equal sizes compare equal."""
    match = re.fullmatch(r"\+?(\d{1,9})(?:\.0*)?(?:\s*[xX\u00d7]\s*(\d{1,9}))?", str(value).strip(), re.ASCII)
    if not match:
        raise ValueError("use a whole number such as 224, or WIDTHxHEIGHT such as 192x128")
    width, height = int(match[1]), int(match[2] or match[1])
    if min(width, height) < _LEAST_SIDE or max(width, height) > _MOST_SIDE:
        raise ValueError(f"use sides of at least {_LEAST_SIDE} and at most {_MOST_SIDE}")
    return width if width == height else f"{width}x{height}"


def shape_of(size: Size) -> tuple[int, int]:
    """Return the height and the width."""
    width, _, height = str(size).partition("x")
    return int(height or width), int(width)


class Question(NamedTuple):
    """Classes of which a picture has exactly one."""

    name: str
    classes: tuple[int, ...]
    grades: tuple[float, ...] = ()  # If the answers have an order, these are their rising values.

    def answers(self, class_names: Sequence[str]) -> list[str]:
        return [class_names[index].removeprefix(f"{self.name}=") for index in self.classes]

    @property
    def without_own(self) -> np.ndarray:
        """Adding a row of this to the answers' logits leaves only the rivals of that row's answer."""
        return -1e9 * np.eye(len(self.classes), dtype=np.float32)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str = "mlimages"  # This names the backbone.
    head: str = "linear"
    depth: int = 101  # This counts a ResNet's layers, or a transformer's blocks.
    width: int = 64
    transformer: Transformer | None = None  # It comes from pretrained weights. With None, the backbone's own holds.
    # Another transformer, whose averaged features join the map's channels. Only its BACKBONE_FIELDS count.
    second: "ModelSpec | None" = None
    batch_norm_epsilon: float = 1e-5
    class_num: int
    class_names: tuple[str, ...] | None = None
    activation: str = "sigmoid"  # The other one is "softmax".
    questions: tuple[Question, ...] = ()
    head_dropout: float = 0.0
    prototypes: int = 0  # Only the head "kernel" has these.
    random_features: bool = False  # The prototypes are random features, but in older checkpoints they are pictures.
    # Preprocessing: conversion to 8-bit RGB, the view at eval_shape, then (RGB / 255 - mean) / std.
    conversion: RgbConversion = AS_FILES_SAY
    image_size: Size = 224  # This is the size in training.
    eval_size: Size | None = None
    view: str = "crop"
    eval_crop: float = 0.875  # The view "crop" keeps this share of the picture's side.
    interpolation: str = "bilinear"
    eval_flips: str = "none"
    mean: Colour = (0.5, 0.5, 0.5)
    std: Colour = (0.5, 0.5, 0.5)

    @property
    def competing(self) -> tuple[Question, ...]:
        """These questions need a softmax of their own."""
        return self.questions if self.activation == "sigmoid" else ()

    @property
    def shape(self) -> tuple[int, int]:
        """Return the height and the width in training."""
        return shape_of(self.image_size)

    @property
    def eval_shape(self) -> tuple[int, int]:
        return shape_of(self.eval_size or self.image_size)
