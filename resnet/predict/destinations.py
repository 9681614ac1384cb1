"""Where rank 0 puts results as they come: a stream, or a journal that becomes the output at the end."""

import contextlib
import logging
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from resnet.files import put_in_place
from resnet.inference.outputs import encode, is_stream, one_line, open_output, writing
from resnet.predict.batches import Result
from resnet.predict.formats import ARRAYS
from resnet.predict.journal import Journal

log = logging.getLogger(__name__)
_CURE = "make room or mend the storage, and run the same command to resume"


@dataclass
class Destination:
    """Results go to the `journal` if there is one, and else to the `stream`. The other ranks than 0 have neither."""

    kind: str = ""
    path: Path = Path()
    stream: BinaryIO | None = None
    journal: Journal | None = None
    images: int = 0
    unreadable: int = 0

    def start(self) -> None:
        if self.journal:
            self.journal.start()
            for header, _ in self.journal.batches():
                self.images += len(header.names)
                self.unreadable += header.unreadable
        if self.images:
            log.info("Resuming after %d images, and %d unreadable", self.images, self.unreadable)

    def add(self, result: Result) -> None:
        self.images += len(result.names)
        self.unreadable += len(result.skipped)
        if self.journal:
            self.journal.add(result)
        elif self.stream:
            self.stream.write(result.rows)
            self.stream.flush()

    def finish(self) -> None:
        """Write piece by piece, so that the results need not fit in memory."""
        if not (journal := self.journal):
            return
        # All files are written before any is moved, so that a full disk cannot leave new names beside old rows.
        with contextlib.ExitStack() as stack:
            file = self.stream or stack.enter_context(_staged(journal, self.path))
            self._write_npz(journal, file) if self.kind == "npz" else self._write_rows(journal, file)
            file.flush()
            if self.kind == "npy" and not self.stream:
                paths = stack.enter_context(_staged(journal, self.path.with_suffix(".paths.txt")))
                paths.writelines(encode(f"{one_line(name)}\n") for name in journal.names())
        journal.clear()

    def _write_rows(self, journal: Journal, file: IO[bytes]) -> None:
        if self.kind in ARRAYS:
            first = next(header for header, _ in journal.batches() if header.names)
            _write_array_header(file, "<f4", self.images, first.size // (4 * len(first.names)))
        for _, rows in journal.batches():
            file.write(rows)

    def _write_npz(self, journal: Journal, file: BinaryIO) -> None:
        text = f"<U{max(map(len, journal.names()))}"
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as member:
                self._write_rows(journal, member)
            with archive.open("paths.npy", "w", force_zip64=True) as member:
                _write_array_header(member, text, self.images)
                for header, _ in journal.batches():
                    member.write(np.array(header.names, text).tobytes())


@contextlib.contextmanager
def open_destination(output: str | None, kind: str) -> Iterator[Destination]:
    if is_stream(output) and kind not in ARRAYS:
        with open_output(output) as file:
            yield Destination(stream=file)
        return
    path = Path(str(output))
    with contextlib.ExitStack() as stack:
        with writing(path):
            place, stream = path.resolve(), None
            if is_stream(output):  # An array's header has the number of rows, so they must wait somewhere.
                stream = stack.enter_context(open_output(output))
                place = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), path.name)
            journal = stack.enter_context(contextlib.closing(Journal(place)))
        with writing(path, _CURE):
            yield Destination(kind, path, stream, journal)


def _write_array_header(file: IO[bytes], dtype: str, *shape: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


@contextlib.contextmanager
def _staged(journal: Journal, path: Path) -> Iterator[BinaryIO]:
    """Write in the journal's folder first, where the next run overwrites whatever a killed one left."""
    if is_stream(path) or path.resolve().parent != journal.folder.parent:  # A link may lead to another disk.
        with open_output(path) as file:
            yield file
        return
    staged = journal.folder / f"new-{path.name}"
    try:
        with staged.open("wb") as file:
            yield file
            put_in_place(file, path.resolve())
    finally:
        staged.unlink(missing_ok=True)
