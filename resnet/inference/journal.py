"""The results of one run so far: a file of rows, and an index with a line for each batch.

Both only grow, and nothing is synced, so a run may die at any moment. A checksum tells how much reached the disk.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from resnet.inference.batches import Result

_ROWS, _INDEX = "rows", "index"
_COPY_BYTES = 1 << 24


class Mark(NamedTuple):
    """A line of the index."""

    fingerprint: str
    names: list[str]
    unreadable: int
    seconds: float  # since the batch before
    size: int  # of the rows
    checksum: int


class Journal:
    """It stands at the start until it `follow`s batches, and `open` goes on from where it stands."""

    rows: BinaryIO
    _index: BinaryIO

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.batches = self.images = self.unreadable = 0
        self._ends = {_ROWS: 0, _INDEX: 0}  # how far it stands in each file
        self._files = contextlib.ExitStack()
        self._saved = self._files.enter_context(contextlib.closing(self._whole_batches()))
        self._upcoming: tuple[Mark, int] | None = None

    @property
    def rows_path(self) -> Path:
        return self.folder / _ROWS

    def has_more(self) -> bool:
        self._upcoming = self._upcoming or next(self._saved, None)
        return self._upcoming is not None

    def follow(self, fingerprint: str) -> bool:
        """Step over the next batch, if it is saved whole and was made from the same images."""
        if not (self.has_more() and self._upcoming and self._upcoming[0].fingerprint == fingerprint):
            return False
        self._count(*self._upcoming)
        self._upcoming = None
        return True

    def branch(self, folder: Path) -> None:
        """Move to a copy of the batches that were followed, and leave the original whole."""
        folder.mkdir()
        for name, left in self._ends.items():
            with (self.folder / name).open("rb") as source, (folder / name).open("xb") as copy:
                while piece := source.read(min(left, _COPY_BYTES)):
                    left -= copy.write(piece)
        self.folder = folder

    def open(self) -> None:
        self._saved.close()
        folder = self.folder
        folder.mkdir(exist_ok=True)
        self.rows, self._index = (self._files.enter_context((folder / name).open("ab")) for name in self._ends)
        for name, end in self._ends.items():
            os.truncate(folder / name, end)
        self._last_added = time.monotonic()

    def add(self, result: Result) -> None:
        before, self._last_added = self._last_added, time.monotonic()
        about = result.fingerprint, result.names, len(result.skipped), round(self._last_added - before, 6)
        mark = Mark(*about, len(result.rows), zlib.crc32(result.rows))
        line = f"{json.dumps(mark)}\n".encode()
        for file, content in ((self.rows, result.rows), (self._index, line)):
            file.write(content)
            file.flush()
        self._count(mark, len(line))

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a write that failed has been reported
            self._files.close()

    def marks(self) -> Iterator[Mark]:
        return (mark for mark, _ in self._lines())

    def _count(self, mark: Mark, line_size: int) -> None:
        self.batches += 1
        self.images += len(mark.names)
        self.unreadable += mark.unreadable
        self._ends[_ROWS] += mark.size
        self._ends[_INDEX] += line_size

    def _lines(self) -> Iterator[tuple[Mark, int]]:
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError), (self.folder / _INDEX).open("rb") as index:
            for line in index:
                if line.endswith(b"\n"):
                    yield Mark(*json.loads(line)), len(line)

    def _whole_batches(self) -> Generator[tuple[Mark, int], None, None]:
        with contextlib.suppress(FileNotFoundError), self.rows_path.open("rb") as rows:
            for mark, line_size in self._lines():
                if zlib.crc32(rows.read(mark.size)) != mark.checksum:
                    return
                yield mark, line_size
