"""Draw each sample's crop, resize it and augment it, with its own random stream.

A mosaic is a sample that shows several pictures, and has the labels of all. A batch's rows are its samples' own
pictures, and then the further ones of each mosaic among them.

The host uses OpenCV, which works on bytes where TensorFlow's image ops go through floats.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from resnet.config.inputs import InputConfig
from resnet.config.model import SHRINK_RATIOS
from resnet.errors import UserError
from resnet.images.views import PADDING, fit_each
from resnet.inputs.sampling import Purpose, uniform
from resnet.parts.augmentations import AUGMENTATIONS
from resnet.parts.layers import Tensor
from resnet.parts.lazy import tf
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice

# The further pictures come from a stretch of the stream that no run reaches, so they follow the sampler too.
_FAR = 1 << 62
_LIKELY = 0.5
cv2.setNumThreads(0)  # Batches already run side by side, and its own pool would take every core of the node.
_ALIGNMENT = 64
# Released runs drew these from fixed columns of the crop's stream, and must resume with the same draws.
_RELEASED_COLUMNS = {"flips": slice(2, 5), "rotate": slice(5, 7), "color_jitter": slice(7, 12)}
_TRIALS = 16
ASPECT_RANGE = (0.75, 1.33)  # These multiply the aspect ratio of what the view shows.
_CROP_ATTEMPTS = 32
_FILTER_MARGIN = 2  # With it an antialiasing filter shapes the result, not the decoder's averaging.
_FIRST_ATTEMPT_COLUMN = 12  # The columns between the corner's and this belong to our augmentations.


class Layout(NamedTuple):
    """Each array has an entry for each picture of the batch."""

    positions: np.ndarray  # Its position in the stream chooses its record and its crop.
    samples: np.ndarray  # This sample shows it.
    tiles: np.ndarray  # Its place in that sample is given as top, left, bottom and right.

    @property
    def shapes(self) -> np.ndarray:
        return self.tiles[:, 2:] - self.tiles[:, :2]


def lay_out(config: InputConfig, positions: np.ndarray, shape: tuple[int, int]) -> Layout:
    samples, tiles = np.arange(len(positions)), np.tile((0, 0, *shape), (len(positions), 1))
    if not config.mosaic:
        return Layout(positions, samples, tiles)
    mosaics = np.flatnonzero(uniform(config.random_seed, Purpose.MOSAIC, positions, 1) < config.mosaic)
    tiles[mosaics], *further = config.tiles[shape]
    others = _FAR + len(further) * positions[mosaics, None] + np.arange(len(further))
    return Layout(
        np.append(positions, others),
        np.append(samples, mosaics.repeat(len(further))),
        np.concatenate([tiles, np.tile(further, (len(mosaics), 1))]),
    )


def unite(labels: np.ndarray, layout: Layout, count: int) -> np.ndarray:
    """Give each of `count` samples the highest confidence that any of its tiles has.

    A class that is unknown in one tile may be there, so it stays unknown unless another tile likely has it.
    """
    if len(labels) == count:
        return labels
    united, mosaics = labels[:count].copy(), np.unique(layout.samples[count:])
    tiles = np.concatenate([united[mosaics, None], labels[count:].reshape(len(mosaics), -1, labels.shape[1])], axis=1)
    highest, lowest = tiles.max(axis=1), tiles.min(axis=1)
    united[mosaics] = np.where((lowest < 0) & (highest < _LIKELY), lowest, highest)
    return united


class Crops(NamedTuple):
    """Each sample has a row. A crop is drawn before decoding, so that the decoder can skip the rest."""

    ratio: np.ndarray  # The picture is first made this many times smaller, which a JPEG decoder does for free.
    box: np.ndarray  # It has top, left, height and width, in pixels of that smaller picture.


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
    """Take the first attempt that fits, or else the whole picture, as Tencent's code does."""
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
    images[layout.samples[len(positions) :]] = PADDING  # A mosaic's tiles may leave gaps.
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
    """Draw for `apply_batched` the same numbers that the host would have used."""
    count = max((_RELEASED_COLUMNS[choice.name].stop for choice in config.batched), default=0)
    return uniform(config.random_seed, Purpose.AUGMENT, positions, count).astype(np.float32) if count else None


def apply_batched(chain: Sequence[Choice], images: Any, draws: Any) -> Any:
    """Augment a uint8 batch on the device. Without draws, as for cached features, nothing changes."""
    for choice in () if draws is None else chain:
        batched = AUGMENTATIONS[choice.name].batched
        assert batched is not None
        images = batched(images, draws[:, _RELEASED_COLUMNS[choice.name]], **choice.settings)
    return images


def mixup(images: Tensor, labels: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Blend each sample with its neighbour (Zhang et al., 2018). The pairs are the same on any number of ranks."""
    partners = np.arange(images.shape[0]) ^ 1
    other_images, other_labels = tf.gather(images, partners), tf.gather(labels, partners)
    unknown = tf.minimum(labels, other_labels) < 0
    mixed_labels = tf.where(unknown, -1.0, share * labels + (1 - share) * other_labels)
    return share * images + (1 - share) * other_images, mixed_labels


def mixup_lambda(alpha: float, seed: int, position: int) -> float:
    """Draw the share that each sample keeps in the step that starts at `position`."""
    words = [*divmod(seed, 1 << 32), *divmod(position, 1 << 32)]
    return float(np.random.RandomState(words).beta(alpha, alpha))


def random_streams(name: str, seed: int, positions: np.ndarray) -> list[Any]:
    """Make one for each position. RandomState's distributions are frozen across NumPy releases; Generator's are not."""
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
    if interpolation != "bilinear":  # OpenCV's filters alias, and its bicubic has another kernel.
        kernel = Image.Resampling.BICUBIC if interpolation == "bicubic" else Image.Resampling.BILINEAR
        place[:] = Image.fromarray(crop).resize((width, height), kernel)
    else:
        cv2.resize(crop, (width, height), place, interpolation=cv2.INTER_LINEAR)


def _apply(name: str, function: Callable[..., Any], image: np.ndarray, random: Any) -> None:
    try:
        result = function(image, random)
    except Exception as error:  # The draws are fixed, so a retry would fail alike.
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
