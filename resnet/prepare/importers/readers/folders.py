"""A folder per class, perhaps below a folder per split."""

import collections
import contextlib
import dataclasses
import filecmp
import functools
import itertools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers.facts import Fact, Source
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import Dictionary, clean_name
from resnet.records.framing import first_bytes
from resnet.records.schema import is_image_file

log = logging.getLogger(__name__)
_MOST_LEVELS, _MOST_COMPARED = 4, 100_000
_MOST_STRAYS = 0.02  # the share of copies in other classes that is taken for slips
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".jsonl")


def read_splits(
    given: Mapping[str, Path], read: Mapping[str, Source], settings: BuildSettings, dictionary: Dictionary | None
) -> dict[str, Source]:
    """The sources that are `read`, with those of the `given` folders and of the splits' folders in the first."""
    tree = _Tree(Path(settings.output).resolve(), dictionary.has if dictionary else lambda _: False)
    roots = tree.splits(given["train"]) if "train" in given else {}
    sources = {"train": _read(tree.unwrapped(roots["train"]), tree, settings) if roots else read["train"], **read}
    tree = dataclasses.replace(tree, is_class=sources["train"].names.__contains__)
    for split in ("val", "test"):
        # Many sets come with a test folder that has no labels, so it is read only on request.
        is_unused = split == "test" or split in given or split in read or settings.val_fraction or settings.folds
        named = [Path(each).resolve() for each in (*given.values(), settings.val_images, settings.test_images) if each]
        if split in roots and is_unused and not any(map(roots[split].resolve().is_relative_to, named[1:])):
            log.warning("Leaving out %s; to use it, give it as --test_images or --val_images", roots[split])
        if folder := given.get(split) or (not is_unused and roots.get(split)):
            sources[split] = _read(tree.unwrapped(folder), tree, settings)
    return sources


@dataclasses.dataclass(frozen=True)
class _Tree:
    output: Path
    is_class: Callable[[str], bool]

    def folders(self, root: Path) -> list[Path]:
        return [root / name for name in subfolders(root) if not self.output.is_relative_to((root / name).resolve())]

    def filled(self, root: Path) -> list[Path]:
        return [folder for folder in self.folders(root) if any(map(_is_image, files_below(folder)))]

    def is_level(self, folder: Path) -> bool:
        """Whether this holds folders rather than images, so that it may be above the classes."""
        if self.is_class(_class_name(folder.name)) or not self.folders(folder):
            return False
        loose = itertools.islice((path for path in folder.iterdir() if is_image_name(path.name)), 3)
        return len(list(loose)) < min(3, len(self.folders(folder)))

    def unwrapped(self, root: Path) -> Path:
        """Archives unpack into a folder of their own, and sets keep their images beside folders of other things."""
        inner = root
        for _ in range(_MOST_LEVELS):
            filled = self.filled(inner)
            if (
                len(filled) != 1
                or not self.is_level(filled[0])
                or split_of(filled[0].name) not in (None, split_of(root.name))
            ):
                is_known = any(split_of(folder.name) or self.is_class(_class_name(folder.name)) for folder in filled)
                return inner if len(filled) > 1 or is_known else root
            inner = filled[0]
        return root

    def titled_splits(self, folders: list[Path]) -> dict[Path, str | None]:
        """The splits of folders such as pets_train and pets_val, whose names differ in nothing else."""
        words = {folder: set(re.split(r"[\W_]+", folder.name)) for folder in folders}
        shared = set.intersection(*words.values()) if words else set()
        found = {folder: split_of(" ".join(own - shared)) for folder, own in words.items()}
        return found if all(found.values()) and all(map(self.is_level, folders)) else {}

    def splits(self, root: Path) -> dict[str, Path]:
        root = self.unwrapped(root)
        filled = self.filled(root)
        named, titled = collections.defaultdict(list), self.titled_splits(filled)
        for folder in sorted(filled, key=lambda folder: folder.name not in ("train", "val", "validation", "valid")):
            named[split_of(folder.name) or titled.get(folder)].append(folder)
        is_split = named["val"] or named["test"] or len(filled) == 1
        trains = list(filter(self.folders if is_split else self.is_level, named["train"]))
        # A train with folders of its own beside a bus is a class, unless it is spelt as most sets spell their split.
        if not trains or (named[None] and not (named["val"] or named["test"] or trains[0].name == "train")):
            return {"train": root}
        if len(trains) > 1 and trains[0].name != "train":
            raise UserError(f"{root} has {listing([one.name for one in trains])}; give one of them as --images")
        found = {"train": trains[0]} | {split: named[split][0] for split in ("val", "test") if named[split]}
        if "val" in found and not self.folders(found["val"]):
            raise UserError(
                f"{found['val']} has no folder per class; give its labels with --val_list, or --images={trains[0]}"
            )
        if others := [folder.name for folder in filled if folder not in found.values()]:
            log.warning("Leaving out %s of %s, since the classes are taken from %s", listing(others), root, trains[0])
        return found


