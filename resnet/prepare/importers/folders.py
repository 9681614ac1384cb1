"""A folder per class, perhaps below a folder per split."""

import collections
import contextlib
import dataclasses
import filecmp
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import is_image_name, normalized
from resnet.prepare.importers.rows import Annotations, Row
from resnet.records.checks import listing, split_of
from resnet.records.dictionary import Dictionary, clean_name
from resnet.records.framing import first_bytes
from resnet.records.schema import is_image_file

log = logging.getLogger(__name__)
_MOST_LEVELS, _MOST_COMPARED = 4, 100_000
_MOST_STRAYS = 0.02  # the share of copies in other classes that is taken for slips
_LABEL_FILES = ("metadata.jsonl", "metadata.csv", "_classes.csv", "_annotations.*")  # of Hugging Face and Roboflow


def read_splits(root: Path, settings: BuildSettings, dictionary: Dictionary | None) -> dict[str, Annotations]:
    tree = _Tree(Path(settings.output).resolve(), dictionary.has if dictionary else lambda _: False)
    roots = tree.splits(root)
    given = {"val": (settings.val_images, settings.val_list), "test": (settings.test_images, settings.test_list)}
    splits = {"train": _read(tree.unwrapped(roots["train"]), tree, settings)}
    tree = dataclasses.replace(tree, is_class=(splits["train"].names or []).__contains__)
    for split, (images, labels) in given.items():
        own = images or (labels if settings.format == "folders" else None)
        # Many sets come with a test folder that has no labels, so it is read only on request.
        is_unused = split == "test" or own or labels or settings.val_fraction or settings.folds
        folder = roots.get(split)
        if folder and is_unused and not any(_is_within(folder, each) for pair in given.values() for each in pair):
            log.warning("Leaving out %s; to use it, give it as --test_images or --val_images", folder)
        if chosen := Path(own) if own and not (labels and settings.format != "folders") else not is_unused and folder:
            splits[split] = _read(tree.unwrapped(chosen), tree, settings)
    return splits


def _is_within(folder: Path, other: str | None) -> bool:
    return other is not None and folder.resolve().is_relative_to(Path(other).resolve())


@dataclasses.dataclass(frozen=True)
class _Tree:
    output: Path
    is_class: Callable[[str], bool]

    def folders(self, root: Path) -> list[Path]:
        return [root / name for name in _subfolders(root) if not self.output.is_relative_to((root / name).resolve())]

    def filled(self, root: Path) -> list[Path]:
        return [folder for folder in self.folders(root) if any(map(_is_image, _files_below(folder)))]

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


def _read(root: Path, tree: _Tree, settings: BuildSettings) -> Annotations:
    classes = [folder.name for folder in tree.folders(root)]
    tables = sorted(path for pattern in _LABEL_FILES for path in (*root.glob(pattern), *root.glob(f"*/{pattern}")))
    if not classes:
        raise UserError(
            f"{root} has no folder per class; give the labels with --list{f'={tables[0]}' if tables else ''}"
        )
    if tables and settings.format != "folders":
        raise UserError(
            f"{root} has a folder per class, and labels in {tables[0]}; give that as --list, or --format=folders"
        )
    below = {name for folder in classes for name in _subfolders(root / folder)}
    marks = ("the folders in each class",) if len(set(map(split_of, below)) - {None}) > 1 else ()
    if marks and settings.split_column != NONE and not all(map(split_of, below)):
        raise UserError(
            f"the classes of {root} hold {listing(sorted(below))}, not all of them splits; give --split_column=none"
        )
    single_label = settings.single_label
    originals = {} if single_label else _copies([root / name for name in classes], is_wanted=single_label is False)

    def rows() -> Iterator[Row]:
        others = [path.name for path in root.iterdir() if path.is_file() and not path.name.startswith(".")]
        for name in sorted(filter(is_image_name, others)):
            yield Row(str(root), 0, name, [], "lies in no class folder")
        skipped = []
        for folder in classes:
            for path in _files_below(root / folder):
                if _is_image(path):
                    split = split_of(path.relative_to(root).parts[1]) if marks and path.parent.name != folder else None
                    image = normalized(str(originals.get(path, path).relative_to(root)))
                    yield Row(str(root), 0, image, [(_class_name(folder), 1.0)], split=split)
                else:
                    skipped.append(path)
        if skipped:
            log.info("Passing over %d files that are not images, such as %s", len(skipped), skipped[0])

    names = in_class_order(set(map(_class_name, classes)))
    return Annotations(rows, root, f"{root}: a folder for each class", names, single_label=True, marks=marks)


def _copies(classes: list[Path], is_wanted: bool) -> dict[Path, Path]:
    """People give a picture two classes by copying it into both folders. For each such copy, the first."""
    first_of: dict[str, list[tuple[Path, Path]]] = collections.defaultdict(list)
    files = ((folder, path) for folder in classes for path in _files_below(folder) if is_image_name(path.name))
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


def _subfolders(root: Path) -> list[str]:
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


def _is_image(path: Path) -> bool:
    return is_image_name(path.name) or (path.is_file() and is_image_file(first_bytes(path)))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
