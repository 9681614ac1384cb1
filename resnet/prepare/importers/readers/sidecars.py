"""A label file for each picture: `a.txt`, `a.jpg.json` or `a.cls` beside `a.jpg`, or in `labels/` beside `images/`."""

import dataclasses
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers.readers import json_files, xml_files
from resnet.prepare.importers.readers.folders import files_below
from resnet.prepare.importers.readers.tables import Grid
from resnet.prepare.importers.readers.text import yolo_classes
from resnet.records.checks import listing
from resnet.records.dictionary import read_dictionary
from resnet.records.text import read_lines, read_pieces

_FOR_LABELS = re.compile(r"labels?|ann(otation)?s?|tags|captions|txts?|jsons?", re.IGNORECASE)
_FOR_PICTURES = ("images", "Images", "JPEGImages", "img", "imgs", "pictures", "pics", "photos")
_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_OF_THE_SET = re.compile(rf"{'|'.join(_CLASS_FILES)}|obj\.data|notes\.json|(train|val|valid|test)\.txt|.*_stats\.json")


def read(top: Path, files: list[Path], root: Path | None, encoding: str | None) -> Grid | None:
    """None if these files are not named after pictures. Each key or kind of file becomes a column."""
    files = [
        file.absolute() for file in files if not _OF_THE_SET.fullmatch(file.name) and file.suffix.lower() != ".xml"
    ]
    tried = files[:: len(files) // 20 + 1]
    if not any(_picture_of(file, top, root) and not _lists_pictures(file, encoding) for file in tried):
        return None
    pictures = {file: _picture_of(file, top, root) for file in files}
    kinds = {file.suffix for file, picture in pictures.items() if picture}
    if others := [file.name for file, picture in pictures.items() if not picture and file.suffix not in kinds]:
        raise UserError(
            f"{top} has a label file for each image, and {listing(others)} too; give one as --list, or move it"
        )
    folders = {picture.parent for picture in pictures.values() if picture}
    base = Path(os.path.commonpath(folders))
    items: dict[Path, dict[str, Any]] = {}
    has_boxes = False
    for file, picture in pictures.items():
        item = items.setdefault(picture or base / file.stem, {})
        if file.suffix.lower() == ".json":
            content = json_files.loads("".join(read_pieces(file, encoding)), file, 0)
            item |= content if isinstance(content, dict) else {"labels": content}
            item.pop("imageData", None)  # LabelMe's copy of the picture
        elif file.suffix.lower() == ".xmp":
            item["keywords"] = xml_files.keywords(file, encoding)
        else:
            boxes = yolo_classes(lines := _lines(file, encoding))
            has_boxes |= bool(boxes)
            item[f"{file.suffix[1:]} labels"] = json.dumps(boxes) if boxes else "\n".join(lines)
    # To YOLO, a picture without a file shows nothing. Elsewhere nobody has labelled it yet.
    unlabelled = sorted({file for file in files_below(base) if is_image_name(file.name)} - items.keys())
    rows = [
        {"picture": normalized(str(path.relative_to(base)))} | items.get(path, {}) for path in (*items, *unlabelled)
    ]
    grid = json_files.grid_of(top, "a label file for each image", lambda: enumerate(rows, 1))
    problems = {} if has_boxes else {row["picture"]: "has no label file" for row in rows[len(items) :]}
    ids = {"": names} if (names := _class_names(top, encoding)) else {}
    return dataclasses.replace(grid, root=base, picture=0, ids=ids, problems=problems, are_objects=has_boxes)


def _picture_of(file: Path, top: Path, root: Path | None) -> Path | None:
    folders = [root / file.parent.relative_to(top.absolute()), root] if root else []
    folders.append(file.parent)
    for above in (above for above in file.parents[:2] if _FOR_LABELS.fullmatch(above.name)):
        folders += [above.with_name(name) / file.parent.relative_to(above) for name in _FOR_PICTURES]
    found = (find_image(folder, file.stem) for folder in folders)
    return next((Path(path).absolute() for path in found if path and is_image_name(path)), None)


def _lists_pictures(file: Path, encoding: str | None) -> bool:
    """The list `1.txt` is not about `1.jpg`."""
    return file.suffix == ".txt" and any(re.search(IMAGE_SUFFIX, line) for line in _lines(file, encoding)[:3])


def _lines(file: Path, encoding: str | None) -> list[str]:
    lines = (line.strip() for _, line in itertools.islice(read_lines(file, encoding), 100_000))
    return list(filter(None, lines))


def _class_names(top: Path, encoding: str | None) -> dict[int, str]:
    for file in (folder / name for folder in (top, *top.absolute().parents[:2]) for name in _CLASS_FILES):
        if file.is_file() and file.suffix != ".yaml":
            return dict(enumerate(read_dictionary(file, encoding).names))
        if file.is_file():
            try:
                names = yaml.safe_load("".join(read_pieces(file, encoding)))["names"]
                return {
                    int(key): str(name)
                    for key, name in sorted(dict(enumerate(names) if isinstance(names, list) else names).items())
                }
            except (yaml.YAMLError, LookupError, TypeError, ValueError):
                raise UserError(f"{file} does not list the classes under `names`; mend it") from None
    return {}
