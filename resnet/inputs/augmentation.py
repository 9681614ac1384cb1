"""Resize a batch's crops and run the augmentations on them, each with its own random stream.

OpenCV works on bytes, where TensorFlow's image ops go through floats.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from resnet.config.inputs import InputConfig
from resnet.errors import UserError
from resnet.images.views import PADDING, fit_each
from resnet.inputs.mosaic import lay_out
from resnet.inputs.order import Purpose, uniform
from resnet.parts.augmentations import AUGMENTATIONS
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice

cv2.setNumThreads(0)  # batches already run side by side, and its own pool would take every core of the node
_ALIGNMENT = 64
# Released runs drew these from fixed columns of the crop's stream, and must resume with the same draws.
_RELEASED_COLUMNS = {"flips": slice(2, 5), "rotate": slice(5, 7), "color_jitter": slice(7, 12)}
_TRIALS = 16


class _FixedDraws(NamedTuple):
    numbers: np.ndarray

    def random_sample(self, size: int) -> np.ndarray:
        return self.numbers[:size]


def augment(
    config: InputConfig,
    crops: Iterable[np.ndarray],
    crop_sizes: Any,
    positions: np.ndarray,
    shape: tuple[int, int] | None = None,
) -> np.ndarray:
    """`positions` has each sample's place in the stream, and `crops` the rows of their layout.

    Each crop is taken only when it is needed, so that it is still in the processor's cache.
    """
    shape = shape or config.shape
    images = _aligned_bytes((len(positions), *shape, 3))
    layout = lay_out(config, positions, shape)
    images[layout.samples[len(positions) :]] = PADDING  # a mosaic's tiles may leave gaps
    _, sizes = fit_each(config.view, crop_sizes, layout.shapes)
    places = np.column_stack([layout.samples, layout.tiles]).tolist()
    for crop, size, (sample, top, left, bottom, right) in zip(crops, sizes.tolist(), places, strict=True):
        _paint(images[sample, top:bottom, left:right], crop, size, config.interpolation)
    chain = [
        (choice.name, AUGMENTATIONS.bind(choice), random_streams(choice.name, config.random_seed, positions))
        for choice in config.augmentations
    ]
    for row, image in enumerate(images):
        for name, function, streams in chain:
            _apply(name, function, image, streams[row])
    return images


def batched_draws(config: InputConfig, positions: np.ndarray) -> np.ndarray | None:
    """What `apply_batched` needs: the same numbers that the host would have used."""
    count = max((_RELEASED_COLUMNS[choice.name].stop for choice in config.batched), default=0)
    return uniform(config.random_seed, Purpose.AUGMENT, positions, count).astype(np.float32) if count else None


def apply_batched(chain: Sequence[Choice], images: Any, draws: Any) -> Any:
    """In TensorFlow's ops, from uint8 to uint8. Without draws, as for cached features, nothing changes."""
    for choice in () if draws is None else chain:
        batched = AUGMENTATIONS[choice.name].batched
        assert batched is not None
        images = batched(images, draws[:, _RELEASED_COLUMNS[choice.name]], **choice.settings)
    return images


def random_streams(name: str, seed: int, positions: np.ndarray) -> list[Any]:
    """One for each position. RandomState's distributions are frozen across NumPy releases; Generator's are not."""
    if columns := _RELEASED_COLUMNS.get(name):
        return list(map(_FixedDraws, uniform(seed, Purpose.AUGMENT, positions, columns.stop)[:, columns]))
    digests = (hashlib.sha256(f"{seed} {position} {name}".encode()).digest() for position in positions.tolist())
    return [np.random.RandomState(np.random.Philox(key=int.from_bytes(digest[:16]))) for digest in digests]


def check_augmentation(choice: Choice, shape: tuple[int, int]) -> None:
    """Try it on noise before training, twice for each stream: a resume is exact only if it has no other randomness."""
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for position in np.arange(_TRIALS)[:, None]:
        first, second = noise.copy(), noise.copy()
        for image in (first, second):
            _apply(choice.name, AUGMENTATIONS.bind(choice), image, *random_streams(choice.name, 0, position))
        if not np.array_equal(first, second):
            raise UserError(
                f"the augmentation {choice.name} gave two results for one sample, so a run could not resume exactly; "
                "draw every random number from its argument `random`"
            )


def _paint(place: np.ndarray, crop: np.ndarray, size: Sequence[int], interpolation: str) -> None:
    """Resize `crop` into the centre of `place`."""
    height, width = size
    if (height, width) != place.shape[:2]:
        place[:] = PADDING
        place = place[(place.shape[0] - height) // 2 :, (place.shape[1] - width) // 2 :][:height, :width]
    if interpolation != "bilinear":  # OpenCV's filters alias, and its bicubic has another kernel
        kernel = Image.Resampling.BICUBIC if interpolation == "bicubic" else Image.Resampling.BILINEAR
        place[:] = Image.fromarray(crop).resize((width, height), kernel)
    else:
        cv2.resize(crop, (width, height), place, interpolation=cv2.INTER_LINEAR)


def _apply(name: str, function: Callable[..., Any], image: np.ndarray, random: Any) -> None:
    try:
        result = function(image, random)
    except Exception as error:  # the draws are fixed, so a retry would fail alike
        raise UserError(f"the augmentation {name} fails with {describe_failure(error)}; mend it") from error
    if result is image:
        return
    if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (image.dtype, image.shape):
        found = f"{result.dtype} {list(result.shape)}" if isinstance(result, np.ndarray) else type(result).__name__
        raise UserError(f"the augmentation {name} returns {found}; return a NumPy array of uint8 {list(image.shape)}")
    image[:] = result


def _aligned_bytes(shape: tuple[int, ...]) -> np.ndarray:
    """TensorFlow takes such an array without a copy."""
    memory = np.empty(math.prod(shape) + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][: math.prod(shape)].reshape(shape)
