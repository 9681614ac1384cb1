"""What the builder leaves beside its shards: manifest.json, and index.bin with every record's length."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from resnet.config.labels import ABOVE_ZERO, PRESENT_FROM
from resnet.errors import UserError
from resnet.files import atomic_writer, retry, write_atomically

MANIFEST_NAME = "manifest.json"
INDEX_NAME = "index.bin"
UNFINISHED_PREFIX = ".unfinished-build"
FAILURE_NAME = "failure.txt"  # It lies in the folder that marks an unfinished build.
FORMAT = "resnet-horovod-shards"
VERSION = 1


@dataclass(frozen=True)
class Shard:
    name: str
    records: int
    bytes: int
    digest: str  # This is `framing.digest`, in hexadecimal.


@dataclass(frozen=True)
class Manifest:
    class_num: int
    class_names: list[str] | None
    single_label: bool
    label_counts: list[int]
    shards: list[Shard]
    index_sha256: str
    build: str  # It identifies the builder's input and settings.
    counted_from: float = PRESENT_FROM  # `label_counts` counts labels from this confidence up.
    labels: str | None = None  # It identifies the input alone, however that was split.
    grouped_by: str | None = None  # The catalog's groups come from this column or part of the paths.
    class_descriptions: list[str] | None = None

    @property
    def is_before_catalogs(self) -> bool:
        return self.labels == self.build

    def write(self, folder: Path) -> None:
        records = sum(shard.records for shard in self.shards)
        content = {"format": FORMAT, "version": VERSION, "records": records, **dataclasses.asdict(self)}
        write_atomically(folder / MANIFEST_NAME, json.dumps(content, indent=1) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """Return None where there is none of ours."""
    path = folder / MANIFEST_NAME
    try:
        text = retry(path.read_bytes, f"read {path}")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if FORMAT.encode() not in text and (text or not (folder / INDEX_NAME).exists()):
        return None
    try:
        content = upgrade(json.loads(text))
        if content["version"] > VERSION:
            raise UserError(f"{path} has format version {content['version']}; upgrade resnet-horovod to read it")
        known = {field.name: content[field.name] for field in dataclasses.fields(Manifest)}
        return Manifest(**{**known, "shards": [Shard(**shard) for shard in content["shards"]]})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}); copy it again, or delete it to use the shards alone") from None


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in what earlier releases did not write. Before there were catalogs, `build` identified the input alone."""
    labels = content.get("labels") or content["build"]
    return {"counted_from": ABOVE_ZERO, "grouped_by": None, "class_descriptions": None, **content, "labels": labels}


def write_index(folder: Path, lengths: Iterable[np.ndarray]) -> str:
    """Write payload lengths, given shard by shard. Return the file's SHA-256."""
    digest = hashlib.sha256()
    with atomic_writer(folder / INDEX_NAME) as file:
        for part in lengths:
            raw = part.astype("<u4").tobytes()
            digest.update(raw)
            file.write(raw)
    return digest.hexdigest()


def read_index(folder: Path, manifest: Manifest) -> np.ndarray | None:
    """Return None for a missing or damaged index: the shards themselves tell the same."""
    try:
        lengths = np.fromfile(folder / INDEX_NAME, "<u4")
    except OSError:
        return None
    return lengths if hashlib.sha256(lengths.data).hexdigest() == manifest.index_sha256 else None
