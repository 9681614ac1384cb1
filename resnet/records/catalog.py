"""What splitting needs to know of each record, in catalog.npz beside the shards. It holds no picture."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import google_crc32c
import numpy as np

from resnet.images.perceptual import WORDS, perceptual_hashes
from resnet.records.cache import read_arrays, write_arrays

CATALOG_NAME = "catalog.npz"
# These keys of `about` hold the rows of --corrections, and each changed picture's name key with its former classes.
CORRECTIONS, UNCORRECTED = "corrections", "uncorrected"
ROW = np.dtype(
    [
        ("file", "<u8"),  # This is a hash of the file's bytes.
        ("name", "<u8"),  # This is a hash of its path.
        ("group", "<u8"),  # This is a hash of its patient or scene, or 0.
        ("unit", "<u8"),  # Records share it if they are linked as copies or by a group.
        ("hash", "<u4", WORDS),  # This is the perceptual hash.
        ("bytes", "<u4"),  # This is the file's size, or 0 if it could not be read.
        ("labels", "<u4"),  # This many entries of the catalog's `classes` belong to the record.
    ]
)


class Described(NamedTuple):
    """A record, as the thread that decoded it saw it."""

    name: str
    file: int = 0
    size: int = 0
    thumbnail: np.ndarray | None = None
    classes: Sequence[int] = ()

    @classmethod
    def of(cls, name: str, data: bytes, thumbnail: np.ndarray | None, classes: Sequence[int]) -> Self:
        """The key is of two checksums, since a cryptographic hash of every file would slow a build by a tenth."""
        checksums = google_crc32c.value(data[: len(data) // 2]), google_crc32c.value(data[len(data) // 2 :])
        return cls(name, key_of(b"%d %d %d" % (len(data), *checksums)), len(data), thumbnail, classes)


@dataclass(frozen=True)
class Catalog:
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))
    # It lists the classes that are present, record after record.
    classes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint16))
    about: Mapping[str, Any] = field(default_factory=dict)  # It describes the build that wrote the catalog.

    @classmethod
    def of(cls, records: Sequence[Described]) -> Self:
        rows = np.zeros(len(records), ROW)
        rows["name"] = [key_of(each.name.encode(errors="surrogateescape")) for each in records]
        rows["bytes"] = [each.size for each in records]
        rows["file"] = np.where(rows["bytes"], np.array([each.file for each in records], "<u8"), rows["name"])
        rows["labels"] = [len(each.classes) for each in records]
        if shown := {place: each.thumbnail for place, each in enumerate(records) if each.thumbnail is not None}:
            rows["hash"][list(shown)] = perceptual_hashes(np.array(list(shown.values())))
        classes = [index for each in records for index in each.classes]
        return cls(rows, np.array(classes, np.uint16 if max(classes, default=0) < 1 << 16 else np.int32))

    @classmethod
    def joined(cls, parts: Iterable["Catalog"]) -> Self:
        parts = [cls(), *parts]
        return cls(np.concatenate([part.rows for part in parts]), np.concatenate([part.classes for part in parts]))

    def take(self, numbers: np.ndarray) -> Self:
        ends, classes = np.cumsum(self.rows["labels"], dtype=np.int64), [self.classes[:0]]
        # Working in pieces bounds the memory that the indices take.
        for some in np.array_split(numbers, len(numbers) // 100_000 + 1):
            counts = self.rows["labels"][some].astype(np.int64)
            classes.append(self.classes[np.repeat(ends[some] - np.cumsum(counts), counts) + np.arange(counts.sum())])
        return dataclasses.replace(self, rows=self.rows[numbers], classes=np.concatenate(classes))

    def is_added(self) -> np.ndarray:
        """Whether each record came from corrections, and not from the label files."""
        added = [name for name, classes in self.about.get(UNCORRECTED, ()) if classes is None]
        return np.isin(self.rows["name"], np.array(added, "<u8"))

    def uncorrected(self) -> Self:
        """The catalog of the same build without --corrections."""
        given = self.take(np.flatnonzero(~self.is_added()))
        former = {name: classes for name, classes in self.about.get(UNCORRECTED, ()) if classes is not None}
        places = np.flatnonzero(np.isin(given.rows["name"], np.array(list(former), "<u8")))
        classes, rows = [former[name] for name in given.rows["name"][places].tolist()], given.rows[places]
        rows["labels"] = list(map(len, classes))
        restored = Catalog(rows, np.array([index for each in classes for index in each], np.int32))
        numbers = np.arange(len(given.rows))
        numbers[places] = len(numbers) + np.arange(len(places))
        return self.joined([given, restored]).take(numbers)

    def write(self, path: Path) -> None:
        write_arrays(path, rows=self.rows, classes=self.classes, about=json.dumps(self.about))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if it is missing or damaged."""
        saved = read_arrays(path)
        return cls(saved["rows"], saved["classes"], json.loads(saved["about"].item())) if saved else None


def key_of(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
