"""Read a batch's records, replace those that cannot be read, and keep the decoded pictures if all fit in memory."""

import errno
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from resnet.config.pictures import Rendering
from resnet.errors import UserError
from resnet.files import StorageError
from resnet.images import BadImage
from resnet.inputs import decoding
from resnet.inputs.decoding import Picture
from resnet.inputs.order import Purpose, uniform
from resnet.records import BadRecord, Dataset

Prepare = Callable[[bytes, Rendering], Picture]
_SUBSTITUTE_ATTEMPTS = 200
_SHARE_OF_MEMORY = 1 / 3
_BYTES_BETWEEN_CHECKS = 1 << 25
_ENTRY_BYTES = 1000  # Python's own objects take about this much.
_LOCKS = 251


class Labelled(NamedTuple):
    picture: Picture
    indices: np.ndarray  # These two are as in a Record.
    values: np.ndarray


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
    return Labelled(prepare(record.image, dataset.pending_rendering), record.indices, record.values)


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
            return read_picture(self._dataset, number, decoding.prepare)
        with self._locks[number % _LOCKS]:
            if not (found := self._records.get(number)):
                found = self._records[number] = read_picture(self._dataset, number, decoding.prepare)
                self._count(len(found.picture.data) + found.indices.nbytes + found.values.nbytes)
            return found

    def crop(self, number: int, picture: Picture, ratio: int, box: np.ndarray) -> np.ndarray:
        """Return the same pixels as `decoding.decode_box`."""
        if not (self.is_on and picture.is_jpeg):
            return decoding.decode_box(picture, ratio, box)
        with self._locks[number % _LOCKS]:
            if (whole := self._pixels.get((number, ratio))) is None:
                try:
                    whole = self._pixels[number, ratio] = decoding.decode_shrunk(picture, ratio)
                except tf.errors.InvalidArgumentError:  # The damage may lie outside the crop.
                    return decoding.decode_box(picture, ratio, box)
                self._count(whole.nbytes)
        return decoding.cut(whole, box)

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
