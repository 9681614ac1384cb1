"""COCO JSON, streamed: most of such a file is outlines, which are not kept."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from resnet.errors import UserError
from resnet.images.paths import normalized
from resnet.prepare.importers.facts import Fact, Source
from resnet.prepare.importers.literals import NO_QUALIFIER
from resnet.prepare.importers.readers.tables import as_text
from resnet.prepare.importers.values import plain
from resnet.records.dictionary import clean_name
from resnet.records.text import read_pieces

_TOO_DEEP = re.compile(r'[\[{](?:\s*+(?:"[^"]*+"\s*+:\s*+)?[\[{]){300}')
_READ_HERE = ("id", "file_name", "coco_url", "flickr_url", "neg_category_ids", "not_exhaustive_category_ids")
_ONLY_IN_COCO = tuple(f"annotations.item.{field}" for field in ("category_id", "segments_info", "caption"))


class _AsUtf8:
    """What ijson needs of a file."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = filter(None, pieces)

    def read(self, size: int) -> bytes:
        piece = next(self._pieces, "") if size else ""
        if _TOO_DEEP.search(piece):  # ijson's time and memory grow with the square of the depth
            raise ijson.JSONError("it is nested over 300 deep")
        return piece.encode()


def read(file: Path, root: Path | None, encoding: str | None) -> Source:
    names, objects = _categories(file, encoding), _objects_by_image(file, encoding)
    keys = [key for key in next(_items(file, "images", encoding), {}) if key not in _READ_HERE]
    facts, listed = [], set()
    for image in _items(file, "images", encoding):
        key, problem = as_text(image.get("id")), None
        name = normalized(str(image.get("file_name") or "/".join(str(image.get("coco_url") or "").split("/")[-2:])))
        absent = [(as_text(category), '{"score": 0}') for category in image.get("neg_category_ids") or ()]  # LVIS
        own = sorted({*absent, *objects.pop(key, ())})
        if unknown := [category for category, _ in own if category not in names]:
            problem = f"bad label: category {unknown[0]} is not among the categories"
        if key in listed or not (name and key):
            problem = f"image {key} lacks a file_name, or an id of its own"
        listed.add(key)
        labels = [{**json.loads(rest), "label": names.get(key)} if rest else names.get(key) for key, rest in own]
        facts.append(Fact(str(file), 0, name, [as_text(labels), *(as_text(image.get(each)) for each in keys)], problem))
    facts += [Fact(str(file), 0, "", [], f"image {key} has annotations but is not among the images") for key in objects]
    split = file.stem.partition("_")[2] or file.stem  # instances_train2017.json describes train2017/
    bases = [root] if root else [file.parent, file.absolute().parent.parent]
    usual = [top / below for top in bases for below in (split, f"images/{split}", "", "images", "JPEGImages")]
    headings, classes = ["annotations", *keys], list(names.values())
    return Source(
        file, "COCO JSON", facts.__iter__, headings, root, usual, questions=[0], names=classes, are_objects=True
    )


def is_coco(file: Path, encoding: str | None) -> bool:
    sections: set[str] = set()
    with contextlib.suppress(ijson.JSONError):
        for prefix, event, _ in ijson.parse(_AsUtf8(read_pieces(file, encoding)), allow_comments=True):
            if event == "start_map" and prefix in ("annotations.item", "categories.item"):
                sections.add(prefix)
            if prefix in _ONLY_IN_COCO or sections >= {"annotations.item", "categories.item"}:
                return True
            if not prefix and event == "start_array":
                break
    return False


def _categories(file: Path, encoding: str | None) -> dict[str, str]:
    """Names by id, in the order of the ids."""
    names: dict[str, str] = {}
    for category in _items(file, "categories", encoding):
        key, name = as_text(category.get("id")), clean_name(str(category.get("name") or ""))
        if not (name and key) or key in names:
            raise UserError(f"{file}: category {key} ({name}) needs a name, and an id of its own; mend it")
        names[key] = name
    if not names:
        raise UserError(f"{file} has no categories; give a COCO file of instances, such as instances_train2017.json")
    if len(set(names.values())) < len(names):
        repeated = collections.Counter(names.values())
        names = {key: name if repeated[name] == 1 else f"{name} ({key})" for key, name in names.items()}
    return dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0])))


def _objects_by_image(file: Path, encoding: str | None) -> dict[str, set[tuple[str, str]]]:
    """The category of each object, and in JSON those of its keys that may qualify it."""
    found = collections.defaultdict(set)
    for annotation in _items(file, "annotations", encoding):
        for item in annotation.get("segments_info") or [annotation]:  # the former in panoptic files
            # Evaluation tools mark crowds with `ignore` too, and a crowd is present.
            rest = {key: item[key] for key in _qualifiers(tuple(item)) if key != "ignore" or not item.get("iscrowd")}
            found[as_text(annotation.get("image_id"))].add((as_text(item.get("category_id")), as_text(rest or None)))
    if not found:
        raise UserError(f"{file} has no annotations; give a file with labels")
    return found


@functools.lru_cache
def _qualifiers(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if not NO_QUALIFIER.fullmatch(plain(key))]


def _items(file: Path, section: str, encoding: str | None) -> Iterator[dict[str, Any]]:
    source = _AsUtf8(read_pieces(file, encoding))
    try:
        for item in ijson.items(source, f"{section}.item", use_float=True, allow_comments=True):
            if not isinstance(item, dict):
                raise UserError(f"{file}: an entry of {section!r} is not an object; is this COCO JSON?")
            yield item
    except ijson.JSONError as error:
        raise UserError(f"{file} is not valid JSON ({' '.join(str(error).split())[:120]}); mend it") from None
