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
ROW = np.dtype(
    [
        ("file", "<u8"),  # the key of the file's bytes
        ("name", "<u8"),  # the key of its path
        ("group", "<u8"),  # the key of its patient or scene, or 0
        ("unit", "<u8"),  # the same for all records that copies or groups link
        ("hash", "<u4", WORDS),  # perceptual
        ("bytes", "<u4"),  # of the file; 0 if it could not be read
        ("labels", "<u4"),  # how many of the catalog's classes are its own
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
    classes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint16))  # those present, row after row
    about: Mapping[str, Any] = field(default_factory=dict)  # the build that wrote it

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
        for some in np.array_split(numbers, len(numbers) // 100_000 + 1):  # the places take four times the memory
            counts = self.rows["labels"][some].astype(np.int64)
            classes.append(self.classes[np.repeat(ends[some] - np.cumsum(counts), counts) + np.arange(counts.sum())])
        return dataclasses.replace(self, rows=self.rows[numbers], classes=np.concatenate(classes))

    def write(self, path: Path) -> None:
        write_arrays(path, rows=self.rows, classes=self.classes, about=json.dumps(self.about))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None if it is missing or damaged."""
        saved = read_arrays(path)
        return cls(saved["rows"], saved["classes"], json.loads(saved["about"].item())) if saved else None


def key_of(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")
