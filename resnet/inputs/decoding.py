"""From an image file's bytes to pixels: TensorFlow for plain JPEGs, Pillow for all else."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from resnet import images
from resnet.config.model import SHRINK_RATIOS

_END_OF_JPEG = b"\xff\xd9"


class Picture(NamedTuple):
    """What enters the graph: a JPEG that TensorFlow can decode, or raw RGB bytes."""

    data: bytes
    size: tuple[int, int]
    is_jpeg: bool


def prepare(data: bytes) -> Picture:
    """Read only the header of a plain JPEG. Raises BadImage."""
    size = images.plain_jpeg_size(data)
    # Decoding a crop would miss that a file is cut below it.
    return Picture(data, size, True) if size and data.endswith(_END_OF_JPEG) else prepare_with_care(data)


def prepare_with_care(data: bytes) -> Picture:
    """As `prepare`, but the result is sure to decode."""
    size = images.plain_jpeg_size(data)
    return Picture(data, size, True) if size and _try_tensorflow(data) is not None else _raw(images.decode(data))


def decode_image(data: bytes) -> np.ndarray:
    """The whole picture as training reads it. Raises BadImage."""
    pixels = _try_tensorflow(data) if images.plain_jpeg_size(data) else None
    return images.decode(data) if pixels is None else pixels


def decode_whole(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    return tf.cond(is_jpeg, lambda: _decode_jpeg(data), lambda: _from_raw(data, size))


def decode_box(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor, ratio: tf.Tensor, box: tf.Tensor) -> tf.Tensor:
    """Decode only `box` of the picture made `ratio` times smaller."""

    def from_jpeg(ratio: int) -> tf.Tensor:
        return tf.io.decode_and_crop_jpeg(data, box, channels=3, ratio=ratio, fancy_upscaling=False)

    def from_raw() -> tf.Tensor:
        return tf.cast(_shrunk(_from_raw(data, size), box[:2] * ratio, box[2:], ratio) + 0.5, tf.uint8)

    branches = [*(lambda ratio=ratio: from_jpeg(ratio) for ratio in SHRINK_RATIOS), from_raw]
    chosen = tf.where(is_jpeg, tf.argmax(tf.equal(ratio, SHRINK_RATIOS), output_type=tf.int32), len(SHRINK_RATIOS))
    return tf.switch_case(chosen, branches)


def central_view(image: tf.Tensor, size: int, crop: float) -> tf.Tensor:
    """The centre that is `crop` of the short side, resized to `size`, as uint8.

    It is smoothed as in training: a network that learnt on averaged pixels does worse on aliased ones.
    """
    shape = tf.shape(image)[:2]
    # Cutting before resizing keeps a picture of one pixel by a million cheap.
    side = tf.maximum(1, tf.cast(tf.round(tf.cast(tf.reduce_min(shape), tf.float32) * crop), tf.int32))
    ratios = tf.constant(SHRINK_RATIOS)
    ratio = tf.reduce_max(tf.where(ratios * size <= side, ratios, 1))
    blocks = side // ratio
    centre = _shrunk(image, (shape - blocks * ratio) // 2, tf.stack([blocks, blocks]), ratio)
    return tf.ensure_shape(tf.cast(tf.image.resize(centre, [size, size]) + 0.5, tf.uint8), [size, size, 3])


def _shrunk(image: tf.Tensor, corner: tf.Tensor, blocks: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    """The means of `blocks` rows and columns of squares of `ratio` pixels, from `corner` on."""
    end = corner + blocks * ratio
    part = image[corner[0] : end[0], corner[1] : end[1]]
    return tf.cond(ratio > 1, lambda: tf.image.resize(part, blocks, "area"), lambda: tf.cast(part, tf.float32))


def _raw(pixels: np.ndarray) -> Picture:
    return Picture(pixels.tobytes(), (pixels.shape[0], pixels.shape[1]), False)


def _from_raw(data: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(data, tf.uint8), [size[0], size[1], 3])


def _decode_jpeg(data: tf.Tensor | bytes) -> tf.Tensor:
    return tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")


def _try_tensorflow(data: bytes) -> np.ndarray | None:
    try:
        return _decode_jpeg(data).numpy()
    except tf.errors.InvalidArgumentError:
        return None
