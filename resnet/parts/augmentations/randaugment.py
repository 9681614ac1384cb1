"""RandAugment (Cubuk et al., 2020): a few operations, picked at random, that share one magnitude."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from resnet.parts.augmentations import register_augmentation

_FULL_MAGNITUDE = 10
_GREY = (128, 128, 128)


def _enhance(kind: Any) -> Callable[[Image.Image, float], Image.Image]:
    return lambda picture, strength: kind(picture).enhance(1 + 0.9 * strength)


def _warp(picture: Image.Image, *matrix: float) -> Image.Image:
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor=_GREY)


# Each takes a strength from -1 to 1. Their order is part of what a checkpoint's position means.
OPERATIONS: dict[str, Callable[[Image.Image, float], Image.Image]] = {
    "identity": lambda picture, _: picture,
    "autocontrast": lambda picture, _: ImageOps.autocontrast(picture),
    "equalize": lambda picture, _: ImageOps.equalize(picture),
    "solarize": lambda picture, x: ImageOps.solarize(picture, round(256 * (1 - abs(x)))),
    "posterize": lambda picture, x: ImageOps.posterize(picture, 8 - round(4 * abs(x))),
    "colour": _enhance(ImageEnhance.Color),
    "contrast": _enhance(ImageEnhance.Contrast),
    "brightness": _enhance(ImageEnhance.Brightness),
    "sharpness": _enhance(ImageEnhance.Sharpness),
    "rotate": lambda picture, x: picture.rotate(30 * x, Image.Resampling.BILINEAR, fillcolor=_GREY),
    # Shearing about the centre and short shifts keep most of the picture, and so its labels, in sight.
    "shear_x": lambda picture, x: _warp(picture, 1, 0.3 * x, -0.15 * x * picture.height, 0, 1, 0),
    "shear_y": lambda picture, x: _warp(picture, 1, 0, 0, 0.3 * x, 1, -0.15 * x * picture.width),
    "shift_x": lambda picture, x: _warp(picture, 1, 0, round(0.3 * x * picture.width), 0, 1, 0),
    "shift_y": lambda picture, x: _warp(picture, 1, 0, 0, 0, 1, round(0.3 * x * picture.height)),
}


@register_augmentation("randaugment")
def randaugment(image: np.ndarray, random: Any, randaugment_ops: int, randaugment_magnitude: float) -> np.ndarray:
    picture, operations = Image.fromarray(image), list(OPERATIONS.values())
    for which, sign in random.random_sample((randaugment_ops, 2)).tolist():
        strength = randaugment_magnitude / _FULL_MAGNITUDE * (1 if sign < 0.5 else -1)
        picture = operations[int(which * len(operations))](picture, strength)
    return np.asarray(picture)
