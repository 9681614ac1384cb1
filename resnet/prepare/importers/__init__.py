"""Readers of label files, and the choice among them."""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import is_image_name, normalized
from resnet.prepare.importers import (
    coco,
    cvat,
    delimited,
    folders,
    json_tables,
    lists,
    parquet,
    spreadsheets,
    tables,
    voc,
    workbooks,
)
from resnet.prepare.importers.grids import Grid
from resnet.prepare.importers.literals import plain
from resnet.prepare.importers.places import Place, locate
from resnet.prepare.importers.rows import Annotations, Row
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import Dictionary
from resnet.records.framing import first_bytes
from resnet.records.sources import SPLITS, natural_order
from resnet.records.text import read_pieces

log = logging.getLogger(__name__)
_NOT_LISTS = re.compile(r"\..*|.*~|(readme|licen[cs]e).*|.*\.(md|bak|orig|log|jpe?g|png|db|ini)", re.IGNORECASE)
_TABLES = ("csv", "openimages", "json", "excel", "parquet")


def read_splits(settings: BuildSettings, dictionary: Dictionary | None, scratch: Path) -> dict[str, Annotations]:
    """By the name of the split: the training set, then those of validation and test that the input has."""
    labels, images = settings.list or settings.indexs, settings.images
    val_labels, val_images = settings.val_list or (labels if settings.val_sheet else None), settings.val_images
    for path in filter(None, (labels, val_labels, settings.test_list, images, val_images, settings.test_images)):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist; check the path")
    for path in filter(None, (images, val_images, settings.test_images)):
        if not Path(path).is_dir():
            raise UserError(f"{path} is not a folder of images; give label files with --list")
    reader = _Reader(dataclasses.replace(settings, split_column=None), dictionary, scratch)
    if not labels or settings.format == "folders":
        splits = folders.read_splits(Path(labels or images or ""), settings, dictionary)
        if splits["train"].marks and settings.split_column != NONE:
            splits |= _divided(splits["train"], settings, splits["train"].marks[0])
    else:
        splits = _marked_splits(Path(labels), settings, dictionary, scratch)
    if val_labels and settings.format != "folders":
        splits["val"] = reader.read(Path(val_labels), val_images or images, settings.val_sheet or settings.sheet)
    if settings.test_list and settings.format != "folders":
        splits["test"] = reader.read(Path(settings.test_list), settings.test_images or images, settings.sheet)
    return {split: splits[split] for split in SPLITS if split in splits}


def _marked_splits(
    labels: Path, settings: BuildSettings, dictionary: Dictionary | None, scratch: Path
) -> dict[str, Annotations]:
    """The one table of --list, divided by the column that marks its splits if it has one."""
    whole = _Reader(settings, dictionary, scratch).read(labels, settings.images, settings.sheet)
    if settings.split_column:
        return (
            {"train": whole}
            if settings.split_column == NONE
            else _divided(whole, settings, f"--split_column={settings.split_column}")
        )
    cells = whole.column
    marks = [each for each in whole.marks if not cells or len({text.casefold() for _, text in cells(each, "")}) > 1]
    if len(marks) > 1:
        raise UserError(f"{labels}: {listing(marks)} all mark splits; name one, or none, as --split_column")
    if not marks:
        return _by_paths(whole, settings)
    log.info("The column %r marks the splits; --split_column=none would train on all rows", marks[0])
    settings = dataclasses.replace(settings, split_column=marks[0])
    whole = _Reader(settings, dictionary, scratch).read(labels, settings.images, settings.sheet)
    return _divided(whole, settings, f"--split_column={marks[0]}", is_detected=True)


def _by_paths(whole: Annotations, settings: BuildSettings) -> dict[str, Annotations]:
    """If every image lies in a folder such as train or test."""

    def marked() -> Iterator[Row]:
        for row in whole.rows():
            yield row._replace(split=next(filter(None, map(split_of, row.image.split("/")[-2::-1])), None))

    found: set[str | None] = set()
    for row in (row for row in marked() if not row.problem) if not settings.indexs else ():
        if not row.split:
            return {"train": whole}
        found.add(row.split)
    if "train" not in found or len(found) < 2:
        return {"train": whole}
    log.info("The images' folders mark the splits; --split_column=none would train on all rows")
    return _divided(dataclasses.replace(whole, rows=marked), settings, "the images' folders")


