"""A reader for each format, and the choice among them. A reader only reports what a file says."""

import dataclasses
import logging
import re
from pathlib import Path

from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.images.paths import is_image_name
from resnet.prepare.importers.facts import Source
from resnet.prepare.importers.readers import (
    archives,
    coco,
    folders,
    json_files,
    parquet,
    sidecars,
    tables,
    text,
    xml_files,
)
from resnet.records.checks import listing
from resnet.records.dictionary import Dictionary
from resnet.records.framing import first_bytes
from resnet.records.sources import SPLITS, natural_order
from resnet.records.text import read_pieces

log = logging.getLogger(__name__)
_NO_LABELS = re.compile(r".*~|(readme|licen[cs]e).*|.*\.(md|bak|orig|log|db|ini|cache|pdf|py|ipynb)", re.IGNORECASE)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_sources(settings: BuildSettings, scratch: Path, dictionary: Dictionary | None) -> dict[str, Source]:
    def opened(path: str | None) -> Path | None:
        if path and not Path(path).exists():
            raise UserError(f"{path} does not exist; check the path")
        return archives.unpacked(Path(path), scratch) if path else None

    train_list = settings.list or settings.indexs
    val_list = settings.val_list or (settings.list if settings.val_sheet else None)
    labels = dict(zip(SPLITS, map(opened, (train_list, val_list, settings.test_list)), strict=True))
    images = dict(zip(SPLITS, map(opened, (settings.images, settings.val_images, settings.test_images)), strict=True))
    for folder in filter(None, images.values()):
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder or an archive of images; give label files with --list")
    sources = {}
    for split, path in labels.items():
        sheet = settings.val_sheet if split == "val" and settings.val_sheet else settings.sheet
        reader = _Reader(settings, scratch, images[split] or images["train"], sheet)
        if source := reader.read(path) if path else reader.beside(images[split]):
            sources[split] = source
    rest = {split: labels[split] or images[split] for split in labels if split not in sources}
    return folders.read_splits({split: path for split, path in rest.items() if path}, sources, settings, dictionary)


@dataclasses.dataclass(frozen=True)
class _Reader:
    settings: BuildSettings
    scratch: Path
    root: Path | None
    sheet: str | None

    def read(self, path: Path) -> Source | None:
        """None for a folder per class."""
        path = path.parent if path.suffix in (".yaml", ".yml") else path  # which describes a set in YOLO's form
        if not path.is_dir():
            return self._read_files(path, [path])
        if self.settings.format == "folders":
            return None
        top = path / "Annotations" if (path / "Annotations").is_dir() else path
        files = self._label_files(top)
        if not files and not self.settings.indexs and folders.subfolders(path):
            return None
        if not files:
            raise UserError(f"{path} holds no labels; give their file as --list, or a folder per class as --images")
        return self._read_sidecars(top, files) or self._read_files(top, files)

    def beside(self, images: Path | None) -> Source | None:
        """Without --list, pictures that lie in no class folder may have label files of their own."""
        if not images or self.settings.list or self.settings.indexs or folders.subfolders(images):
            return None
        return self._read_sidecars(images, self._label_files(images))

    def _label_files(self, folder: Path) -> list[Path]:
        files = folders.files_below(folder, Path(self.settings.output))
        names = (str(file) for file in files if not (is_image_name(file.name) or _NO_LABELS.fullmatch(file.name)))
        return list(map(Path, natural_order(names)))

    def _read_sidecars(self, folder: Path, files: list[Path]) -> Source | None:
        is_wanted = self.settings.format in ("auto", "sidecars") and not self.settings.indexs
        grid = sidecars.read(folder, files, self.root, self.settings) if is_wanted else None
        return tables.read(grid, self.root, self.settings) if grid else None

    def _read_files(self, path: Path, files: list[Path]) -> Source:
        encoding, kind = self.settings.encoding, self.settings.format
        for suffix, name in ((".xml", "voc"), (".parquet", "parquet")):  # these come with notes and lists beside them
            own = [file for file in files if file.suffix.lower() == suffix]
            if own and len(own) < len(files) and (kind == name or 2 * len(own) >= len(files)):
                log.info("%s: leaving out %d files beside those that end in %s", path, len(files) - len(own), suffix)
                files = own
        tried = files[:1] if files[0].suffix.lower() == ".xml" else files
        kinds = {_detect(file, encoding) for file in tried} if kind in ("auto", "folders") else {kind}
        kind = kinds.pop()
        if kinds or (len(files) > 1 and kind not in ("list", "voc", "parquet", "sidecars")):
            shown = listing([str(file.relative_to(path)) for file in files])
            raise UserError(f"{path} has {shown}; give one file of labels, or a folder of image lists only")
        if kind == "sidecars":
            raise UserError(f"no file of {path} is named like an image beside it, or in --images; check those")
        if kind == "list":
            return text.read_lists(files, self.root, encoding)
        if kind == "voc":
            return xml_files.read_voc(path, files, self.root, encoding)
        if kind in ("cvat", "coco"):
            return (xml_files.read_cvat if kind == "cvat" else coco.read)(files[0], self.root, encoding)
        if kind == "excel":
            return tables.read_workbook(files[0], self.root, self.settings, self.sheet)
        if kind == "parquet":
            return tables.read(parquet.read(path, files, self.scratch), self.root, self.settings)
        grid = (json_files.read if kind == "json" else text.read_table)(files[0], encoding)
        return tables.read(grid, self.root, self.settings)


def _detect(file: Path, encoding: str | None) -> str:
    signature = first_bytes(file)[:4] if file.is_file() else b""
    if signature in (*_WORKBOOKS, b"PAR1"):
        return "excel" if signature in _WORKBOOKS else "parquet"
    start = next(read_pieces(file, encoding), "")
    if file.suffix.lower() == ".xml" or xml_files.annotations_folder(file):
        return "cvat" if re.search(r"<annotations[\s>]", start[:1000]) else "voc"
    if re.match(r'\s*(\{\s*"|\[\s*["{\[])', start) or file.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return "coco" if not json_files.is_json_lines(file, encoding) and coco.is_coco(file, encoding) else "json"
    return "list" if text.is_list(file, encoding) else "csv"
