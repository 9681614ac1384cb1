"""The labelled pictures of each split, where the input itself says which split a picture is in."""

import collections
import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX
from resnet.prepare.importers.answers import Label
from resnet.prepare.importers.columns import Roles
from resnet.prepare.importers.facts import Column, Fact, Source, cell, named_columns
from resnet.prepare.importers.headings import split_in
from resnet.records.checks import listing, split_of
from resnet.records.sources import SPLITS

log = logging.getLogger(__name__)
_SUFFIX = re.compile(rf"(\{{[^{{}}]*\}})?({IMAGE_SUFFIX})?$")  # with the ends of its channels' files


class Row(NamedTuple):
    file: str
    line: int
    image: str
    labels: list[Label]
    problem: str | None = None  # why the row is rejected
    split: str | None = None
    repeats: int = 0  # later rows of this image that were joined to it


Rows = Callable[[], Iterator[Row]]


@dataclasses.dataclass(frozen=True)
class Annotations:
    rows: Rows  # may be called again
    uses: Callable[[], collections.Counter[int | str]]  # of each class index or name, in all splits of the source
    images: Path
    understood: str  # the file, its format, and what became of each column
    names: list[str] | None  # classes that the source declares, in its order
    by_name: bool  # else labels are indices
    single_label: bool
    class_num: int | None  # the length of the source's vectors
    is_partial: bool  # a class that an image's rows do not mention is unknown
    advice: str  # where else the images may be
    column: Callable[[str, str], Iterator[tuple[str, str]]]  # (heading, flag) to each image and its cell
    left_out: tuple[str, ...]  # the headings of the columns that hold no labels
    marked_by: str | None  # the flag that names the column of splits
    class_columns: Sequence[str]
    choices: Sequence[str] = ()  # the questions that have one answer a picture


def choose_mark(source: Source, roles: Roles, settings: BuildSettings) -> Column | None:
    """The column that marks the splits. One of fold numbers does not, and neither does a scan's `phase`."""
    if (name := settings.split_column) or settings.indexs:
        return roles.columns[named_columns(source, name, "split_column")[0]] if name and name != NONE else None
    marks = [
        column
        for column in roles.marks
        if len({text.casefold() for text in column.texts}) > 1
        if re.search("split|partition", column.key) or any(split_in(column.heading, text) for text in column.texts)
    ]
    if len(marks) > 1:
        titles = listing([column.title for column in marks])
        raise UserError(f"{source.path}: {titles} all mark splits; name one, or none, as --split_column")
    return marks[0] if marks else None


def split_of_fact(fact: Fact, mark: Column) -> str:
    if found := "train" if fact.problem else split_in(mark.heading, text := cell(fact.cells, mark.index)):
        return found
    raise UserError(
        f"{fact.file}:{fact.line or fact.picture}: {mark.title!r} marks the splits, but is {text[:40]!r}; "
        "write train, val or test, or give --split_column=none"
    )


def divide(
    read: dict[str, Annotations], lists: Mapping[str, Source], settings: BuildSettings
) -> dict[str, Annotations]:
    """`lists` name held-out pictures without their labels, which the training set's file has."""
    whole = read["train"]
    marks = whole.marked_by
    if not (marks or settings.split_column or settings.indexs) and settings.list and _lie_in_split_folders(whole):
        marks, marked = "the images' folders", whole.rows
        whole = dataclasses.replace(whole, rows=lambda: (row._replace(split=_folder(row)) for row in marked()))
    counts = (
        collections.Counter(row.split or "train" for row in whole.rows()) if marks else collections.Counter(["train"])
    )
    if marks:
        _check_marks(counts, marks, settings)
    if lists:
        whole = dataclasses.replace(whole, rows=_held_out(whole.rows, lists))

    def part(split: str) -> Annotations:
        return dataclasses.replace(whole, rows=lambda: (row for row in whole.rows() if (row.split or "train") == split))

    parts = read | ({split: part(split) for split in (*counts, *lists)} if marks or lists else {})
    return {split: parts[split] for split in SPLITS if split in parts}


def _folder(row: Row) -> str | None:
    return next(filter(None, map(split_of, row.image.split("/")[-2::-1])), None)


def _lie_in_split_folders(whole: Annotations) -> bool:
    found = set()
    for split in (_folder(row) for row in whole.rows() if not row.problem):
        if not split:
            return False
        found.add(split)
    return "train" in found and len(found) > 1


def _check_marks(counts: collections.Counter[str], marks: str, settings: BuildSettings) -> None:
    if not counts["train"]:
        raise UserError(f"{marks} puts no image in the training set; give another column, or --split_column=none")
    if "valid" in marks.lower() and not settings.split_column and counts["val"] > counts["train"]:  # or "is sound"
        raise UserError(f"most images would be for validation by {marks}; give that flag, or --split_column=none")
    for name in ("val_fraction", "folds", "val_list", "val_sheet", "test_fraction", "test_list"):
        if counts[split := "test" if name.startswith("test") else "val"] and getattr(settings, name):
            raise UserError(
                f"--{name} and the {split} set of {marks} exclude each other; drop it, or give --split_column=none"
            )
    log.info("The splits follow %s; --split_column=none would train on all images", marks)


def _held_out(rows: Rows, lists: Mapping[str, Source]) -> Rows:
    """A list may name a picture without its suffix, and with more or fewer of its folders."""
    listed = [(fact.picture, split, fact) for split, source in lists.items() for fact in source.facts()]
    wanted = {tail for name, _, _ in listed for tail in _tails(name)}
    whole, ending_in = collections.defaultdict(set), collections.defaultdict(set)
    for row in rows():
        whole[(tails := _tails(row.image))[0]].add(row.image)
        for tail in wanted.intersection(tails):
            ending_in[tail].add(row.image)
    split_of_picture: dict[str, str] = {}
    strays = []
    for name, split, fact in listed:
        tails = _tails(name)
        pictures = whole[tails[0]] or ending_in[tails[0]] or next(filter(None, map(whole.get, tails)), set())
        if len(found := sorted({name} & pictures or pictures)) > 1:
            raise UserError(f"{fact.file}:{fact.line}: {name!r} could be any of {listing(found)}; write its whole path")
        if found and split_of_picture.setdefault(found[0], split) != split:
            raise UserError(f"{name!r} is in both --val_list and --test_list; take it out of one")
        if not found:
            strays.append(
                Row(fact.file, fact.line, name, [], "has no labels, here or in the training set's file", split)
            )
    if lacking := sorted(lists.keys() - set(split_of_picture.values())):
        raise UserError(
            f"{lists[lacking[0]].path} has no labels, and those of the training set are for none of its images; "
            f"give --{lacking[0]}_list a file with labels, or score such images with `resnet predict`"
        )

    def divided() -> Iterator[Row]:
        yield from (row._replace(split=split_of_picture.get(row.image, row.split)) for row in rows())
        yield from strays

    return divided


def _tails(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c` for `a/b/c.jpg`."""
    parts = _SUFFIX.sub("", path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
