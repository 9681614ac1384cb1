"""JSON and JSON lines as tables: an object for each image, in any of the ways that tools arrange them."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.headings import IMAGE_HEADINGS
from resnet.prepare.importers.readers.tables import Cells, Grid, trimmed
from resnet.prepare.importers.values import is_flag, is_number, plain
from resnet.records.checks import listing, split_of
from resnet.records.text import read_lines, read_pieces

log = logging.getLogger(__name__)
_MAX_BYTES = 512 << 20
_MOST_COLUMNS = 100_000
_ABOUT = ("metainfo", "meta", "metadata", "info", "extra")
_CLASS_LISTS = re.compile(
    r"labels|classes|(class|label)?names|categories|tags|(label|class|category)(map|mapping|ids|indices)"
    r"|(id|idx|index)(2|to)(label|class|name|tag)s?|(label|class|name|tag)s?(2|to)(id|idx|index)s?"
)


def read(file: Path, encoding: str | None) -> Grid:
    if is_json_lines(file, encoding):
        return grid_of(file, "JSON lines", lambda: _lines(file, encoding))
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES >> 20} MB; save it as JSON lines, which are read one by one")
    document = loads("".join(read_pieces(file, encoding)), file, 0)
    ids = _take_classes(document) if isinstance(document, dict) else {}
    if not (items := _items(document, file)):
        raise UserError(f"{file} has no categories, as COCO has, and no object for each image; is it the labels?")
    return dataclasses.replace(grid_of(file, "JSON", lambda: enumerate(items, 1)), ids={"": ids} if ids else {})


def grid_of(file: Path, kind: str, items: Callable[[], Iterator[tuple[int, Any]]]) -> Grid:
    """Each key becomes a column."""

    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, item in items():
            if not isinstance(item, dict | list | str):
                raise UserError(f"{file}: entry {number} is not an object with an image and its labels; mend it")
            yield from ((number, row) for row in _rows_of(item))

    header: dict[str, None] = {}
    questions: dict[str, None] = {}
    for _, row in rows():
        header |= dict.fromkeys(row)
        questions |= {key: None for key, value in row.items() if isinstance(value, _Answers)}
        if len(header) > _MOST_COLUMNS:
            raise UserError(f"{file} has over {_MOST_COLUMNS:,} different keys; give each image the same ones")
    if questions and (skipped := sum(not _rows_of(item) for _, item in items())):
        log.warning("%s: leaving out %d tasks that were skipped or never annotated", file, skipped)
    headings = ["" if isinstance(key, int) else key for key in header]

    def cells() -> Iterator[Cells]:
        return trimmed((number, (_cell(row.get(key)) for key in header)) for number, row in rows())

    return Grid(file, kind, cells, headings, questions=tuple(questions))


class _Answers(list[Any]):
    """Those to one question of a labelling tool."""


def _cell(value: Any) -> Any:
    """A lone Yes or No says whether its question holds."""
    is_lone = isinstance(value, _Answers) and len(value) == 1 and isinstance(value[0], str)
    return value[0] if is_lone and (is_flag(value[0]) or is_number(value[0])) else value


def _rows_of(item: Any) -> list[dict[Any, Any]]:
    if not isinstance(item, dict):
        return [dict(enumerate(item)) if isinstance(item, list) else {"image": item}]
    if isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
        done = [each for each in item["annotations"] if isinstance(each, dict) and not each.get("was_cancelled")]
        return [item["data"] | _answers(each) for each in [each for each in done if each.get("ground_truth")] or done]
    if item and all(map(is_image_name, item)):
        return [row for each in _keyed(item) for row in _rows_of(each)]
    flat: dict[str, Any] = {}
    for key, value in item.items():
        if isinstance(value, dict) and (_has_image(value) or plain(key) in _ABOUT):
            taken = {*item, *flat}
            flat |= {f"{key}.{inner}" if inner in taken else inner: each for inner, each in value.items()}
        elif key == "file_attributes" and isinstance(value, dict):  # VIA's questions
            flat |= {name: _Answers([each]) if isinstance(each, dict) else each for name, each in value.items()}
        elif key != "size" or "file_attributes" not in item:  # VIA's is that of the file
            flat[key] = value
    return [flat]


def _answers(annotation: dict[str, Any]) -> dict[str, Any]:
    """A column for each question of Label Studio. Its results come in the order of the annotator's clicks."""
    columns: dict[str, Any] = {}
    for result in (each for each in annotation.get("result") or () if isinstance(each, dict) and "from_name" in each):
        for key, value in (result.get("value") or {}).items():
            if re.search("(choices|labels|taxonomy)$", key) and isinstance(value, list):
                columns.setdefault(str(result["from_name"]), _Answers()).extend(value)
            elif key == result.get("type") or key == "text":  # a rating, a number or a note
                columns[str(result["from_name"])] = value
    return columns