def _divided(
    whole: Annotations, settings: BuildSettings, flag: str, is_detected: bool = False
) -> dict[str, Annotations]:
    def part(split: str) -> Annotations:
        return dataclasses.replace(whole, rows=lambda: (row for row in whole.rows() if (row.split or "train") == split))

    counts = collections.Counter(row.split or "train" for row in whole.rows())
    if not counts["train"]:
        raise UserError(f"{flag} puts no image in the training set; give another column, or --split_column=none")
    if is_detected and counts["val"] > counts["train"]:  # `valid` may mean that an image is sound
        raise UserError(f"most images would be for validation by {flag}; give that flag, or --split_column=none")
    for name in ("val_fraction", "folds", "val_list", "val_sheet", "test_fraction", "test_list"):
        if counts[split := "test" if name.startswith("test") else "val"] and getattr(settings, name):
            raise UserError(
                f"--{name} and the {split} set of {flag} exclude each other; drop it, or give --split_column=none"
            )
    return {split: part(split) for split in SPLITS if counts[split]}


@dataclasses.dataclass(frozen=True)
class _Reader:
    settings: BuildSettings
    dictionary: Dictionary | None
    scratch: Path

    def read(self, path: Path, images: str | None, sheet: str | None) -> Annotations:
        root, encoding = Path(images) if images else None, self.settings.encoding
        kind = self.settings.format if self.settings.format != "auto" else _detect(path, encoding)
        base = root or path.parent
        if kind in _TABLES:
            return self._read_table(self._grid(kind, path, base, sheet), root)
        if kind == "voc":
            files = _xml_files(path, encoding)
            folder = files[0].absolute().parent
            usual = (
                [root, root / "JPEGImages"]
                if root
                else [folder.parent / "JPEGImages", folder, folder.parent / "images"]
            )
            place = locate(lambda: (file.stem for file in files), files[0], usual, root)
            return _placed(voc.read_voc(files, place.folder, encoding), place)
        if kind == "cvat":
            found = cvat.read_cvat(path, base, encoding, self.settings.split_column not in (None, NONE))
            return _placed(found, locate(lambda: (row.image for row in found.rows()), path, [base], root))
        if kind == "coco":
            split = path.stem.partition("_")[2] or path.stem  # instances_train2017.json describes train2017/
            bases = [root] if root else [path.parent, path.absolute().parent.parent]
            usual = [top / below for top in bases for below in ("", split, f"images/{split}", "images", "JPEGImages")]
            place = locate(lambda: coco.first_names(path, encoding), path, usual, root)
            return _placed(coco.read_coco(path, place.folder, encoding), place)
        files = _list_files(path)
        place = locate(lambda: lists.names_in(files, encoding), path, [base], root)
        class_num = len(self.dictionary.names) if self.dictionary else self.settings.class_num
        return _placed(lists.read_lists(files, place, self.settings, class_num), place)

    def _grid(self, kind: str, path: Path, base: Path, sheet: str | None) -> Grid:
        if kind == "excel":
            return workbooks.workbook_grid(path, base, self.settings, sheet)
        if kind == "parquet":
            return parquet.parquet_grid(path, self.scratch)
        return (json_tables.json_grid if kind == "json" else delimited.text_grid)(path, self.settings.encoding)

    def _read_table(self, grid: Grid, root: Path | None) -> Annotations:
        root = grid.images or root
        base, column = root or grid.file.parent, self.settings.image_column
        usual = [base, base / "images", base / "JPEGImages"]
        try:
            table = tables.open_table(grid, base, column)
            place = locate(lambda: _names_in(table.rows(), table.image_column), grid.file, usual, root)
        except tables.NoImageColumn:  # bare ids are known for images only once their folder is
            place = locate(lambda: _names_in(grid.rows(), 0), grid.file, usual, root)
            table = tables.open_table(grid, place.folder, column, place.rename)
        table = dataclasses.replace(table, images=place.folder)
        return _placed(spreadsheets.read_table(table, self.settings, self.dictionary), place)


def _names_in(rows: Iterator[tuple[int, list[str]]], column: int) -> Iterator[str]:
    return (normalized(tables.cell(cells, column)) for _, cells in rows)


def _placed(found: Annotations, place: Place) -> Annotations:
    rename, rows, column = place.rename, found.rows, found.column
    if rename:
        found = dataclasses.replace(found, rows=lambda: (row._replace(image=rename(row.image)) for row in rows()))
    if rename and column:
        found = dataclasses.replace(found, column=lambda *named: ((rename(i), text) for i, text in column(*named)))
    understood = f"{found.understood}; image paths start from {place.folder}"
    return dataclasses.replace(found, images=place.folder, advice=place.advice, understood=understood)


