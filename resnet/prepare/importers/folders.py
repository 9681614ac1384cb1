"""A folder per class."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from resnet.errors import UserError
from resnet.images.paths import is_image_name, normalized
from resnet.prepare.importers.rows import Annotations, Row
from resnet.records.dictionary import clean_name
from resnet.records.framing import first_bytes
from resnet.records.schema import is_image_file

log = logging.getLogger(__name__)


def read_folders(root: Path, output: Path) -> Annotations:
    classes = [name for name in subfolders(root) if not output.resolve().is_relative_to((root / name).resolve())]
    if not classes:
        raise UserError(f"{root} has no folder per class; give the labels with --list")

    def rows() -> Iterator[Row]:
        others = [path.name for path in root.iterdir() if path.is_file() and not path.name.startswith(".")]
        for name in sorted(filter(is_image_name, others)):
            yield Row(str(root), 0, name, [], "lies in no class folder")
        skipped = []
        for folder in classes:
            for path in _files_below(root / folder):
                if is_image_name(path.name) or _starts_like_an_image(path):
                    yield Row(str(root), 0, normalized(str(path.relative_to(root))), [(_class_name(folder), 1.0)])
                else:
                    skipped.append(path)
        if skipped:
            log.info("Passing over %d files that are not images, such as %s", len(skipped), skipped[0])

    return Annotations(rows, root, names=in_class_order(set(map(_class_name, classes))), single_label=True)


def subfolders(root: Path) -> list[str]:
    return sorted(path.name for path in root.iterdir() if path.is_dir() and not _is_hidden(path.name))


def in_class_order(names: set[str]) -> list[str]:
    """As other tools sort class folders, but numbers by their value."""
    return sorted(names, key=lambda name: (int(name), name)) if all(map(str.isdecimal, names)) else sorted(names)


def _class_name(folder: str) -> str:
    return clean_name(os.fsencode(folder).decode(errors="replace"))


def _files_below(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back to a folder above
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (Path(parent, name) for name in sorted(files) if not _is_hidden(name))


def _starts_like_an_image(path: Path) -> bool:
    return path.is_file() and is_image_file(first_bytes(path))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
