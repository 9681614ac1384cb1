"""From an image file's bytes to pixels: TensorFlow for plain JPEGs, `resnet.images` for all else."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import tensorflow as tf

from resnet import images
from resnet.config.model import SHRINK_RATIOS
from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.images.faults import OnDoubt

_END_OF_JPEG = b"\xff\xd9"
_RAW_DECODER = len(SHRINK_RATIOS)


class Picture(NamedTuple):
    """A JPEG that TensorFlow can decode, or raw RGB bytes."""

    data: bytes
    size: tuple[int, int]
    is_jpeg: bool


def prepare(data: bytes, rendering: Rendering = AS_FILES_SAY) -> Picture:
    """Read only the header of a plain JPEG. Raises BadImage."""
    size = _plain_size(data, rendering)
    # Decoding a crop would miss that a file is cut below it.
    return Picture(data, size, True) if size and data.endswith(_END_OF_JPEG) else prepare_verified(data, rendering)


def prepare_verified(data: bytes, rendering: Rendering = AS_FILES_SAY) -> Picture:
    """As `prepare`, but the result is sure to decode."""
    size = _plain_size(data, rendering)
    is_sound = size and _try_tensorflow(data) is not None
    return Picture(data, size, True) if size and is_sound else _raw(images.decode(data, rendering))


def decode_image(data: bytes, rendering: Rendering = AS_FILES_SAY, on_doubt: OnDoubt | None = None) -> np.ndarray:
    """The whole picture as training reads it. Raises BadImage."""
    pixels = _try_tensorflow(data) if _plain_size(data, rendering) else None
    return images.decode(data, rendering, on_doubt) if pixels is None else pixels


def decode_whole(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    return tf.cond(is_jpeg, lambda: _decode_jpeg(data), lambda: _from_raw(data, size))


def choose_decoders(pictures: Sequence[Picture], ratios: np.ndarray, boxes: np.ndarray, count: int) -> list[np.ndarray]:
    """The arguments of `decode_boxes`, with empty rows up to `count`.

    A box is a part of the picture made `ratio` times smaller.
    """
    rows = zip(pictures, ratios, boxes, strict=True)
    data = [picture.data if picture.is_jpeg else _cut_raw(picture, ratio, box) for picture, ratio, box in rows]
    decoders = np.where([picture.is_jpeg for picture in pictures], np.searchsorted(SHRINK_RATIOS, ratios), _RAW_DECODER)
    empty = count - len(pictures)
    return [
        np.array(data + [b""] * empty, object),
        np.append(decoders, [_RAW_DECODER] * empty).astype(np.int32),
        np.concatenate([boxes, np.zeros((empty, 4), np.int32)]),
    ]


def decode_boxes(data: tf.Tensor, decoders: tf.Tensor, boxes: tf.Tensor, count: int) -> list[tf.Tensor]:
    """The bytes of each crop."""

    def add(row: tf.Tensor, crops: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        one, box = tf.gather(data, row), tf.gather(boxes, row)

        def from_jpeg(ratio: int) -> tf.Tensor:
            return tf.reshape(tf.io.decode_and_crop_jpeg(one, box, 3, ratio, fancy_upscaling=False), [-1])

        branches = [*(partial(from_jpeg, ratio) for ratio in SHRINK_RATIOS), partial(tf.io.decode_raw, one, tf.uint8)]
        return row + 1, crops.write(row, tf.switch_case(tf.gather(decoders, row), branches))

    empty = tf.TensorArray(tf.uint8, count, infer_shape=False, element_shape=[None])
    _, crops = tf.while_loop(lambda row, _: row < count, add, [0, empty], parallel_iterations=1)
    return [crops.read(row) for row in range(count)]


def _plain_size(data: bytes, rendering: Rendering) -> tuple[int, int] | None:
    return None if rendering.changes_jpegs else images.plain_jpeg_size(data)


def _raw(pixels: np.ndarray) -> Picture:
    return Picture(pixels.tobytes(), (pixels.shape[0], pixels.shape[1]), False)


def _cut_raw(picture: Picture, ratio: int, box: np.ndarray) -> bytes:
    top, left, height, width = box * ratio
    crop = np.frombuffer(picture.data, np.uint8).reshape(*picture.size, 3)[top : top + height, left : left + width]
    return bytes(cv2.resize(crop, (width // ratio, height // ratio), interpolation=cv2.INTER_AREA))


def _from_raw(data: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(data, tf.uint8), [size[0], size[1], 3])


def _decode_jpeg(data: tf.Tensor | bytes) -> tf.Tensor:
    return tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")


def _try_tensorflow(data: bytes) -> np.ndarray | None:
    try:
        return _decode_jpeg(data).numpy()
    except tf.errors.InvalidArgumentError:
        return None