def _detect(path: Path, encoding: str | None) -> str:
    if path.is_dir():
        xml = next(path.glob("*.[xX][mM][lL]"), None)
        if xml and cvat.is_cvat(xml, encoding):
            raise UserError(f"{path} holds an export of CVAT; give its file, as --list={xml}")
        if xml or (path / "Annotations").is_dir():
            return "voc"
        if any(path.glob("*.parquet")):
            return "parquet"
        if _are_yolo_boxes(_list_files(path), encoding):
            raise UserError(f"{path} holds boxes in YOLO's form, which name no images; export them as COCO or VOC")
        if other := next((file for file in _list_files(path) if _detect(file, encoding) != "list"), None):
            raise UserError(f"{other} is not an image list; give one file of labels, or a folder of lists only")
        return "list"
    signature = first_bytes(path)[:4] if path.is_file() else b""
    if signature in (*workbooks.SIGNATURES, parquet.SIGNATURE):
        return "parquet" if signature == parquet.SIGNATURE else "excel"
    if path.suffix.lower() == ".xml" or voc.annotations_folder(path):
        return "cvat" if cvat.is_cvat(path, encoding) else "voc"
    is_json = re.match(r'\s*(\{\s*"|\[\s*[{\[])', next(read_pieces(path, encoding), ""))
    if is_json or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return "coco" if not json_tables.is_json_lines(path, encoding) and coco.is_coco(path, encoding) else "json"
    return "csv" if _is_table(path, encoding) else "list"


def _are_yolo_boxes(files: list[Path], encoding: str | None) -> bool:
    lines = [line for file in files[:20] for _, line in delimited.first_lines(file, encoding)[:1]]
    return len(files) > 1 and 2 * sum(bool(re.fullmatch(r"\d+( [01]\.\d+){4,} *", line)) for line in lines) > len(lines)


def _is_table(path: Path, encoding: str | None) -> bool:
    numbered = delimited.first_lines(path, encoding)
    lines = [line.strip() for _, line in numbered]
    halves = [lists.split_line(line) for line in lines if line.strip(',;\t "') and not line.startswith("#")]
    labels = [text for _, text in halves]
    if any(lists.has_only_pairs(text) for text in labels):
        return False
    if path.suffix.lower() in (".csv", ".tsv") or delimited.spaced_header(numbered):
        return True
    if 2 * sum(bool(re.match(r"([-\d.]+\t)+", line)) and is_image_name(line) for line in lines) > len(lines):
        return True  # MXNet's lists end in the image
    rows = [re.split(r"[\t;,]", line) for line in lines]
    for heading, *classes in (row for row in rows[:10] if len(row) == len(rows[-1]) > 2):
        if tables.IMAGE_HEADINGS.fullmatch(plain(heading)) and all(classes):
            return True
    # In a .txt file, a table shows by words or lists for labels, or by a heading over each of several numbers.
    named = [text for name, text in halves if is_image_name(name) and text.strip()]
    if 2 * sum(bool(re.search(r"""^\s*[,;]?\s*"?([^\W\d]|[\[({'])""", text)) for text in named) > len(named):
        return True
    last = re.split(r"[\t;,]", labels[-1].strip(",;\t ")) if labels else []
    has_words = 2 * sum(bool(re.search(r"^\s*[,;]?[^\W\d]", text)) for text in labels[1:]) > len(labels[1:])
    has_headings = len(last) > 1 and any(len(re.findall(r"[\t;,] *\"?[^\W\d]", line)) >= len(last) for line in lines)
    is_delimited = any(re.search(r"[\t;,]", line) for line in lines[-3:])
    unsplit = [name for name, text in halves if not text and not is_image_name(name) and re.search(r"[\s;,]\D", name)]
    return (is_delimited and (has_words or has_headings)) or 2 * len(unsplit) > len(halves)


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    names = natural_order(
        file.name for file in path.iterdir() if file.is_file() and not _NOT_LISTS.fullmatch(file.name)
    )
    if not names:
        raise UserError(f"{path} holds no image list; for a folder per class, give it as --images without --list")
    return [path / name for name in names]


def _xml_files(path: Path, encoding: str | None) -> list[Path]:
    if path.is_dir():
        folder = path / "Annotations" if (path / "Annotations").is_dir() else path
        files = sorted(file for file in folder.glob("*.[xX][mM][lL]") if not file.name.startswith("."))
    elif annotations := voc.annotations_folder(path):
        files = voc.files_of_set(path, annotations, encoding)
    else:
        files = [path]
    if not files:
        raise UserError(f"{path} has no VOC annotations; give the folder of XML files")
    return files