def is_json_lines(file: Path, encoding: str | None) -> bool:
    start = "".join(itertools.islice(read_pieces(file, encoding), 4))
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return not re.match(r"\s*(\[\s*\{|[\[{] *\n)", start)  # one document, in spite of its name
    return len(lines) > 1 and lines[0][0] + lines[0][-1] + lines[1][0] in ("{}{", "[][")


def _lines(file: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    return ((n, loads(line, file, n)) for n, line in read_lines(file, encoding) if line.strip() and line[0] != "#")


def loads(text: str, file: Path, line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}:{line or error.lineno} is not valid JSON ({error.msg}); mend it") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({str(error)[:80]}); mend it") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's own rule is that the last of two equal keys wins, which would lose labels."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two values")
    return members


def _items(document: Any, file: Path, depth: int = 0) -> list[Any]:
    """An object or a row for each image; none if this is no such table."""
    if isinstance(document, list):
        return document if depth == 0 or _is_table(document) else []
    if not isinstance(document, dict) or not document or depth > 3:
        return []
    columns, rows = document.get("columns"), document.get("data")
    if isinstance(columns, list) and isinstance(rows, list):  # pandas' layout "split"
        return [dict(zip(map(str, columns), row, strict=False)) for row in rows if isinstance(row, list)]
    if _is_table(document):
        return _keyed(document)
    if _has_image(document):
        return [document]
    items = list(document.values())
    if all(isinstance(item, dict) and _has_image(item) and not all(map(str.isdecimal, item)) for item in items):
        return items
    if found := _by_class(document) or _by_image_id(document) or _from_columns(document):
        return found
    below = {key: items for key, value in document.items() if (items := _items(value, file, depth + 1))}
    if len(below) > 1 and all(map(split_of, below)):
        return [row | {"split": key} for key in below for item in below[key] for row in _rows_of(_titled(item))]
    if len(below) > 1:
        raise UserError(f"{file} has images under {listing(list(below))}; save those to be used as a file of their own")
    inner = document["labels"] if isinstance(document.get("labels"), dict) else document
    return next(iter(below.values()), _keyed(inner) if depth == 0 else [])


def _titled(item: Any) -> Any:
    return dict(zip(("image", "labels"), item, strict=True)) if isinstance(item, list) and len(item) == 2 else item


def _keyed(document: dict[str, Any]) -> list[Any]:
    objects = {key: value if isinstance(value, dict) else {"labels": value} for key, value in document.items()}
    return [item if _has_image(item) else {"image": key, **item} for key, item in objects.items()]


def _by_class(document: dict[str, Any]) -> list[Any]:
    """A list of images under the name of each class."""
    are_lists = all(isinstance(each, list) for each in document.values())
    if not are_lists or len(document) < 2 or all(map(split_of, document)):
        return []
    pairs = [{"image": image, "labels": [name]} for name, images in document.items() for image in images]
    return pairs if all(_has_image({"": pair["image"]}) for pair in pairs) else []


