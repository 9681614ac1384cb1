"""The TFRecord container: each record is a length, its checksum, the payload, and its checksum."""

import array
import os
import shlex
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import google_crc32c
import numpy as np

from resnet.errors import UserError

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size
MAX_PAYLOAD = 1 << 29  # This holds the raw pixels of the largest image that is decoded.
_FOOTER_AND_HEADER = struct.Struct("<IQI")
_BASE = 0x9E3779B97F4A7C15


class BadRecord(Exception):
    """One record that cannot be used. The message is the reason."""


class Scan(NamedTuple):
    lengths: np.ndarray  # Each record's payload has this many bytes, as uint32.
    digest: int


def checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return b"".join((length, FOOTER.pack(checksum(length)), payload, FOOTER.pack(checksum(payload))))


def unframe(framed: bytes, offset: int) -> bytes:
    """Return the payload of the record that was read at `offset`."""
    if not is_header(framed) or HEADER.unpack_from(framed)[0] != len(framed) - OVERHEAD:
        raise BadRecord(f"damaged or cut record at byte offset {offset}")
    payload = framed[HEADER.size : -FOOTER.size]
    if checksum(payload) != FOOTER.unpack(framed[-FOOTER.size :])[0]:
        raise BadRecord(f"checksum mismatch in the record at byte offset {offset}")
    return payload


def too_large(length: int) -> str:
    return f"a record that claims {length:,} bytes, over the limit of {MAX_PAYLOAD >> 20} MiB"


def is_header(start: bytes) -> bool:
    return len(start) >= HEADER.size and checksum(start[:8]) == HEADER.unpack_from(start)[1]


def is_compressed(start: bytes) -> bool:
    """Whether a file's first bytes are those of a TFRecord file under GZIP or ZLIB."""
    try:
        return not is_header(start) and is_header(zlib.decompressobj(wbits=47).decompress(start, HEADER.size))
    except zlib.error:
        return False


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def scan(path: Path) -> Scan:
    """Walk a file's framing with one small read a record. Payloads are checked when they are read."""
    lengths, checksums = array.array("I"), array.array("I")
    with path.open("rb", buffering=0) as file:
        descriptor, size = file.fileno(), os.fstat(file.fileno()).st_size
        offset, window = 0, bytes(FOOTER.size) + file.read(HEADER.size)
        while offset < size:
            if len(window) < OVERHEAD:
                raise _broken(path, "is cut short", len(lengths), offset)
            _, length, expected = _FOOTER_AND_HEADER.unpack(window)
            if checksum(window[4:12]) != expected:
                raise _broken(path, "is corrupt", len(lengths), offset)
            if length > MAX_PAYLOAD:
                raise _broken(path, f"holds {too_large(length)}", len(lengths), offset)
            if offset + length + OVERHEAD > size:
                raise _broken(path, f"is cut short at {size} bytes", len(lengths), offset)
            offset += length + OVERHEAD
            window = os.pread(descriptor, OVERHEAD, offset - FOOTER.size)
            lengths.append(length)
            checksums.append(FOOTER.unpack_from(window)[0])
    return Scan(np.array(lengths, np.uint32), digest(lengths, checksums))


def _broken(path: Path, fault: str, record: int, offset: int) -> UserError:
    if offset == 0 and is_compressed(first_bytes(path)):
        folder = path.parent.absolute()
        folder = folder.parent if folder.name in ("train", "val", "validation") else folder
        command = shlex.join(["resnet", "data", "convert", str(folder), f"--output={folder}-plain"])
        return UserError(f"{path} is compressed, so its records cannot be read in any order; run: {command}")
    return UserError(f"{path} {fault}, in record {record} at byte offset {offset}; copy or build it again")


def digest(lengths: Sequence[int], checksums: Sequence[int]) -> int:
    """Hash records in order. It is a polynomial, so that `join_digests` is blind to where files end."""
    terms = np.array(lengths, np.uint64) << np.uint64(32) | np.array(checksums, np.uint64)
    terms *= np.uint64(_BASE)
    terms ^= terms >> np.uint64(29)
    return int((terms * np.cumprod(np.full(len(terms), _BASE, np.uint64))).sum())


def join_digests(counts_and_digests: Iterable[tuple[int, int]]) -> int:
    total = before = 0
    for count, part in counts_and_digests:
        total += part * pow(_BASE, before, 2**64)
        before += count
    return total % 2**64
