"""Where rank 0 puts results as they come: a stream, or a journal that becomes the output at the end."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from resnet.files import put_in_place
from resnet.inference import arrays
from resnet.inference.batches import Result
from resnet.inference.formats import ARRAYS
from resnet.inference.journal import Journal
from resnet.inference.outputs import is_stream, open_output, writing
from resnet.inference.unfinished import Unfinished

log = logging.getLogger(__name__)
_CURE = "make room or mend the storage, and run the same command to resume"


class Destination:
    """The methods are called in this order. This one keeps nothing, as on the other ranks than 0."""

    can_resume = False
    images = unreadable = 0

    def look_for(self, identity: str) -> bool:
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
            if is_stream(output):  # an array's header has the number of rows, so they must wait somewhere
                stream = stack.enter_context(open_output(output))
                place = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent)), path.name)
            unfinished = stack.enter_context(contextlib.closing(Unfinished(place)))
        with writing(path, _CURE):
            yield _File(path, kind, unfinished, stream)


class _Stream(Destination):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def add(self, result: Result) -> None:
        super().add(result)
        self._file.write(result.rows)
        self._file.flush()


class _File(Destination):
    can_resume = True

    def __init__(self, path: Path, kind: str, unfinished: Unfinished, stream: BinaryIO | None) -> None:
        self._path, self._kind, self._unfinished, self._stream = path, kind, unfinished, stream

    def look_for(self, identity: str) -> bool:
        return self._unfinished.look_for(identity)

    def follow(self, fingerprint: str) -> bool:
        return self._unfinished.follow(fingerprint)

    def start(self) -> None:
        self._journal = self._unfinished.open()
        self.images, self.unreadable = self._journal.images, self._journal.unreadable
        if self.images:
            log.info("Resuming after %d images, and %d unreadable", self.images, self.unreadable)

    def add(self, result: Result) -> None:
        super().add(result)
        self._journal.add(result)

    def finish(self) -> None:
        journal = self._journal
        if self._kind not in ARRAYS:
            put_in_place(journal.rows, self._path.resolve())
        else:
            self._write_arrays(journal)
        self._unfinished.clear(journal)

    def _write_arrays(self, journal: Journal) -> None:
        write = arrays.write_npy if self._kind == "npy" else arrays.write_npz
        # Both files are written before either is moved, so that a full disk cannot leave new names beside old rows.
        with contextlib.ExitStack() as stack:
            file = self._stream or stack.enter_context(_staged(self._path, journal))
            write(file, journal)
            file.flush()
            if self._kind == "npy":
                arrays.write_paths(stack.enter_context(_staged(self._path.with_suffix(".paths.txt"), journal)), journal)


@contextlib.contextmanager
def _staged(path: Path, journal: Journal) -> Iterator[BinaryIO]:
    """As `open_output`, but what a killed run leaves is in the journal's folder, and goes with that."""
    if is_stream(path) or path.resolve().parent != journal.folder.parents[1]:  # a link may lead to another disk
        with open_output(path) as file:
            yield file
        return
    with (journal.folder / f"new-{path.name}").open("wb") as file:
        yield file
        put_in_place(file, path.resolve())
