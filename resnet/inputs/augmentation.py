"""Carry out a batch's plan on its pixels. OpenCV works on bytes, where TensorFlow's image ops go through floats."""

import math

import cv2
import numpy as np

from resnet.inputs.plans import Plan

cv2.setNumThreads(0)  # batches already run side by side, and its own pool would take every core of the node
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}


def augment(crops: np.ndarray, plan: Plan, size: int) -> np.ndarray:
    """Resize, flip, rotate and recolour decoded crops, whose bytes come one after another."""
    images = np.empty((len(plan.box), size, size, 3), np.uint8)
    pieces = np.split(crops, np.cumsum(3 * plan.box[:-1, 2:].prod(axis=1)))
    for image, piece, row in zip(images, pieces, map(Plan._make, zip(*plan, strict=True)), strict=True):
        image[:] = _augment_one(piece.reshape(*row.box[2:], 3), row, size)
    return images


def _augment_one(crop: np.ndarray, plan: Plan, size: int) -> np.ndarray:
    image = cv2.resize(crop, (size, size), interpolation=cv2.INTER_LINEAR)
    transposed, vertical, horizontal = plan.flips.tolist()
    if transposed:
        image = cv2.transpose(image)
    if vertical or horizontal:
        image = cv2.flip(image, _FLIP_CODES[vertical, horizontal])
    if plan.angle:
        image = rotate(image, float(plan.angle))
    return recolour(image, plan) if plan.jitter else image


def rotate(image: np.ndarray, angle: float) -> np.ndarray:
    """Anticlockwise, in radians; nearest neighbour with black fill."""
    size = len(image)
    turn = cv2.getRotationMatrix2D(((size - 1) / 2, (size - 1) / 2), math.degrees(angle), 1)
    return cv2.warpAffine(image, turn, (size, size), flags=cv2.INTER_NEAREST)


def recolour(image: np.ndarray, plan: Plan) -> np.ndarray:
    """Brightness, saturation, hue and contrast as one affine map, clipped to a byte's range."""
    affine = np.empty((3, 4), np.float32)
    affine[:, :3] = plan.contrast * plan.colour.T
    affine[:, 3] = (1 - plan.contrast) * (np.array(cv2.mean(image))[:3] @ plan.colour) + plan.brightness
    return cv2.transform(image, affine)
