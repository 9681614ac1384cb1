"""A label file for each picture: `a.txt`, `a.jpg.json` or `a.cls` beside `a.jpg`, or in `labels/` beside `images/`."""

import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import Any

import yaml

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers.readers import json_files, xml_files
from resnet.prepare.importers.readers.folders import files_below
from resnet.prepare.importers.readers.tables import Grid
from resnet.prepare.importers.readers.text import are_yolo_boxes
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import read_dictionary
from resnet.records.text import read_lines, read_pieces

_FOR_LABELS = re.compile(r"labels?|ann(otation)?s?|tags|captions|txts?|jsons?", re.IGNORECASE)
_FOR_PICTURES = ("images", "Images", "JPEGImages", "img", "imgs", "pictures", "pics", "photos")
_CLASS_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_OF_THE_SET = re.compile(rf"{'|'.join(_CLASS_FILES)}|obj\.data|notes\.json|.*_stats\.json|.*\.xml", re.IGNORECASE)
_OTHER_BOX = re.compile(r"\S+( +[\d.]+){4,}")


def read(top: Path, found: list[Path], root: Path | None, settings: BuildSettings) -> Grid | None:
    """None if these files are not named after pictures. Each key or kind of file becomes a column."""
    encoding = settings.encoding
    lists = [file for file in found if file.suffix == ".txt" and file.stem.isalpha() and split_of(file.stem)]
    files = [file.absolute() for file in found if file not in lists and not _OF_THE_SET.fullmatch(file.name)]
    tried = files[:: len(files) // 20 + 1]
    if not any(_picture_of(file, top, root) and not _lists_pictures(file, encoding) for file in tried):
        return None
    for file in lists if settings.split_column != NONE else ():
        if (split := split_of(file.stem)) != "train" and not getattr(settings, f"{split}_list"):
            raise UserError(f"{file} lists a {split} set; give it as --{split}_list, or give --split_column=none")
    pictures = {file: _picture_of(file, top, root) for file in files}
    kinds = {file.suffix for file, picture in pictures.items() if picture}
    if others := [file.name for file, picture in pictures.items() if not picture and file.suffix not in kinds]:
        raise UserError(
            f"{top} has a label file for each image, and {listing(others)} too; give one as --list, or move it"
        )
    base = Path(os.path.commonpath({picture.parent for picture in pictures.values() if picture}))
    lines = {
        file: _lines(file, encoding) for file in files if file.suffix.lower() not in (".json", ".yaml", ".yml", ".xmp")
    }
    has_boxes = settings.label_kind != "vector" and _are_boxes(lines)
    items: dict[Path, dict[str, Any]] = {}
    for file, picture in pictures.items():
        item = items.setdefault(picture or base / file.stem, {})
        columns = _columns_of(file, lines.get(file), has_boxes, encoding)
        if any(item.get(key, value) != value for key, value in columns.items()):
            raise UserError(f"{file} is not the only label file of {picture}; give one folder as --list, or join them")
        item |= columns
    # To YOLO, a picture without a file shows nothing. Elsewhere nobody has labelled it yet.
    unlabelled = sorted({file for file in files_below(base) if is_image_name(file.name)} - items.keys())
    rows = [
        {"picture": normalized(str(path.relative_to(base)))} | items.get(path, {}) for path in (*items, *unlabelled)
    ]
    grid = json_files.grid_of(top, "a label file for each image", lambda: enumerate(rows, 1))
    problems = {} if has_boxes else {row["picture"]: "has no label file" for row in rows[len(items) :]}
    ids = {"": names} if (names := _class_names(top, found, encoding)) else {}
    return dataclasses.replace(grid, root=base, picture=0, ids=ids, problems=problems, are_objects=has_boxes)


def _are_boxes(lines: dict[Path, list[str]]) -> bool:
    filled = {file: own for file, own in lines.items() if own}
    others = [file for file, own in filled.items() if not are_yolo_boxes(own)]
    are_most = 2 * len(others) < len(filled)
    for file in others:
        has_pixels = filled[file][1:] or re.search(r" \d*[1-9]\d*\.\d*[1-9]", filled[file][0])
        if are_most or (has_pixels and all(map(_OTHER_BOX.fullmatch, filled[file]))):
            raise UserError(
                f"{file} is not in YOLO's form, a class and fractions of the image; mend it, export the boxes as COCO "
                "or VOC, or give --label_kind=vector if the files hold a value for each class"
            )
    return are_most


def _columns_of(file: Path, lines: list[str] | None, are_boxes: bool, encoding: str | None) -> dict[str, Any]:
    if lines is not None:
        # A detector adds its confidence to the four numbers of a box.
        boxes = ({"label": box[0], "score": box[5] if len(box) == 6 else None} for box in map(str.split, lines))
        return {f"{file.suffix[1:]} labels": list(boxes) if are_boxes else "\n".join(lines)}
    if file.suffix.lower() == ".xmp":
        return {"keywords": xml_files.keywords(file, encoding)}
    text = "".join(read_pieces(file, encoding))
    content = json_files.loads(text, file, 0) if file.suffix.lower() == ".json" else _from_yaml(text, file)
    if not isinstance(content, dict):
        return {"labels": content}
    return {str(key): value for key, value in content.items() if key != "imageData"}  # LabelMe's copy of the picture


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


def _class_names(top: Path, files: list[Path], encoding: str | None) -> dict[int, str]:
    inside = [file for file in files if file.name in _CLASS_FILES]
    above = [
        file for folder in top.absolute().parents[:2] for name in _CLASS_FILES if (file := folder / name).is_file()
    ]
    found = [_read_names(file, encoding) for file in inside or above[:1]]
    if any(names != found[0] for names in found):
        raise UserError(f"{listing(list(map(str, inside)))} number the classes differently; export all with one list")
    return found[0] if found else {}


def _read_names(file: Path, encoding: str | None) -> dict[int, str]:
    if file.suffix != ".yaml":
        return dict(enumerate(read_dictionary(file, encoding).names))
    try:
        names = _from_yaml("".join(read_pieces(file, encoding)), file)["names"]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        return dict(sorted((int(key), str(name)) for key, name in pairs))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(f"{file} does not list the classes under `names`; mend it") from None


def _from_yaml(text: str, file: Path) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader)  # All stays text, so that the class `no` does not become False.
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML ({' '.join(str(error).split())[:100]}); mend it") from None
