"""What other tools write beside their shards: TFDS metadata, label maps and TF-Slim's labels.txt.

They are help, not a need: one that cannot be understood is passed over. One that the storage
fails to deliver is not, since the classes would then depend on luck.
"""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from resnet.errors import UserError
from resnet.files import retry
from resnet.records.schema import Layout, Schema
from resnet.records.sources import Source
from resnet.records.text import decode_pieces

log = logging.getLogger(__name__)
PATTERNS = ("*.json", "*.pbtxt", "*labels.txt")
_UNCLEAR = (OSError, ValueError, LookupError, TypeError, AttributeError, UserError)


def listed_classes(folder: Path, schema: Schema) -> tuple[int, dict[int, str]]:
    """Return how many classes there are at least, and names by the number that records store."""
    names: dict[int, str] = {}
    count = 0
    with contextlib.suppress(*_UNCLEAR):
        count = int(_tfds_feature(folder, schema.label_key)[0]["classLabel"]["numClasses"]) - schema.offset
    with contextlib.suppress(*_UNCLEAR):
        read_others = _label_map if schema.layout is Layout.OBJECTS else _slim_names
        names = dict(enumerate(tfds_names(folder, schema.label_key))) or retry(
            lambda: read_others(folder), f"read {folder}"
        )
    return max(count, max(names, default=-1) + 1 - schema.offset), names


def is_class_list(folder: Path, key: str) -> bool:
    """Whether TFDS declares this feature a sequence of class numbers."""
    with contextlib.suppress(*_UNCLEAR):
        feature, is_sequence = _tfds_feature(folder, key)
        return is_sequence and "classLabel" in feature
    return False


def tfds_names(folder: Path, key: str) -> list[str]:
    path = folder / f"{key.replace('/', '-')}.labels.txt"
    with contextlib.suppress(*_UNCLEAR):
        return retry(lambda: _text(path), f"read {path}").splitlines()
    return []


def listed_counts(source: Source) -> list[int | None]:
    """Records in each shard, where TFDS has noted them."""
    counts = {}
    with contextlib.suppress(*_UNCLEAR):
        info = json.loads(_read(source.folder / "dataset_info.json"))
        for split in info["splits"]:
            for shard, count in enumerate(lengths := split["shardLengths"]):
                counts[f"{info['name']}-{split['name']}.tfrecord-{shard:05}-of-{len(lengths):05}"] = int(count)
    return [counts.get(name) for name in source.names]


def _tfds_feature(folder: Path, key: str) -> tuple[dict[str, Any], bool]:
    """The declaration of a feature such as objects/label, and whether it lies in a sequence."""
    feature, is_sequence = json.loads(_read(folder / "features.json")), False
    while key:
        members = feature["featuresDict"]["features"]
        name = key if key in members else key.partition("/")[0]
        feature, key = members[name], key[len(name) + 1 :]
        while "sequence" in feature:
            feature, is_sequence = feature["sequence"]["feature"], True
    return feature, is_sequence


def _read(path: Path) -> bytes:
    return retry(path.read_bytes, f"read {path}")


def _text(path: Path) -> str:
    with path.open("rb") as file:
        try:
            return "".join(decode_pieces(file, path))
        except UserError:
            log.warning("WARNING: the class names in %s are left out; save that file as UTF-8", path)
            raise


def _label_map(folder: Path) -> dict[int, str]:
    (path,) = (path for path in folder.iterdir() if path.name.endswith(".pbtxt"))  # glob hides errors.
    names = {}
    for item in re.split(r"\bitem\s*:?\s*\{", _text(path))[1:]:
        texts = {key: text for key, _, text in re.findall(r"""\b(name|display_name)\s*:\s*(["'])(.*?)\2""", item)}
        names[int(re.findall(r"\bid\s*:\s*(\d+)", item)[0])] = texts.get("display_name") or texts["name"]
    return names


def _slim_names(folder: Path) -> dict[int, str]:
    pairs = (line.split(":", 1) for line in _text(folder / "labels.txt").splitlines() if line)
    return {int(number): name for number, name in pairs}
