"""Decode an image file's bytes, with TensorFlow for plain JPEGs and with `resnet.images` for all else."""

from typing import NamedTuple

import cv2
import numpy as np
import tensorflow as tf

from resnet import images
from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.images.faults import OnDoubt

_END_OF_JPEG = b"\xff\xd9"


class Picture(NamedTuple):
    """It holds a JPEG that TensorFlow can decode, or raw RGB bytes."""

    data: bytes
    size: tuple[int, int]
    is_jpeg: bool


def prepare(data: bytes, rendering: Rendering = AS_FILES_SAY) -> Picture:
    """Read only the header of a plain JPEG, or raise BadImage."""
    size = _plain_size(data, rendering)
    # Decoding a crop would miss that a file is cut below it.
    return Picture(data, size, True) if size and data.endswith(_END_OF_JPEG) else prepare_verified(data, rendering)


def prepare_verified(data: bytes, rendering: Rendering = AS_FILES_SAY) -> Picture:
    """This is like `prepare`, but the result is sure to decode."""
    size = _plain_size(data, rendering)
    is_sound = size and _try_tensorflow(data) is not None
    return Picture(data, size, True) if size and is_sound else _raw(images.decode(data, rendering))


def decode_image(data: bytes, rendering: Rendering = AS_FILES_SAY, on_doubt: OnDoubt | None = None) -> np.ndarray:
    """Decode the whole picture as training does, or raise BadImage."""
    pixels = _try_tensorflow(data) if _plain_size(data, rendering) else None
    return images.decode(data, rendering, on_doubt) if pixels is None else pixels


def decode_whole(data: tf.Tensor, size: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    return tf.cond(is_jpeg, lambda: _decode_jpeg(data), lambda: _from_raw(data, size))


def decode_box(picture: Picture, ratio: int, box: np.ndarray) -> np.ndarray:
    """`box` is the top, left, height and width of a part of the picture made `ratio` times smaller."""
    if picture.is_jpeg:
        # TensorFlow's quick way to call an op takes no bytes, nor the integer that is this fraction's default.
        data = np.array(picture.data, object)
        return _pixels_of(tf.io.decode_and_crop_jpeg(data, box, 3, ratio, False, acceptable_fraction=1.0))
    crop = cut(np.frombuffer(picture.data, np.uint8).reshape(*picture.size, 3), box * ratio)
    return cv2.resize(crop, (box[3], box[2]), interpolation=cv2.INTER_AREA) if ratio > 1 else crop


def decode_shrunk(picture: Picture, ratio: int) -> np.ndarray:
    """Decode a whole JPEG. If the file is sound, `cut` takes from it the very pixels that `decode_box` gives."""
    return _pixels_of(tf.io.decode_jpeg(picture.data, 3, ratio, fancy_upscaling=False))


def cut(pixels: np.ndarray, box: np.ndarray) -> np.ndarray:
    top, left, height, width = box.tolist()
    return pixels[top : top + height, left : left + width]


def _pixels_of(tensor: tf.Tensor) -> np.ndarray:
    """This avoids the copy that `numpy()` makes, during which no other thread could run Python."""
    return np.asarray(memoryview(tensor))


def _plain_size(data: bytes, rendering: Rendering) -> tuple[int, int] | None:
    return None if rendering.changes_jpegs else images.plain_jpeg_size(data)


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
