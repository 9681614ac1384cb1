"""The rows of a build, waiting in files. Memory holds only a sort key and an offset for each."""

import array
import hashlib
import json
import marshal
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from resnet.errors import UserError
from resnet.prepare.importers.splits import Annotations
from resnet.prepare.importers.values import merged
from resnet.prepare.labels import Classes
from resnet.progress import ProgressBar
from resnet.records.checks import describe_labels
from resnet.records.schema import Layout

ENTRIES, ORDER, REJECTS = "entries.bin", "order.bin", "rejects.jsonl"
_ENTRY_START = struct.Struct("<IIQ")  # It has the size of what follows, the file and the line.
_PLAIN_MARSHAL = 2  # In later versions of marshal, equal values may give different bytes.
_SHOWN_ROWS, _MOST_VALUES = 3, 1000


class Entry(NamedTuple):
    image: str
    labels: list[tuple[int, float]]
    file: int  # This is an index into BuildPlan.files.
    line: int


class Reject(NamedTuple):
    file: str
    line: int
    image: str
    reason: str

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.file}:{self.line}" if self.line else self.file, *self[2:])))


class Shuffled(NamedTuple):
    """The entries of one split of the input, by ascending key."""

    source: str
    keys: np.ndarray
    offsets: np.ndarray

    def without(self, keys: Iterable[int]) -> "Shuffled":
        is_kept = ~np.isin(self.keys, np.fromiter(keys, np.uint64))
        return self if is_kept.all() else Shuffled(self.source, self.keys[is_kept], self.offsets[is_kept])


class SeveralClasses(UserError):
    """The rows of one image give it several classes, in a set that was taken for single-label."""


def read_entries(scratch: Path, start: int, stop: int) -> list[Entry]:
    """Return the entries at these positions of the shuffled order."""
    with (scratch / ORDER).open("rb") as order:
        offsets = array.array("Q", os.pread(order.fileno(), 8 * (stop - start), 8 * start))
    with (scratch / ENTRIES).open("rb", buffering=4096) as file:
        return [_read_entry(file, offset) for offset in offsets]


def read_rejects(scratch: Path) -> Iterator[Reject]:
    with (scratch / REJECTS).open() as lines:
        yield from (Reject(*json.loads(line)) for line in lines)


def _read_entry(file: BinaryIO, offset: int) -> Entry:
    file.seek(offset)
    size, origin, line = _ENTRY_START.unpack(file.read(_ENTRY_START.size))
    image, labels = marshal.loads(file.read(size))
    return Entry(image, labels, origin, line)


