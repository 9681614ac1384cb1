"""Features from a journal as NumPy's files, written piece by piece so that they need not fit in memory."""

import shutil
import zipfile
from typing import IO, BinaryIO

import numpy as np

from resnet.inference.journal import Journal
from resnet.inference.outputs import encode, one_line

_COPY_BYTES = 1 << 24


def write_npy(file: IO[bytes], journal: Journal) -> None:
    _write_header(file, "<f4", journal.images, journal.rows_path.stat().st_size // (4 * journal.images))
    with journal.rows_path.open("rb") as rows:
        shutil.copyfileobj(rows, file, _COPY_BYTES)


def write_paths(file: BinaryIO, journal: Journal) -> None:
    file.writelines(encode(f"{one_line(name)}\n") for mark in journal.marks() for name in mark.names)


def write_npz(file: BinaryIO, journal: Journal) -> None:
    text = f"<U{max(len(name) for mark in journal.marks() for name in mark.names)}"
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("features.npy", "w", force_zip64=True) as member:
            write_npy(member, journal)
        with archive.open("paths.npy", "w", force_zip64=True) as member:
            _write_header(member, text, journal.images)
            for mark in journal.marks():
                member.write(np.array(mark.names, text).tobytes())


def _write_header(file: IO[bytes], dtype: str, *shape: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
