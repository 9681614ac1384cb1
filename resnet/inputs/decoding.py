"""From a record to its pixels.

TensorFlow decodes plain JPEGs, and `resnet.images` decodes all else. A record that cannot be read is skipped or
replaced. The decoded pictures are kept if all of them fit in memory.
"""

import errno
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import tensorflow as tf

from resnet import images
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.errors import UserError
from resnet.files import StorageError
from resnet.images import BadImage
from resnet.images.faults import OnAmbiguity
from resnet.inputs.sampling import Purpose, uniform
from resnet.records import BadRecord, Dataset

_END_OF_JPEG = b"\xff\xd9"
_SUBSTITUTE_ATTEMPTS = 200
_SHARE_OF_MEMORY = 1 / 3
_BYTES_BETWEEN_CHECKS = 1 << 25
_ENTRY_BYTES = 1000  # Python's own objects take about this much.
_LOCKS = 251


class Picture(NamedTuple):
    """It holds a JPEG that TensorFlow can decode, or raw RGB bytes."""

    data: bytes
    size: tuple[int, int]
    is_jpeg: bool


def prepare(data: bytes, conversion: RgbConversion = AS_FILES_SAY) -> Picture:
    """Read only the header of a plain JPEG, or raise BadImage."""
    size = _plain_size(data, conversion)
    # Decoding a crop would miss that a file is cut below it.
    return Picture(data, size, True) if size and data.endswith(_END_OF_JPEG) else prepare_verified(data, conversion)


def prepare_verified(data: bytes, conversion: RgbConversion = AS_FILES_SAY) -> Picture:
    """This is like `prepare`, but the result is sure to decode."""
    size = _plain_size(data, conversion)
    is_sound = size and _try_tensorflow(data) is not None
    return Picture(data, size, True) if size and is_sound else _raw(images.decode(data, conversion))


def decode_image(
    data: bytes, conversion: RgbConversion = AS_FILES_SAY, on_ambiguity: OnAmbiguity | None = None
) -> np.ndarray:
    """Decode the whole picture as training does, or raise BadImage."""
    pixels = _try_tensorflow(data) if _plain_size(data, conversion) else None
    return images.decode(data, conversion, on_ambiguity) if pixels is None else pixels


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


def _plain_size(data: bytes, conversion: RgbConversion) -> tuple[int, int] | None:
    return None if conversion.changes_jpegs else images.plain_jpeg_size(data)


def _raw(pixels: np.ndarray) -> Picture:
    return Picture(pixels.tobytes(), (pixels.shape[0], pixels.shape[1]), False)


def _from_raw(data: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.io.decode_raw(data, tf.uint8), [size[0], size[1], 3])


def _decode_jpeg(data: tf.Tensor | np.ndarray) -> tf.Tensor:
    return tf.io.decode_jpeg(data, channels=3, acceptable_fraction=1.0, dct_method="INTEGER_ACCURATE")


def _try_tensorflow(data: bytes) -> np.ndarray | None:
    try:
        return _pixels_of(_decode_jpeg(np.array(data, object)))  # `decode_box` says why it is an array.
    except tf.errors.InvalidArgumentError:
        return None


class Labelled(NamedTuple):
    picture: Picture
    indices: np.ndarray  # These two are as in a Record.
    values: np.ndarray


Prepare = Callable[[bytes, RgbConversion], Picture]
Read = Callable[[int], Labelled]


@dataclass(frozen=True)
class Samples:
    pictures: list[Picture]
    sizes: np.ndarray
    labels: np.ndarray
    records: np.ndarray
    bad: dict[int, str]


def read_picture(dataset: Dataset, number: int, prepare: Prepare) -> Labelled:
    record = dataset.read(number)
    return Labelled(prepare(record.image, dataset.pending_conversion), record.indices, record.values)


