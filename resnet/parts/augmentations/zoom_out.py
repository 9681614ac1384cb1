"""Shrink an image a little and move it about. Unlike a crop, this keeps all of it in view."""

from typing import Any

import numpy as np

from resnet.parts.augmentations import register_augmentation
from resnet.parts.lazy import cv2

_MOST = 0.2  # of each side


@register_augmentation("zoom_out")
def zoom_out(image: np.ndarray, random: Any) -> np.ndarray:
    shrinking, down, across = random.random_sample(3).tolist()
    height, width = image.shape[:2]
    rows, columns = round(_MOST * shrinking * height), round(_MOST * shrinking * width)
    top, left = int(down * (rows + 1)), int(across * (columns + 1))
    smaller = cv2.resize(image, (width - columns, height - rows))
    # The edge is repeated, since grey margins would set training's pictures apart from evaluation's.
    return cv2.copyMakeBorder(smaller, top, rows - top, left, columns - left, cv2.BORDER_REPLICATE)
