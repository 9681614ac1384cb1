"""Where rank 0 puts results as they come: a stream, or a journal that becomes the output at the end."""

import contextlib
import logging
import tempfile
import zipfile
from collections.abc import Callable, Iterator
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


class Destination:
    """The methods are called in this order. This one keeps nothing, as on the other ranks than 0."""

    can_resume = False
    images = unreadable = 0

    def look_for(self, identity: str, earlier_identity: Callable[[], str]) -> bool:
        return False

    def follow(self, fingerprint: str) -> bool:
        return False

    def start(self) -> None:
        pass

    def add(self, result: Result) -> None:
        self.images += len(result.names)
        self.unreadable += len(result.skipped)

    def finish(self) -> None:
        pass


@contextlib.contextmanager
def open_destination(output: str | None, kind: str) -> Iterator[Destination]:
    if is_stream(output) and kind not in ARRAYS:
        with open_output(output) as file:
            yield _Stream(file)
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
            yield _File(path, kind, journal, stream)


class _Stream(Destination):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, result: Result) -> None:
        super().add(result)
        self._file.write(result.rows)
        self._file.flush()


class _File(Destination):
    can_resume = True

    def __init__(self, path: Path, kind: str, journal: Journal, stream: BinaryIO | None) -> None:
        self._path, self._kind, self._journal, self._stream = path, kind, journal, stream

    def look_for(self, identity: str, earlier_identity: Callable[[], str]) -> bool:
        return self._journal.look_for(identity, earlier_identity)

    def follow(self, fingerprint: str) -> bool:
        return self._journal.follow(fingerprint)

    def start(self) -> None:
        self._journal.start()
        self.images, self.unreadable = self._journal.images, self._journal.unreadable
        if self.images:
            log.info("Resuming after %d images, and %d unreadable", self.images, self.unreadable)

    def add(self, result: Result) -> None:
        super().add(result)
        self._journal.add(result)

    def finish(self) -> None:
        """Write piece by piece, so that the results need not fit in memory."""
        # All files are written before any is moved, so that a full disk cannot leave new names beside old rows.
        with contextlib.ExitStack() as stack:
            file = self._stream or stack.enter_context(self._staged(self._path))
            self._write_npz(file) if self._kind == "npz" else self._write_rows(file)
            file.flush()
            if self._kind == "npy" and not self._stream:
                paths = stack.enter_context(self._staged(self._path.with_suffix(".paths.txt")))
                paths.writelines(encode(f"{one_line(name)}\n") for name in self._names())
        self._journal.clear()

    def _names(self) -> Iterator[str]:
        return (name for header, _ in self._journal.batches() for name in header.names)

    def _write_rows(self, file: IO[bytes]) -> None:
        if self._kind in ARRAYS:
            first = next(header for header, _ in self._journal.batches() if header.names)
            _write_array_header(file, "<f4", self.images, first.size // (4 * len(first.names)))
        for _, rows in self._journal.batches():
            file.write(rows)

    def _write_npz(self, file: BinaryIO) -> None:
        text = f"<U{max(map(len, self._names()))}"
        with zipfile.ZipFile(file, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as member:
                self._write_rows(member)
            with archive.open("paths.npy", "w", force_zip64=True) as member:
                _write_array_header(member, text, self.images)
                for header, _ in self._journal.batches():
                    member.write(np.array(header.names, text).tobytes())

    @contextlib.contextmanager
    def _staged(self, path: Path) -> Iterator[BinaryIO]:
        """Write in the journal's folder first, where the next run overwrites whatever a killed one left."""
        if is_stream(path) or path.resolve().parent != self._journal.folder.parent:  # A link may lead to another disk.
            with open_output(path) as file:
                yield file
            return
        staged = self._journal.folder / f"new-{path.name}"
        try:
            with staged.open("wb") as file:
                yield file
                put_in_place(file, path.resolve())
        finally:
            staged.unlink(missing_ok=True)


def _write_array_header(file: IO[bytes], dtype: str, *shape: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
