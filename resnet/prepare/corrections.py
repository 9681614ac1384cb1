"""A table of corrections, which overrules the label files without changing them, and may add pictures."""

import collections
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.images.paths import find_image, normalized
from resnet.prepare.importers.facts import cell
from resnet.prepare.importers.readers.text import read_table
from resnet.prepare.importers.splits import Annotations
from resnet.prepare.importers.values import class_value, is_class_value, plain
from resnet.prepare.labels import Classes
from resnet.prepare.spool import Entry, Shuffled, Spool
from resnet.records.catalog import key_of
from resnet.records.dictionary import Dictionary, clean_name
from resnet.records.schema import IGNORE, Layout
from resnet.records.text import unescape_formula

log = logging.getLogger(__name__)
COLUMNS = ("image", "class", "label", "new")
_WORDS = {1.0: "present", 0.0: "absent", IGNORE: "unknown"}


class Correction(NamedTuple):
    image: str
    class_index: int | None  # Only a new picture that has no class lacks one.
    value: float
    is_new: bool  # The label files need not list the picture.

    @property
    def label(self) -> str:
        return "" if self.class_index is None else _WORDS.get(self.value, f"{self.value:g}")


def read_corrections(
    path: Path, dictionary: Dictionary | None, class_num: int, encoding: str | None
) -> dict[Correction, int]:
    """Each correction with its line."""
    found: dict[Correction, int] = {}
    said: dict[tuple[str, int | None], Correction] = {}
    for line, (image, name, label, new) in _cells(path, encoding):
        if unknown := [cell for cell in (label, new) if not is_class_value(cell)]:
            raise UserError(
                f"{path}:{line}: cannot read {unknown[0][:40]!r}; "
                "write present or absent as the label, and yes or nothing as new"
            )
        try:
            is_new = class_value(new) == 1
            if not image or not ((name and label) or (is_new and not name and not label)):
                raise ValueError("a row needs an image, a class, and present or absent as its label")
            index = _index_of(name, dictionary, class_num) if name else None
            correction = Correction(normalized(unescape_formula(image)), index, class_value(label), is_new)
        except ValueError as error:
            raise UserError(f"{path}:{line}: {error}; mend or delete the row") from None
        if (first := said.setdefault(correction[:2], correction)).value != correction.value:
            raise UserError(
                f"{path}:{line}: {name!r} is {correction.label} in {image!r}, but {first.label} on line "
                f"{found[first]}; delete one of the rows"
            )
        found.setdefault(correction, line)
    return found


