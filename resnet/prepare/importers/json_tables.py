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
from resnet.prepare.importers.grids import Grid, trimmed
from resnet.prepare.importers.literals import plain
from resnet.prepare.importers.tables import IMAGE_HEADINGS
from resnet.records.checks import listing, split_of
from resnet.records.text import read_lines, read_pieces

log = logging.getLogger(__name__)
Objects = Callable[[], Iterator[tuple[int, Any]]]
_MAX_BYTES = 512 << 20
_MOST_COLUMNS = 100_000
_CLASS_LISTS = ("labels", "classes", "classnames", "labelnames", "categories", "names", "tags")
_ABOUT = ("metainfo", "meta", "metadata", "info")
_CLASS_MAPS = re.compile(
    r"(id|idx|index)(2|to)(label|class|name|tag)s?|(label|class|name|tag)s?(2|to)(id|idx|index)s?"
    r"|(label|class|category)(map|mapping|ids|indices)"
)


def json_grid(file: Path, encoding: str | None) -> Grid:
    if is_json_lines(file, encoding):
        return _grid(file, "JSON lines", lambda: _lines(file, encoding), [])
    if file.stat().st_size > _MAX_BYTES:
        raise UserError(f"{file} is over {_MAX_BYTES >> 20} MB; save it as JSON lines, which are read one by one")
    document = _loads("".join(read_pieces(file, encoding)), file, 0)
    items = _items(document, file)
    if not items:
        raise UserError(f"{file} has no categories, as COCO has, and no object for each image; is it the labels?")
    ids = _class_ids(document, any(map(_is_table, document.values())) if isinstance(document, dict) else False)
    grid = _grid(file, "JSON", lambda: enumerate(items, 1), list(dict.fromkeys(ids.values())) or _class_names(document))
    return dataclasses.replace(grid, class_ids=ids)


def is_json_lines(file: Path, encoding: str | None) -> bool:
    start = "".join(itertools.islice(read_pieces(file, encoding), 4))
    lines = [line.strip() for line in start.split("\n") if line.strip()]
    if file.suffix.lower() in (".jsonl", ".ndjson"):
        return not re.match(r"\s*(\[\s*\{|[\[{] *\n)", start)  # one document, in spite of its name
    return len(lines) > 1 and lines[0][0] + lines[0][-1] + lines[1][0] in ("{}{", "[][")


def _lines(file: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(file, encoding):
        if line.strip() and not line.startswith("#"):
            yield number, _loads(line, file, number)


def _loads(text: str, file: Path, line: int) -> Any:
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
        return document if any(map(_is_item, document[:50])) or (depth == 0 and document) else []
    if not isinstance(document, dict) or not document or depth > 3:
        return []
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):  # pandas' "split"
        return [dict(zip(map(str, document["columns"]), row, strict=False)) for row in _rows_of(document["data"])]
    if any(map(is_image_name, itertools.islice(document, 50))):
        return _keyed(document)
    if any(isinstance(value, str) and is_image_name(value) for value in document.values()):
        return [document]
    if all(isinstance(value, dict) and _has_image(value) and not _is_column(value) for value in document.values()):
        return list(document.values())
    if found := _by_class(document) or _by_image_id(document) or _from_columns(document):
        return found
    below = {key: items for key, value in document.items() if (items := _items(value, file, depth + 1))}
    if len(below) > 1 and all(map(split_of, below)):
        return [{**_as_object(item), "split": key} for key, items in below.items() for item in items]
    if len(below) > 1:
        raise UserError(f"{file} has images under {listing(list(below))}; save those to be used as a file of their own")
    if below:
        return next(iter(below.values()))
    inner = [value for key, value in document.items() if isinstance(value, dict) and plain(key) == "labels"]
    return _keyed(inner[0] if inner else document) if depth == 0 else []


def _by_class(document: dict[str, Any]) -> list[Any]:
    """A list of images under the name of each class."""
    if not all(isinstance(images, list) for images in document.values()):
        return []
    if len(document) < 2 or all(map(split_of, document)):
        return []
    pairs = [{"image": image, "labels": [name]} for name, images in document.items() for image in images]
    return pairs if all(isinstance(pair["image"], str) and is_image_name(pair["image"]) for pair in pairs) else []


def _by_image_id(document: dict[str, Any]) -> list[Any]:
    """Images in one list and their labels in another, as iMaterialist has them."""
    sections = [document.get("images"), document.get("annotations")]
    if not all(isinstance(items, list) and items and all(isinstance(i, dict) for i in items) for items in sections):
        return []
    names = {
        str(_image_id(image, "id")): {"image": image[key]}
        for image in document["images"]
        for key in image
        if plain(key) in ("filename", "path", "name")
    }
    return [{**names.get(str(_image_id(item)), {}), **item} for item in document["annotations"]]


def _image_id(item: dict[str, Any], *others: str) -> Any:
    return next((value for key, value in item.items() if plain(key) in ("imageid", *others)), None)


def _rows_of(values: list[Any]) -> list[list[Any]]:
    return [row for row in values if isinstance(row, list)]


def _is_item(item: Any) -> bool:
    if isinstance(item, list):
        return any(isinstance(value, str) and is_image_name(value) for value in item)
    if not isinstance(item, dict):
        return False
    is_category = {"id", "name"} <= item.keys() <= {"id", "name", "supercategory"}
    return _has_image(_flat(item)) or (not is_category and any(IMAGE_HEADINGS.fullmatch(plain(key)) for key in item))


def _has_image(item: dict[str, Any]) -> bool:
    return any(isinstance(value, str) and is_image_name(value) for value in item.values())


