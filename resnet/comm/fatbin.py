"""Read which GPU architectures a shared library has code for, from the headers in its .nv_fatbin section."""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_MAGIC = 0xBA55ED50
_PTX, _SASS = 1, 2


class Code(NamedTuple):
    is_ptx: bool
    architecture: int  # This is ten times the compute capability, so 60 for a P100.

    def runs_on(self, card: int) -> bool:
        """The driver compiles PTX for any later card. SASS, which is machine code, serves one major version."""
        return self.architecture <= card and (self.is_ptx or self.architecture // 10 == card // 10)

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}"


def lacks(library: Path, card: int) -> bool:
    """Return whether the library has GPU code, but none for this card. The first match ends the reading."""
    has_code = False
    for code in codes(library):
        if code.runs_on(card):
            return False
        has_code = True
    return has_code


def describe(found: Iterable[Code]) -> str:
    return " ".join(map(str, sorted(set(found))))


def codes(library: Path) -> Iterator[Code]:
    """Yield nothing for a file that is not laid out as expected, since a new format must not stop a job."""
    try:
        with library.open("rb") as file:
            yield from _walk(file, *_find_section(file, b".nv_fatbin"))
    except (OSError, OverflowError, IndexError, struct.error):
        return


def _read(file: BinaryIO, offset: int, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, os.pread(file.fileno(), struct.calcsize(layout), offset))


def _find_section(file: BinaryIO, wanted: bytes) -> tuple[int, int]:
    """Return the start and end of a section of a 64-bit, little-endian ELF file."""
    if os.pread(file.fileno(), 6, 0) != b"\x7fELF\x02\x01":
        return 0, 0
    table, header_size, count, names_index = _read(file, 0x28, "<Q10xHHH")
    sections = [_read(file, table + index * header_size, "<I20xQQ") for index in range(count)]
    names = sections[names_index][1]
    for name, start, size in sections:
        if os.pread(file.fileno(), len(wanted) + 1, names + name) == wanted + b"\0":
            return start, start + size
    return 0, 0


def _walk(file: BinaryIO, position: int, end: int) -> Iterator[Code]:
    """The section has a container for each source file, and a container has an entry for each architecture."""
    while position < end:
        magic, header_size, size = _read(file, position, "<I2xHQ")
        if magic != _MAGIC or not header_size:
            return
        entry, position = position + header_size, position + header_size + size
        while entry < position:
            kind, header_size, size, architecture = _read(file, entry, "<H2xIQ12xI")
            if not header_size:
                return
            if kind in (_PTX, _SASS):
                yield Code(kind == _PTX, architecture)
            entry += header_size + size