def _by_image_id(document: dict[str, Any]) -> list[Any]:
    """Images in one list and their labels in another, as iMaterialist has them."""

    def id_of(item: dict[str, Any], *keys: str) -> str:
        return next((str(value) for key, value in item.items() if plain(key) in keys), "")

    images, annotations = sections = document.get("images"), document.get("annotations")
    if not all(isinstance(items, list) and items and all(isinstance(i, dict) for i in items) for items in sections):
        return []
    names = {id_of(image, "imageid", "id"): id_of(image, "filename", "path", "name") for image in images or ()}
    named = ((names.get(id_of(item, "imageid")), item) for item in annotations or ())
    return [{"image": name} | item if name else item for name, item in named]


def _from_columns(document: dict[str, Any]) -> list[Any]:
    """A list for each column, or an object of its rows as pandas writes by default."""
    if all(isinstance(column, dict) for column in document.values()) and not all(map(split_of, document)):
        keys = list({key: None for column in document.values() for key in column})
        if any(map(is_image_name, keys[:50])):
            return [{"image": key, **{name: column.get(key) for name, column in document.items()}} for key in keys]
        document = {name: list(map(column.get, keys)) for name, column in document.items() if len(column) == len(keys)}
    lists = {name: column for name, column in document.items() if isinstance(column, list) and column}
    firsts = {name: str(column[0]) for name, column in lists.items() if isinstance(column[0], str | int)}
    pictures = [name for name in firsts if is_image_name(firsts[name]) or IMAGE_HEADINGS.fullmatch(plain(name))]
    if not pictures or any(map(_has_objects, lists.values())):
        return []
    columns = {
        name: lists[name] for name in lists if len(lists[name]) == len(lists[pictures[0]]) and not split_of(name)
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True) if len(row) > 1]


def _has_objects(value: Any) -> bool:
    """Whether this has the images and their labels, and not only the images' names."""
    return _is_table(value) and not (isinstance(value, list) and isinstance(value[0], str))


def _has_image(item: dict[str, Any]) -> bool:
    return any(isinstance(value, str) and is_image_name(value) for value in item.values())


def _is_table(value: Any) -> bool:
    """Whether this lists images, or is keyed by them."""
    if not isinstance(value, list):
        return isinstance(value, dict) and any(map(is_image_name, itertools.islice(value, 50)))
    rows = [row for item in value[:50] if isinstance(item, dict | list | str) for row in _rows_of(item)]
    keys = {key for item in value[:50] if isinstance(item, dict) for key in item}
    are_categories = keys <= {"id", "name", "supercategory"}
    return any(map(_has_image, rows)) or (not are_categories and any(IMAGE_HEADINGS.fullmatch(plain(k)) for k in keys))


def _take_classes(document: dict[str, Any], is_about: bool = False) -> dict[int, str]:
    """Remove the list or map of all classes from beside the images, and return the classes by their numbers."""
    for key, value in document.items():
        if plain(key) in _ABOUT and isinstance(value, dict) and (ids := _take_classes(value, is_about=True)):
            return ids
        if not _CLASS_LISTS.fullmatch(plain(key)) or _is_table(value):
            continue
        # `"labels": ["cat", "dog"]` is a column, or one image's labels, unless something else has those.
        has_labels = any(_has_objects(each) for each in document.values())
        has_labels |= "labels" in document and plain(key) not in ("labels", "tags", "categories", "names")
        if (is_about or has_labels or re.search("2|to|map", key)) and (ids := _numbered(value)):
            del document[key]
            return ids
    return {}


def _numbered(classes: Any) -> dict[int, str]:
    if isinstance(classes, dict):
        pairs = [(right, left) if isinstance(right, int) else (left, right) for left, right in classes.items()]
    else:
        members = enumerate(classes) if isinstance(classes, list) else ()
        pairs = [(one.get("id"), one.get("name")) if isinstance(one, dict) else (n, one) for n, one in members]
    if all(re.fullmatch("[0-9]{1,18}", str(number)) and isinstance(name, str) for number, name in pairs):
        return dict(sorted((int(str(number)), str(name)) for number, name in pairs))
    return {}
