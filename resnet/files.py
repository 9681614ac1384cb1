"""Writing files so that a crash leaves the old one or the new one, never a part."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"
_CACHED_BYTES = 32 << 20


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden file that takes the place of `path` once it is wholly on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_through(file: BinaryIO, pieces: Iterable[memoryview]) -> None:
    """Write much data while letting the page cache drop it, which costs less CPU time and evicts no records."""
    cached = 0
    for piece in pieces:
        cached += file.write(piece)
        if cached >= _CACHED_BYTES:
            cached = 0
            with contextlib.suppress(OSError):  # only a hint
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sync_folder(folder: Path) -> None:
    # Some network file systems refuse to sync a folder; the rename has happened all the same.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