class Spool:
    def __init__(self, entries: BinaryIO, rejects: BinaryIO, classes: Classes, seed: int) -> None:
        self._entries, self._rejects, self.classes = entries, rejects, classes
        self._seed = seed.to_bytes(8, "little")
        self.keys, self._offsets = array.array("Q"), array.array("Q")
        self.files: dict[str, int] = {}
        self.file_starts: list[int] = []
        self.content = hashlib.sha256()
        self.values: set[float] = set()  # It has the confidences seen so far, with 0 for an absent class.
        self.shown: list[str] = []  # These describe the first rows, as they were understood.
        self.listed = self.repeats = self.unlabelled = self._size = 0
        self.disagreeing = 0  # It counts the images whose repeated rows differ in their labels.
        self.first_disagreeing = ""

    def add(self, split: Annotations) -> int:
        """Return the number of entries so far."""
        before, first_reject = len(self.keys), None
        with ProgressBar("Reading labels", "images") as progress:
            for row in split.rows():
                self.listed += 1
                self.repeats += row.repeats
                progress.advance()
                if row.file not in self.files:
                    self.files[row.file] = len(self.files)
                    self.file_starts.append(len(self.keys))
                problem = row.problem
                if self.classes.is_guessed and len(row.labels) > 1 and not problem:
                    raise SeveralClasses(f"{row.image} has several classes")
                try:
                    resolved = [] if problem else self.classes.resolve(row.labels)
                except ValueError as error:
                    problem = f"bad label: {error}"
                if problem:
                    reject = Reject(row.file, row.line, row.image, problem)
                    first_reject = first_reject or reject
                    self._rejects.write(json.dumps(reject).encode() + b"\n")
                else:
                    self._keep(Entry(row.image, resolved, self.files[row.file], row.line))
        if len(self.keys) == before:
            raise UserError(
                f"no image has usable labels; the first is {first_reject}"
                if first_reject
                else f"the input lists no image of {split.images}; check --list and --images"
            )
        return len(self.keys)

    def add_entries(self, entries: Iterable[Entry], file: str) -> int:
        """Add those of a file that is no split's. Return the number of entries so far."""
        number = self.files.setdefault(file, len(self.files))
        for entry in entries:
            self.listed += 1
            self._keep(entry._replace(file=number))
        return len(self.keys)

    def places_of(self, image: str, sources: Sequence[Shuffled]) -> Iterator[tuple[Shuffled, int, Entry]]:
        key = np.uint64(self.key_of(image))
        for source in sources:
            for place in range(source.keys.searchsorted(key), source.keys.searchsorted(key, "right")):
                if (entry := self.entry_at(source.offsets.item(place))).image == image:
                    yield source, place, entry

    def replace(self, source: Shuffled, place: int, entry: Entry) -> None:
        self.values.update(value for _, value in entry.labels)
        self._entries.seek(self._size)
        source.offsets[place] = self._write(entry)

    def key_of(self, name: str) -> int:
        """Shuffling by a hash of the name gives the same order however the list is sorted, and with any NumPy."""
        digest = hashlib.blake2b(name.encode(errors="surrogateescape"), digest_size=8, key=self._seed).digest()
        return int.from_bytes(digest, "little")

    def entry_at(self, offset: int) -> Entry:
        return _read_entry(self._entries, offset)

    def shuffled(self, start: int, stop: int, joins_repeats: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys and offsets of these entries, by ascending key."""
        keys = np.frombuffer(self.keys, np.uint64)[start:stop]
        offsets = np.frombuffer(self._offsets, np.uint64)[start:stop][np.argsort(keys, kind="stable")]
        keys = np.sort(keys)
        if not (joins_repeats and len(repeated := np.flatnonzero(keys[1:] == keys[:-1]) + 1)):
            return keys, offsets
        is_kept = np.ones(len(keys), bool)
        for run in np.split(repeated, np.flatnonzero(np.diff(repeated) > 1) + 1):
            places: dict[str, list[tuple[int, Entry]]] = {}  # Two names may share a key.
            for place in range(run[0] - 1, run[-1] + 1):
                entry = self.entry_at(offsets.item(place))
                places.setdefault(entry.image, []).append((place, entry))
            for same in places.values():
                is_kept[[place for place, _ in same[1:]]] = False
                if joined := self._joined([entry for _, entry in same]):
                    self._entries.seek(self._size)
                    offsets[same[0][0]] = self._write(joined)
        dropped = len(keys) - int(is_kept.sum())
        self.repeats, self.listed = self.repeats + dropped, self.listed - dropped
        self.content.update(b"%d joined" % dropped)
        return keys[is_kept], offsets[is_kept]

    def _joined(self, same: list[Entry]) -> Entry | None:
        """Return an entry with the labels of all these rows, or None if they are all alike."""
        first = same[0]
        if all(entry.labels == first.labels for entry in same):
            return None
        if self.classes.layout is Layout.SINGLE:
            where = Reject(list(self.files)[first.file], first.line, first.image, "other rows give it other classes")
            raise SeveralClasses(f"{where}; drop --single_label, or make a record of each row with --keep_repeats")
        self.disagreeing += 1
        self.first_disagreeing = self.first_disagreeing or first.image
        joined = first._replace(labels=sorted(merged(label for entry in same for label in entry.labels)))
        before = self._described(first)
        self.shown = [self._described(joined) if text == before else text for text in self.shown]
        return joined

    def _keep(self, entry: Entry) -> None:
        key = self.key_of(entry.image)
        if len(self.shown) < _SHOWN_ROWS and key not in self.keys[:_MOST_VALUES]:
            self.shown.append(self._described(entry))
        self.keys.append(key)
        self._offsets.append(self._write(entry))
        self.unlabelled += not entry.labels
        if len(self.values) < _MOST_VALUES:
            self.values.update(value for _, value in entry.labels)
        if len(entry.labels) < self.classes.count and self.classes.layout is not Layout.PARTIAL:
            self.values.add(0.0)

    def _write(self, entry: Entry) -> int:
        content, offset = marshal.dumps((entry.image, entry.labels), _PLAIN_MARSHAL), self._size
        self.content.update(content)
        self._size += self._entries.write(_ENTRY_START.pack(len(content), entry.file, entry.line) + content)
        return offset

    def _described(self, entry: Entry) -> str:
        return describe_labels(entry.image, entry.labels, self.classes.names)
