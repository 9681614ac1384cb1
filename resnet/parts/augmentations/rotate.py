"""Rotate one image in three by up to 45 degrees."""

import math
from typing import Any

import numpy as np

from resnet.parts.augmentations import register_augmentation
from resnet.parts.lazy import cv2


@register_augmentation("rotate")
def random_rotation(image: np.ndarray, random: Any) -> np.ndarray:
    chance, angle = random.random_sample(2).tolist()
    # Released runs rounded the angle to float32.
    return rotate(image, float(np.float32((angle - 0.5) * math.pi / 2))) if chance < 1 / 3 else image


def rotate(image: np.ndarray, angle: float) -> np.ndarray:
    """Anticlockwise, in radians; nearest neighbour with black fill."""
    height, width = image.shape[:2]
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), math.degrees(angle), 1)
    return cv2.warpAffine(image, turn, (width, height), flags=cv2.INTER_NEAREST)