def _read(root: Path, tree: _Tree, settings: BuildSettings) -> Source:
    classes = [folder.name for folder in tree.folders(root)]
    loose = sorted(path for path in root.iterdir() if path.is_file() and not _is_hidden(path.name))
    facts = [Fact(str(root), 0, path.name, [], "lies in no class folder") for path in loose if is_image_name(path.name)]
    others = [path for path in loose if not is_image_name(path.name)]
    originals = (
        {} if settings.single_label else _copies([root / name for name in classes], settings.single_label is False)
    )
    for folder in classes:
        cells = functools.cache(lambda inner, name=folder: [_class_name(name), inner])  # shared, to save memory
        for path in files_below(root / folder):
            if _is_image(path):
                picture, inner = originals.get(path, path).relative_to(root), path.relative_to(root).parts[1:-1]
                facts.append(Fact(sys.intern(str(root)), 0, normalized(str(picture)), cells("".join(inner[:1]))))
            else:
                others.append(path)
    table = next(filter(_may_hold_labels, others), None)
    if not classes:
        raise UserError(f"{root} has no folder per class; give the labels with --list{f'={table}' if table else ''}")
    below = {fact.cells[1] for fact in facts if fact.cells}
    has_splits = len(set(map(split_of, below)) - {None}) > 1
    if table and settings.format != "folders":
        raise UserError(
            f"{root} has a folder per class, and labels in {table}; give that as --list, or --format=folders"
            + ("" if table.suffix.lower() in _TABLES else ". For a file beside each image, give the whole folder")
        )
    if (
        len(below) > 1
        and all(re.fullmatch(r"\D+", name) for name in below)
        and not has_splits
        and settings.format != "folders"
    ):
        raise UserError(
            f"the folders of {root} hold {listing(sorted(below))}, which may be the classes; give one of those folders "
            f"as --images, or --format=folders if the classes are {listing(classes)}"
        )
    if others:
        log.info("Passing over %d files that are not images, such as %s", len(others), others[0])
    names = [] if settings.tag_separator not in (None, NONE) else in_class_order(set(map(_class_name, classes)))
    headings = ["", "split" if has_splits else "subfolders"]
    return Source(
        root, "a folder for each class", facts.__iter__, headings, root, questions=[0], names=names, separator=NONE
    )


def _may_hold_labels(file: Path) -> bool:
    """A table, a file that is named after a picture, or one that names pictures."""
    if file.suffix.lower() in _TABLES or find_image(file.parent, file.stem):
        return file.suffix.lower() in (*_TABLES, ".txt", ".json", ".cls", ".tags", ".xmp")
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return file.suffix.lower() in (".json", ".xml") and bool(re.search(IMAGE_SUFFIX.encode(), opened.read(1 << 16)))
    return False


def _copies(classes: list[Path], is_wanted: bool) -> dict[Path, Path]:
    """People give a picture two classes by copying it into both folders. For each such copy, the first."""
    first_of: dict[str, list[tuple[Path, Path]]] = collections.defaultdict(list)
    files = ((folder, path) for folder in classes for path in files_below(folder) if is_image_name(path.name))
    originals, count = {}, 0
    for folder, path in itertools.islice(files, None if is_wanted else _MOST_COMPARED):
        count += 1
        with contextlib.suppress(OSError):  # the build names what cannot be read
            alike = first_of[f"{path.stat().st_size} {path.name}"]
            same = (other for its, other in alike if its != folder and filecmp.cmp(other, path, shallow=False))
            if first := next(same, None):
                originals[path] = first
            else:
                alike.append((folder, path))
    if not is_wanted and len(originals) > _MOST_STRAYS * count:
        copy, first = next(iter(originals.items()))
        raise UserError(
            f"{first} and {copy} are one picture in two classes ({len(originals)} files are such copies); give "
            "--nosingle_label if a picture has all the classes that it lies in, or --single_label to keep each copy"
        )
    return originals if is_wanted else {}


def subfolders(root: Path) -> list[str]:
    return sorted(path.name for path in root.iterdir() if path.is_dir() and not _is_hidden(path.name))


def in_class_order(names: set[str]) -> list[str]:
    """As other tools sort class folders, but numbers by their value."""
    return sorted(names, key=lambda name: (int(name), name)) if all(map(str.isdecimal, names)) else sorted(names)


def _class_name(folder: str) -> str:
    return clean_name(os.fsencode(folder).decode(errors="replace"))


def files_below(folder: Path, output: Path | None = None) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    seen = {os.path.realpath(output)} - {os.path.realpath(folder)} if output else set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back to a folder above
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        yield from (Path(parent, name) for name in sorted(files) if not _is_hidden(name))


def _is_image(path: Path) -> bool:
    return is_image_name(path.name) or (path.is_file() and is_image_file(first_bytes(path)))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
