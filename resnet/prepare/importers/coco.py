"""COCO JSON, streamed: most of such a file is outlines, which are not kept."""

import collections
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from resnet.errors import UserError
from resnet.images.paths import normalized
from resnet.prepare.importers.rows import Annotations, Row, confidence
from resnet.records.checks import listing
from resnet.records.dictionary import clean_name
from resnet.records.schema import IGNORE, stronger
from resnet.records.text import read_pieces

_TOO_DEEP = re.compile(r'[\[{](?:\s*+(?:"[^"]*+"\s*+:\s*+)?[\[{]){300}')
_ALWAYS_THERE = ("id", "file_name", "coco_url", "flickr_url")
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


def read_coco(file: Path, images: Path, encoding: str | None) -> Annotations:
    names = _categories(file, encoding)

    def rows() -> Iterator[Row]:
        found = _categories_by_image(file, encoding)
        listed = set()
        for image in _items(file, "images", encoding):
            key, name = _id(image.get("id")), _file_name(image)
            values = dict.fromkeys(map(_id, image.get("neg_category_ids") or ()), 0.0) | found.pop(key, {})  # LVIS
            categories = sorted(values)
            problem = None
            if unknown := [category for category in categories if category not in names]:
                problem = f"bad label: category {unknown[0]} is not among the categories"
            if key in listed or not name or image.get("id") is None:
                problem = f"image {key} lacks a file_name, or an id of its own"
            listed.add(key)
            yield Row(str(file), 0, name, [] if problem else [(names[c], values[c]) for c in categories], problem)
        for key in found:
            yield Row(str(file), 0, "", [], f"image {key} has annotations but is not among the images")

    def column(key: str, flag: str) -> Iterator[tuple[str, str]]:
        if key not in keys:
            raise UserError(f"--{flag}: the images of {file} have no {key!r}, only {listing(keys, 20)}")
        return (
            (_file_name(each), _id("" if each.get(key) is None else each[key]))
            for each in _items(file, "images", encoding)
        )

    keys = tuple(key for key in next(_items(file, "images", encoding), {}) if key not in _ALWAYS_THERE)
    understood = f"{file}: COCO JSON; the categories of all annotations"
    return Annotations(rows, images, understood, list(names.values()), column=column, left_out=keys)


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


def first_names(file: Path, encoding: str | None) -> Iterator[str]:
    return map(_file_name, _items(file, "images", encoding))


def _file_name(image: dict[str, Any]) -> str:
    return normalized(str(image.get("file_name") or "/".join(str(image.get("coco_url") or "").split("/")[-2:])))


def _categories(file: Path, encoding: str | None) -> dict[str, str]:
    """Names by id, in the order of the ids."""
    names: dict[str, str] = {}
    for category in _items(file, "categories", encoding):
        key, name = _id(category.get("id")), clean_name(str(category.get("name") or ""))
        if not name or category.get("id") is None or key in names:
            raise UserError(f"{file}: category {key} ({name}) needs a name, and an id of its own; mend it")
        names[key] = name
    if not names:
        raise UserError(f"{file} has no categories; give a COCO file of instances, such as instances_train2017.json")
    if len(set(names.values())) < len(names):
        repeated = collections.Counter(names.values())
        names = {key: name if repeated[name] == 1 else f"{name} ({key})" for key, name in names.items()}
    return dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0])))


def _categories_by_image(file: Path, encoding: str | None) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for annotation in _items(file, "annotations", encoding):
        for segment in annotation.get("segments_info") or [annotation]:  # the former in panoptic files
            values, category = found[_id(annotation.get("image_id"))], _id(segment.get("category_id"))
            values[category] = stronger(values.get(category, 0.0), _confidence(segment, file))
    if not found:
        raise UserError(f"{file} has no annotations; give a file with labels")
    return found


def _confidence(annotation: dict[str, Any], file: Path) -> float:
    """Detectors add a score, and converters from Pascal VOC mark difficult objects with `ignore`."""
    if annotation.get("ignore") in (1, "1") and not annotation.get("iscrowd"):
        return IGNORE
    try:
        return 1.0 if annotation.get("score") is None else confidence(str(annotation["score"]))
    except ValueError as error:
        raise UserError(f"{file}: the score of annotation {annotation.get('id')}: {error}; mend or drop it") from None


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _items(file: Path, section: str, encoding: str | None) -> Iterator[dict[str, Any]]:
    source = _AsUtf8(read_pieces(file, encoding))
    try:
        for item in ijson.items(source, f"{section}.item", use_float=True, allow_comments=True):
            if not isinstance(item, dict):
                raise UserError(f"{file}: an entry of {section!r} is not an object; is this COCO JSON?")
            yield item
    except ijson.JSONError as error:
        raise UserError(f"{file} is not valid JSON ({' '.join(str(error).split())[:120]}); mend it") from None
