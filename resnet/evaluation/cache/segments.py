"""A folder of segments: files of many entries, each written once and never changed, so no job needs a lock.

A segment holds the first 8 bytes of each entry's key, as its index, and then each entry as key, value and CRC-32C.
Its name gives its backbone's key and the number of entries. Its time of change is that of its last use.
"""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import google_crc32c
import numpy as np

from resnet.files import PARTIAL_SUFFIX, atomic_writer

_NAME = re.compile(r"(?P<backbone>[0-9a-f]{32})-[0-9a-f]{16}-(?P<count>[0-9]{1,7})\.features")
_OURS = re.compile(rf"{_NAME.pattern}|\.[0-9a-f-]+\.features\.[0-9a-f]+{re.escape(PARTIAL_SUFFIX)}")
_PREFIX, _CHECKSUM = np.dtype("<u8"), 4
_MOST_FILES = 4096  # Home folders have quotas of files too.
_SHARE_OF_DISK = 0.25
_ABANDONED_SECONDS = 24 * 3600


class Segments:
    """One backbone's entries in a folder. Whatever cannot be read, or is not sound, counts as absent."""

    def __init__(self, folder: Path, backbone: str, value_bytes: int) -> None:
        self.folder, self._backbone, self._value_bytes = folder, backbone, value_bytes
        self.used: set[str] = set()  # These files were read or written here.
        self._files: dict[str, np.ndarray] = {}  # Each has its index.
        self._prefixes, self._places, self._firsts = np.empty(0, _PREFIX), np.empty(0, int), np.zeros(1, int)

    def __len__(self) -> int:
        self._refresh()
        return len(self._prefixes)

    def lists(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return which keys are in an index. Their entries are neither read nor marked as used."""
        starts, stops = self._spans(keys)
        return stops > starts

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yield the keys that have a sound entry, each with its value."""
        starts, stops = self._spans(keys)
        wanted: dict[int, list[tuple[int, bytes]]] = {}
        for key, start, stop in zip(keys, starts.tolist(), stops.tolist(), strict=True):
            for place in self._places[start:stop].tolist():  # An entry that was damaged has a second copy.
                file = int(self._firsts.searchsorted(place, "right")) - 1
                wanted.setdefault(file, []).append((place - int(self._firsts[file]), key))
        names, found = list(self._files), set()
        for file, rows in wanted.items():
            for key, value in self._read_rows(names[file], sorted(row for row in rows if row[1] not in found)):
                found.add(key)
                yield key, value

    def write(self, entries: Mapping[bytes, bytes]) -> None:
        """Raises OSError."""
        name = f"{self._backbone}-{uuid.uuid4().hex[:16]}-{len(entries)}.features"
        with atomic_writer(self.folder / name) as file:
            file.write(_prefixes_of(list(entries)).tobytes())
            file.writelines(key + value + self._checksum(key + value) for key, value in entries.items())
        self.used.add(name)

    def size_of(self, entries: Mapping[bytes, bytes]) -> int:
        return sum(_PREFIX.itemsize + len(key) + self._value_bytes + _CHECKSUM for key in entries)

    def _checksum(self, entry: bytes) -> bytes:
        """It covers the backbone's key too, so a file under a wrong name gives nothing."""
        return int(google_crc32c.value(self._backbone.encode() + entry)).to_bytes(_CHECKSUM, "little")

    def _read_rows(self, name: str, rows: Sequence[tuple[int, bytes]]) -> Iterator[tuple[bytes, bytes]]:
        # The file is not mapped into memory, where its removal by another host would be a SIGBUS.
        with contextlib.suppress(OSError), (self.folder / name).open("rb", buffering=0) as file:
            for row, key in rows:
                size = len(key) + self._value_bytes + _CHECKSUM
                stored = os.pread(file.fileno(), size, self._files[name].nbytes + row * size)
                entry, checksum = stored[:-_CHECKSUM], stored[-_CHECKSUM:]
                if len(stored) == size and entry.startswith(key) and checksum == self._checksum(entry):
                    self._mark_used(name)
                    yield key, entry[len(key) :]

    def _mark_used(self, name: str) -> None:
        if name not in self.used:
            self.used.add(name)
            with contextlib.suppress(OSError):  # A folder that is read-only still serves.
                os.utime(self.folder / name)

    def _spans(self, keys: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        self._refresh()
        prefixes = _prefixes_of(keys)
        return self._prefixes.searchsorted(prefixes), self._prefixes.searchsorted(prefixes, "right")

    def _refresh(self) -> None:
        """Other jobs add and remove files at any time."""
        files = {}
        for each in _listing(self.folder):
            if each.name in self._files:
                files[each.name] = self._files[each.name]
            elif (match := _NAME.fullmatch(each.name)) and match["backbone"] == self._backbone:
                with contextlib.suppress(OSError, ValueError), Path(each.path).open("rb") as file:
                    count = int(match["count"])
                    files[each.name] = np.frombuffer(file.read(count * _PREFIX.itemsize), _PREFIX, count)
        if files.keys() != self._files.keys():
            self._files = dict(sorted(files.items()))
            prefixes = np.concatenate([np.empty(0, _PREFIX), *self._files.values()])
            self._places = prefixes.argsort(kind="stable")
            self._prefixes, self._firsts = prefixes[self._places], np.cumsum([0, *map(len, self._files.values())])


def make_room(folder: Path, size: int, most_bytes: float, in_use: set[str]) -> bool:
    """Remove the least recently used segments until one more of this size fits. Return whether it does.

    Those `in_use` stay, or a set that is larger than the cache would push out its own beginning. Raises OSError.
    """
    files = []
    for each in _listing(folder):
        with contextlib.suppress(FileNotFoundError):
            status = each.stat()
            if each.name.endswith(PARTIAL_SUFFIX) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                Path(each.path).unlink()
            else:
                files.append((status.st_mtime_ns, each.name, status.st_size))
    total, count = sum(length for _, _, length in files), len(files)
    limit = min(most_bytes, _SHARE_OF_DISK * (shutil.disk_usage(folder).free + total))
    kept = [length for _, name, length in files if name in in_use]
    fits = sum(kept) + size <= limit and len(kept) < _MOST_FILES
    for _, name, length in sorted(files):
        if name not in in_use and (total + fits * size > limit or count + fits > _MOST_FILES):
            (folder / name).unlink(missing_ok=True)
            total, count = total - length, count - 1
    return fits


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    """Files that are not ours are neither read nor removed."""
    try:
        with os.scandir(folder) as found:
            return [each for each in found if _OURS.fullmatch(each.name) and each.is_file(follow_symlinks=False)]
    except OSError:
        return []


def _prefixes_of(keys: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(key[: _PREFIX.itemsize] for key in keys), _PREFIX)
