"""Choose each sample's crop. This comes before decoding, so that a JPEG decoder can skip the rest of the picture."""

from typing import Any, NamedTuple

import numpy as np

from resnet.config.inputs import InputConfig
from resnet.config.model import SHRINK_RATIOS
from resnet.images.views import fit_each
from resnet.inputs.order import Purpose, uniform

ASPECT_RANGE = (0.75, 1.33)  # times the aspect ratio of what the view shows
_CROP_ATTEMPTS = 32
_FILTER_MARGIN = 2  # so that an antialiasing filter, not the decoder's averaging, shapes the result
_FIRST_ATTEMPT_COLUMN = 12  # the columns between the corner's and this belong to our augmentations


class Crops(NamedTuple):
    """One row for each sample."""

    ratio: np.ndarray  # the picture is first made this many times smaller, which a JPEG decoder does for free
    box: np.ndarray  # top, left, height and width, in pixels of that smaller picture


def draw_crops(config: InputConfig, positions: np.ndarray, sizes: np.ndarray, shapes: Any = None) -> Crops:
    """`sizes` has each picture's height and width, and `shapes` those of its place, by default the whole input."""
    shapes = config.shape if shapes is None else shapes
    numbers = uniform(config.random_seed, Purpose.AUGMENT, positions, _FIRST_ATTEMPT_COLUMN + 2 * _CROP_ATTEMPTS)
    crop = _crop_sizes(config, sizes, shapes, *np.split(numbers[:, _FIRST_ATTEMPT_COLUMN:], 2, axis=1))
    corner = (numbers[:, :2] * (sizes - crop + 1)).astype(np.int64)
    needed = fit_each(config.view, crop, shapes)[1] * (1 if config.interpolation == "bilinear" else _FILTER_MARGIN)
    fitting = (crop // needed).min(axis=1, keepdims=True) >= np.array(SHRINK_RATIOS[1:])
    ratio = np.array(SHRINK_RATIOS)[fitting.sum(axis=1)]
    return Crops(ratio.astype(np.int32), (np.concatenate([corner, crop], axis=1) // ratio[:, None]).astype(np.int32))


def _crop_sizes(
    config: InputConfig, sizes: np.ndarray, shapes: Any, areas: np.ndarray, aspects: np.ndarray
) -> np.ndarray:
    """The first attempt that fits; the whole picture if none does, as in the original."""
    if not config.random_crop:
        return sizes
    height, width = sizes[:, :1].astype(float), sizes[:, 1:].astype(float)
    shown, _ = fit_each(config.view, sizes, shapes)
    aspect = (ASPECT_RANGE[0] + aspects * (ASPECT_RANGE[1] - ASPECT_RANGE[0])) * (shown[:, 1:] / shown[:, :1])
    shortest = np.ceil(np.sqrt(config.crop_min_area * height * width / aspect))
    tallest = np.floor(np.minimum(height, width / aspect))
    crop_height = np.floor(shortest + areas * (tallest - shortest + 1))
    attempts = np.stack([crop_height, np.clip(np.ceil(crop_height * aspect), 1, width)], axis=2)
    fits = shortest <= tallest
    first = attempts[np.arange(len(sizes)), fits.argmax(axis=1)]
    return np.where(fits.any(axis=1, keepdims=True), first, sizes).astype(np.int64)
