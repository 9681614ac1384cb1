"""Scores kept in a temporary file, so that memory does not grow with the number of images."""

import contextlib
import tempfile
from collections.abc import Iterator

import numpy as np

from resnet.errors import UserError

BLOCK_SCORES = 1 << 24  # They take 64 MB.


@contextlib.contextmanager
def temporary_storage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot keep evaluation scores in a temporary file ({error.strerror}); "
            "set TMPDIR to a folder with room for 10 bytes for each image and class"
        ) from error


class ScoreSpool:
    """Takes scores image by image, and gives them back class by class, a block of images at a time."""

    def __init__(self, class_num: int) -> None:
        self._block = np.empty((max(1, BLOCK_SCORES // class_num), class_num), np.float32)
        self._filled = 0
        self._blocks_on_disk = 0
        self._file = tempfile.SpooledTemporaryFile(max_size=1)  # noqa: SIM115 (made on the first write)

    def append(self, scores: np.ndarray) -> None:
        while len(scores):
            count = min(len(scores), len(self._block) - self._filled)
            self._block[self._filled : self._filled + count] = scores[:count]
            self._filled += count
            scores = scores[count:]
            if self._filled == len(self._block):
                self._write_block()

    def drain(self) -> Iterator[np.ndarray]:
        """Yield arrays of [classes, images], each row in rising order, and free the file."""
        with self._file:
            if self._filled:
                yield _sorted_by_class(self._block[: self._filled])
            self._file.seek(0)
            for _ in range(self._blocks_on_disk):
                self._file.readinto(self._block.data)
                yield _sorted_by_class(self._block)

    def _write_block(self) -> None:
        with temporary_storage():
            self._file.rollover()
            self._file.write(self._block.data)
            self._file.flush()
        self._blocks_on_disk += 1
        self._filled = 0


def _sorted_by_class(block: np.ndarray) -> np.ndarray:
    by_class = np.empty(block.shape[::-1], np.float32)
    for start in range(0, len(block), 64):  # Strips stay in the cache, which a whole transpose does not.
        by_class[:, start : start + 64] = block[start : start + 64].T
    by_class.sort(axis=1)
    return by_class