class _Collector:
    def __init__(self, dataset: Dataset, read: Read) -> None:
        self._dataset = dataset
        self._read = read
        self._rows: list[tuple[int, Labelled]] = []
        self.bad: dict[int, str] = {}

    def add(self, number: int) -> bool:
        if number in self.bad:
            return False
        try:
            self._rows.append((number, self._read(number)))
        except (BadRecord, BadImage) as error:
            self.bad[number] = str(error)
            return False
        except StorageError as error:  # The loop saves before it raises an OSError.
            raise OSError(errno.EIO, str(error)) from error
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} at {self._dataset.locate(number)}") from error
        return True

    def samples(self) -> Samples:
        labels = np.zeros((len(self._rows), self._dataset.class_num), np.float32)
        for row, (_, each) in zip(labels, self._rows, strict=True):
            row[each.indices] = each.values
        pictures = [each.picture for _, each in self._rows]
        return Samples(
            pictures=pictures,
            sizes=np.array([picture.size for picture in pictures], np.int32).reshape(-1, 2),
            labels=labels,
            records=np.array([number for number, _ in self._rows], np.int64),
            bad=self.bad,
        )


def read_or_skip(dataset: Dataset, numbers: Iterable[int], read: Read) -> Samples:
    collector = _Collector(dataset, read)
    for number in numbers:
        collector.add(number)
    return collector.samples()


def read_or_substitute(dataset: Dataset, positions: np.ndarray, numbers: np.ndarray, seed: int, read: Read) -> Samples:
    """Read one sample for each position, so that every rank keeps a full batch."""
    collector = _Collector(dataset, read)
    for position, number in zip(positions, numbers.tolist(), strict=True):
        if collector.add(number):
            continue
        draws = uniform(seed, Purpose.SUBSTITUTE, position[None], _SUBSTITUTE_ATTEMPTS)[0]
        if not any(collector.add(int(draw * len(dataset))) for draw in draws):
            raise UserError(
                f"{dataset.locate(number)}: {collector.bad[number]}; nor could any of {_SUBSTITUTE_ATTEMPTS} "
                "other picks be read; find the cause with `resnet data verify`"
            )
    return collector.samples()


class PictureCache:
    """Any thread may use it. Once the whole set turns out not to fit, it lets go of everything."""

    def __init__(self, dataset: Dataset, spare_memory: Callable[[], float]) -> None:
        self._dataset, self._spare_memory = dataset, spare_memory
        self._records: dict[int, Labelled] = {}
        self._pixels: dict[tuple[int, int], np.ndarray] = {}  # Decoded JPEGs are kept by record and shrink ratio.
        self._locks = [threading.Lock() for _ in range(_LOCKS)]  # With these, two threads never do the same work.
        self._counting = threading.Lock()
        self._bytes, self._checked_at = 0, 0
        self.is_on = spare_memory() > 0

    def read(self, number: int) -> Labelled:
        if not self.is_on:
            return read_picture(self._dataset, number, prepare)
        with self._locks[number % _LOCKS]:
            if not (found := self._records.get(number)):
                found = self._records[number] = read_picture(self._dataset, number, prepare)
                self._count(len(found.picture.data) + found.indices.nbytes + found.values.nbytes)
            return found

    def crop(self, number: int, picture: Picture, ratio: int, box: np.ndarray) -> np.ndarray:
        """Return the same pixels as `decode_box`."""
        if not (self.is_on and picture.is_jpeg):
            return decode_box(picture, ratio, box)
        with self._locks[number % _LOCKS]:
            if (whole := self._pixels.get((number, ratio))) is None:
                try:
                    whole = self._pixels[number, ratio] = decode_shrunk(picture, ratio)
                except tf.errors.InvalidArgumentError:  # The damage may lie outside the crop.
                    return decode_box(picture, ratio, box)
                self._count(whole.nbytes)
        return cut(whole, box)

    def _count(self, size: int) -> None:
        with self._counting:
            self._bytes += size + _ENTRY_BYTES
            if self.is_on and self._bytes > self._checked_at + _BYTES_BETWEEN_CHECKS:
                # Memory is asked for again and again, since the first steps take much of it.
                self._checked_at, needed = self._bytes, self._bytes / len(self._records) * len(self._dataset)
                self.is_on = needed <= _SHARE_OF_MEMORY * (self._spare_memory() + self._bytes)
            if not self.is_on:
                self._records.clear()
                self._pixels.clear()