def _cells(path: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    """The rows below the header, in the order of COLUMNS. Other columns are the user's notes."""
    grid = read_table(path, encoding)
    rows, needed = grid.rows(), set(COLUMNS[:3])
    header = grid.header or next((cells for _, cells in rows if needed <= set(map(plain, cells))), [])
    if not needed <= set(headings := list(map(plain, header))):
        raise UserError(f"{path} is no table of corrections; its first line must be image,class,label")
    if twice := [name for name in COLUMNS if headings.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}; delete or rename one")
    if {"rank", "score"} <= set(headings):
        raise UserError(
            f"{path} lists suspects with the labels that they have now; save corrections from review.html, "
            "or write the right labels in this file and delete its column score"
        )
    for line, cells in rows:
        own = [cell(cells, headings.index(name)) if name in headings else "" for name in COLUMNS]
        is_comment = cells[0].startswith("#") and not (own[1] and own[2].lower() in _WORDS.values())
        if cells != header and not is_comment:
            if len(cells) > len(header):
                raise UserError(f"{path}:{line}: the row has more cells than the header; put names in quotation marks")
            yield line, own


def _index_of(name: str, dictionary: Dictionary | None, class_num: int) -> int:
    """A number counts from 0, as in a model, whatever --label_offset says of the label files."""
    number = int(name) if name.isdecimal() else class_num
    index = dictionary.index_of(clean_name(name)) if dictionary else number
    if index >= class_num:
        raise ValueError(f"{name!r} is not a class; their numbers run from 0 to {class_num - 1}")
    return index


@dataclass(frozen=True)
class Corrections:
    """Those of one build. Each picture has the name that its record will have."""

    path: Path
    lines: dict[Correction, int]
    added: frozenset[str]  # No label file lists these pictures.
    questions: Sequence[Sequence[int]]  # A picture has exactly one class of each.

    def by_image(self) -> dict[str, list[Correction]]:
        found = collections.defaultdict(list)
        for correction in self.lines:
            found[correction.image].append(correction)
        return dict(found)

    def new_entries(self, spool: Spool) -> Iterator[Entry]:
        for image, own in self.by_image().items():
            if image in self.added:
                yield Entry(image, self._corrected([], own, spool.classes), 0, self.lines[own[0]])

    def apply(self, spool: Spool, sources: Sequence[Shuffled]) -> list[tuple[int, list[int] | None]]:
        """Return the key of each picture that differs, with the classes that it had, or None if it was added."""
        before: list[tuple[int, list[int] | None]] = []
        changed = set()
        for image, own in self.by_image().items():
            key = key_of(image.encode(errors="surrogateescape"))
            if image in self.added:
                before.append((key, None))
                continue
            if not (places := list(spool.places_of(image, sources))):
                raise UserError(
                    f"{self.path}:{self.lines[own[0]]}: the label files' row for {image!r} is rejected; mend it there"
                )
            for source, place, entry in places:
                if (labels := self._corrected(entry.labels, own, spool.classes)) != entry.labels:
                    spool.replace(source, place, entry._replace(labels=labels))
                    before.append((key, [index for index, value in entry.labels if is_present(value)]))
                    changed.add(image)
        # The records keep the table for the next review, so rows that only confirm a label count too.
        spool.content.update(ascii(sorted(map(ascii, self.lines))).encode())
        log.info("%s changes the labels of %d pictures, and adds %d", self.path, len(changed), len(self.added))
        return before

    def _corrected(
        self, labels: Sequence[tuple[int, float]], own: Sequence[Correction], classes: Classes
    ) -> list[tuple[int, float]]:
        said = {each.class_index: each.value for each in own if each.class_index is not None}
        place = f"{self.path}:{self.lines[own[0]]}: {own[0].image!r}"
        is_single = classes.layout is Layout.SINGLE
        wanted = {} if is_single and 1 in said.values() else dict(labels)
        for answers in self.questions:
            if (given := sum(said.get(index) == 1 for index in answers)) > 1:
                raise UserError(f"{place} would have several answers to one question; mark only one as present")
            if given or not any(said.get(index, wanted.get(index, 0)) > 0 for index in answers):
                wanted |= dict.fromkeys(answers, 0.0 if given else IGNORE)
        wanted |= said
        if is_single and [value for value in wanted.values() if value] != [1]:
            raise UserError(f"{place} would not have exactly one class; mark one as present, or give --nosingle_label")
        plain_classes = dataclasses.replace(classes, offset=0, numbers=collections.Counter())
        resolved = plain_classes.resolve(list(wanted.items()))
        for index, value in resolved:
            if classes.names and said.get(index, value) <= 0 < value:
                raise UserError(
                    f"{place} keeps a class below {classes.names[index]!r}, which --add_ancestors makes present; "
                    "mark that class as absent too"
                )
        return resolved


def no_labels() -> Annotations:
    """What stands for the label files when the corrections add every picture."""

    def column(heading: str, flag: str) -> Iterator[tuple[str, str]]:
        raise UserError(f"--{flag}={heading} names a column of --list; give that, or drop the flag")

    return Annotations(
        rows=lambda: iter(()),
        uses=collections.Counter,
        images=Path.cwd(),
        understood="The corrections are the only labels; image paths start from the working folder",
        names=None,
        by_name=True,
        single_label=False,
        class_num=None,
        is_partial=False,
        advice="",
        column=column,
        left_out=(),
        marked_by=None,
        class_columns=(),
    )


def match_corrections(
    path: Path, splits: Mapping[str, Annotations], classes: Classes, encoding: str | None
) -> Corrections:
    """A picture is named as in the label files. A new one's path is absolute, or starts where theirs do."""
    read, root = read_corrections(path, classes.dictionary, classes.count, encoding), splits["train"].images
    new = {each.image for each in read if each.is_new}
    spellings = {each.image: _below(root, each.image) for each in read}
    wanted, listed = {*spellings, *spellings.values()}, collections.defaultdict(set)
    for split in splits.values():
        for row in split.rows():
            if row.image in wanted:
                listed[row.image].add(split.images)
    lines: dict[Correction, int] = {}
    for correction, line in read.items():
        image = correction.image if correction.image in listed else spellings[correction.image]
        if len(listed.get(image, ())) > 1:
            raise UserError(f"{path}:{line}: several splits have a picture {image!r}; correct it in its label file")
        if image not in listed and correction.image not in new:
            raise UserError(
                f"{path}:{line}: the label files do not list {image!r}{_similar(image, splits)}; name it as they do, "
                "or add it to training with yes in a column named new"
            )
        if image not in listed and not find_image(root, image):
            raise UserError(f"{path}:{line}: the new picture {root / image} does not exist; correct its path")
        lines.setdefault(correction._replace(image=image, is_new=image not in listed), line)
    _check_spellings(path, lines)
    questions = list(map(classes.dictionary.answers_to, splits["train"].choices)) if classes.dictionary else []
    return Corrections(path, lines, frozenset(each.image for each in lines if each.is_new), questions)


def _below(root: Path, image: str) -> str:
    """So that records and later corrections stay right when the pictures' folder moves."""
    for top in (Path(os.path.abspath(root)), root.resolve()):  # noqa: PTH100
        if Path(image).is_relative_to(top):
            return Path(image).relative_to(top).as_posix()
    return image


def _similar(image: str, splits: Mapping[str, Annotations]) -> str:
    stem = Path(image).stem.casefold()
    rows = (row for split in splits.values() for row in split.rows())
    same = next((row.image for row in rows if Path(row.image).stem.casefold() == stem), None)
    return f" but {same!r}" if same else ""


def _check_spellings(path: Path, lines: Mapping[Correction, int]) -> None:
    """A picture's absolute and relative paths may contradict each other too."""
    said: dict[tuple[str, int | None], Correction] = {}
    for each, line in lines.items():
        if (first := said.setdefault(each[:2], each)) != each:
            raise UserError(f"{path}:{line}: the row contradicts line {lines[first]}; delete one of them")
