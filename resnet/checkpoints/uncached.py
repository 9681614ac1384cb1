"""Write much data past the page cache, which takes a third of the CPU time and evicts no records."""

import contextlib
import errno
import fcntl
import mmap
import os
from collections.abc import Iterable

BLOCK_BYTES = 8 << 20


def write(descriptor: int, pieces: Iterable[memoryview]) -> None:
    """Write to a new file. Direct writes need aligned memory and lengths, so the pieces go through one block."""
    memory = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # This is only a hint.
        memory.madvise(mmap.MADV_HUGEPAGE)
    with contextlib.suppress(OSError):  # Not every file system offers it.
        _set_direct(descriptor, True)
    block, filled = memoryview(memory), 0
    for piece in pieces:
        while piece:
            count = min(len(piece), BLOCK_BYTES - filled)
            block[filled : filled + count] = piece[:count]
            piece, filled = piece[count:], filled + count
            if filled == BLOCK_BYTES:
                _write_all(descriptor, block)
                filled = 0
    _set_direct(descriptor, False)
    _write_all(descriptor, block[:filled])


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except OSError as error:
            # A file system may refuse only now, and a short write leaves the rest unaligned.
            if error.errno != errno.EINVAL or not _is_direct(descriptor):
                raise
            _set_direct(descriptor, False)
    if not _is_direct(descriptor):
        with contextlib.suppress(OSError):  # This is only a hint.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _is_direct(descriptor: int) -> bool:
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def _set_direct(descriptor: int, wanted: bool) -> None:
    if wanted != _is_direct(descriptor):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) ^ os.O_DIRECT)