def _is_column(values: dict[str, Any]) -> bool:
    return all(map(str.isdecimal, values))


def _from_columns(document: dict[str, Any]) -> list[Any]:
    """A list for each column, or an object of its rows as pandas writes by default."""
    if all(
        isinstance(value, dict) and value.keys() == next(iter(document.values())).keys() for value in document.values()
    ):
        keys = list(next(iter(document.values())))
        if any(map(is_image_name, keys[:50])):
            return [{"image": key, **{name: column[key] for name, column in document.items()}} for key in keys]
        document = {name: [column[key] for key in keys] for name, column in document.items()}
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    for name, column in lists.items():
        if isinstance(column[0], str | int) and (
            is_image_name(str(column[0])) or IMAGE_HEADINGS.fullmatch(plain(name))
        ):
            columns = {key: values for key, values in lists.items() if len(values) == len(column)}
            if len(columns) > 1:
                columns = {key: values for key, values in columns.items() if values is not _class_list(lists)}
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return []


def _class_list(lists: dict[str, list[Any]]) -> list[Any] | None:
    """The names of the classes, which may by chance be as many as the images."""
    return next((lists[key] for key in ("classes", "class_names") if key in lists and "labels" in lists), None)


def _keyed(document: dict[str, Any]) -> list[Any]:
    return [
        {"image": key, **value}
        if isinstance(value, dict) and not _has_image(value)
        else value
        if isinstance(value, dict)
        else {"image": key, "labels": value}
        for key, value in document.items()
    ]


def _as_object(item: Any) -> dict[str, Any]:
    return item if isinstance(item, dict) else dict(zip(("image", "labels"), _rows_of([item])[0], strict=False))


def _class_names(document: Any) -> list[str]:
    """A list of all classes beside the images."""
    for key, value in document.items() if isinstance(document, dict) else ():
        if plain(key) in _ABOUT and (names := _class_names(value)):
            return names
        is_names = isinstance(value, list) and value and all(isinstance(name, str) for name in value)
        if (
            plain(key) in _CLASS_LISTS
            and is_names
            and len(set(value)) == len(value)
            and not _is_of_images(document, value)
        ):
            return list(value)
    return []


def _is_table(value: Any) -> bool:
    """Whether this alone has the images and their labels."""
    if isinstance(value, dict):
        return any(map(is_image_name, itertools.islice(value, 50)))
    return isinstance(value, list) and any(map(_is_item, value[:50]))


def _class_ids(document: Any, has_table: bool) -> dict[int, str]:
    """The classes by their stated numbers. Without a table beside it, `"labels": {"0": "cat"}` is a column."""
    for key, value in document.items() if isinstance(document, dict) else ():
        if plain(key) in _ABOUT and (ids := _class_ids(value, True)):
            return ids
        if not (_CLASS_MAPS.fullmatch(plain(key)) or (has_table and plain(key) in _CLASS_LISTS)) or _is_table(value):
            continue
        if isinstance(value, list):
            pairs = [(one.get("id"), one.get("name")) for one in value if isinstance(one, dict)]
        else:
            members = value.items() if isinstance(value, dict) else ()
            pairs = [(right, left) if isinstance(right, int) else (left, right) for left, right in members]
        if pairs and all(re.fullmatch("[0-9]{1,18}", str(one)) and isinstance(name, str) for one, name in pairs):
            return dict(sorted((int(str(one)), str(name)) for one, name in pairs))
    return {}


def _is_of_images(document: dict[str, Any], value: list[str]) -> bool:
    """Whether this list is the labels of one image, or a column."""
    rows = _from_columns(document)
    return _has_image(document) or (bool(rows) and any(cell is value[0] for cell in rows[0].values()))


def _flat(item: dict[str, Any]) -> dict[str, Any]:
    """Bring up an image's name from an inner object. Of a task of Label Studio, keep only that and the annotations."""
    if isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
        images = {key: value for key, value in item["data"].items() if _has_image({key: value})}
        return {**(images or item["data"]), "annotations": item["annotations"]}
    flat = {}
    for key, value in item.items():
        if isinstance(value, dict) and _has_image(value):
            flat.update({f"{key}.{inner}": member for inner, member in value.items()})
        else:
            flat[key] = value
    return flat


def _is_unannotated(item: Any) -> bool:
    """A task of Label Studio that was skipped or never opened, which is not an image of nothing."""
    if not (
        isinstance(item, dict) and isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list)
    ):
        return False
    return all(isinstance(one, dict) and one.get("was_cancelled") for one in item["annotations"])


def _grid(file: Path, kind: str, objects: Objects, class_names: list[str]) -> Grid:
    header: dict[str, None] = {}
    unannotated, kinds = 0, set()
    for number, item in objects():
        kinds.add(type(item))
        if len(kinds) > 1 or not isinstance(item, dict | list):
            raise UserError(f"{file}: entry {number} is not an object with an image and its labels; mend it")
        unannotated += _is_unannotated(item)
        header |= dict.fromkeys(_flat(item)) if isinstance(item, dict) else {}
        if len(header) > _MOST_COLUMNS:
            raise UserError(f"{file} has over {_MOST_COLUMNS:,} different keys; give each image the same ones")
    if unannotated:
        log.warning("%s: leaving out %d tasks that were skipped or never annotated", file, unannotated)

    def rows() -> Iterator[tuple[int, Any]]:
        for number, item in objects():
            if not _is_unannotated(item):
                yield number, map(_flat(item).get, header) if header else item

    names = {"": class_names} if class_names else {}
    return Grid(file, kind, lambda: trimmed(rows()), header=list(header) or None, is_typed=True, class_names=names)
