"""What a reader gives: what the input says of each picture, as text, and where it says so."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from resnet.config.build import NONE, BuildSettings
from resnet.errors import UserError, suggestion
from resnet.prepare.importers.values import MISSING, SIGNS, is_class_value, is_number, plain
from resnet.records.dictionary import Dictionary

Rows = Mapping[tuple[str, ...], int]  # how many rows have these cells, or these words
_MOST_TEXTS = 100_000  # different cells of one column that are looked at
_MOST_TEXTS_IN_ALL, _CHUNK = 1_000_000, 256
SPILT = "more cells than the table has columns; quote a cell that holds ',' or ';'"
_MOST_SLIPS = 0.02  # the share of a column's cells that may be mistyped


class Fact(NamedTuple):
    file: str
    line: int  # 0 where the format has no lines
    picture: str
    cells: list[str]  # the answers, qualifiers, groups and splits, under the source's headings
    problem: str | None = None  # why the picture is rejected


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str  # the format, in words
    facts: Callable[[], Iterator[Fact]]  # may be called again
    headings: Sequence[str]  # all empty in a table without a header
    root: Path | None  # the folder of the pictures, if the user or the format says which it is
    folders: Sequence[Path] = ()  # other places where this format keeps them
    picture: int | None = None  # the column that names the picture
    questions: Sequence[int] = ()  # the columns of labels, where the format says which they are
    spare: Sequence[int] = ()  # columns that are read only if --tag_column names them
    names: Sequence[str] = ()  # the classes that the input declares
    ids: Mapping[str, Mapping[int, str]] = field(default_factory=dict)  # their numbers, by heading; "" is any
    separator: str | None = None  # between the tags of a cell, where the format says what it is
    are_objects: bool = False  # a picture may show several, so one each does not make a single-label set


@dataclass
class Column:
    index: int
    heading: str
    texts: collections.Counter[str]  # how many rows have each cell

    @property
    def title(self) -> str:
        return self.heading or f"column {self.index + 1}"

    @functools.cached_property
    def key(self) -> str:
        return plain(self.heading)

    @property
    def stem(self) -> str:
        """The same for `label`, `label2` and `label.1`."""
        return self.key.rstrip(".0123456789")

    @functools.cached_property
    def filled(self) -> list[str]:
        return [text for text in self.texts if text not in MISSING and text not in ("", "[]", "{}")]

    @functools.cached_property
    def holds_values(self) -> bool:
        """Whether this can say how present a class is. One number above 1 makes it a grade, however rare that is."""
        odd = [text for text in self.filled if not is_class_value(text)]
        slips, is_sex = sum(map(self.texts.__getitem__, odd)), {"m", "f"} <= set(map(str.lower, self.filled))
        are_few = slips <= max(1.0, _MOST_SLIPS * self.texts.total()) and len(odd) < len(self.filled)
        return not odd or (are_few and not is_sex and not any(text.lstrip("+-.")[:1].isdigit() for text in odd))

    @property
    def holds_tags(self) -> bool:
        """Words such as `positive` and `negative` count as tags too."""
        return not self.holds_values or any(text.lower() in SIGNS for text in self.filled)


@dataclass(frozen=True)
class Question:
    """The columns that hold the answers to one question, such as `tags`, or `label` and `label2`."""

    source: Source
    columns: list[Column]
    settings: BuildSettings
    dictionary: Dictionary | None

    def cells(self, cells: list[str]) -> tuple[str, ...]:
        """A comma without quotes spills the last column's tags into further cells. Raises ValueError for another's."""
        own = [cell(cells, column.index) for column in self.columns]
        if len(cells) > (width := len(self.source.headings)):
            if self.columns[-1].index != width - 1 or len({is_number(text) for text in cells[width - 1 :] if text}) > 1:
                raise ValueError(SPILT)
            own += cells[width:]
        return tuple(own)

    @functools.cached_property
    def rows(self) -> Rows:
        if self.source.picture is None and len(self.columns) == 1:  # only a table's cells can spill
            return {(text,): count for text, count in self.columns[0].texts.items()}
        rows: collections.Counter[tuple[str, ...]] = collections.Counter()
        for fact in itertools.takewhile(lambda _: len(rows) <= _MOST_TEXTS, self.source.facts()):
            try:
                rows[self.cells(fact.cells)] += not fact.problem
            except ValueError:
                # If it is the tags that spill, rejecting such rows would drop exactly the pictures with several.
                is_note = any(" " in text for text in fact.cells[len(self.source.headings) - 1 :])
                if not is_note or cell(fact.cells, self.columns[-1].index + 1) in self.columns[-1].texts:
                    raise UserError(f"{fact.file}:{fact.line}: {SPILT}") from None
        return +rows

    @functools.cached_property
    def ids(self) -> Mapping[int, str]:
        return self.source.ids.get(self.columns[0].heading) or self.source.ids.get("", {})

    @functools.cached_property
    def known(self) -> Dictionary | None:
        return Dictionary(list(dict.fromkeys(self.ids.values()))) if self.ids else self.dictionary

    def knows(self, name: str) -> bool:
        return bool(self.known and (self.known.has(name) or self.known.has(f"{self.columns[0].heading}={name}")))


def cell(cells: Sequence[str], index: int) -> str:
    """Spreadsheets leave out empty cells at the end of a row."""
    return cells[index] if index < len(cells) else ""


def survey(source: Source) -> list[Column]:
    """Count the cells of every column over all rows, so that what stands far down in a file is noticed too."""
    columns = [Column(index, heading, collections.Counter()) for index, heading in enumerate(source.headings)]
    most = min(_MOST_TEXTS, _MOST_TEXTS_IN_ALL // max(len(columns), 1) + 20)
    rows = (fact.cells for fact in source.facts() if not fact.problem and len(fact.cells) <= len(columns))
    while any(len(column.texts) < most for column in columns) and (chunk := list(itertools.islice(rows, _CHUNK))):
        padded = (cells + [""] * (len(columns) - len(cells)) for cells in chunk)
        for column, texts in zip(columns, zip(*padded, strict=True), strict=True):
            if len(column.texts) < most:
                column.texts.update(texts)
    return columns


def named_columns(source: Source, names: str | None, flag: str) -> list[int]:
    """The columns that a flag names, by heading or by number from 1. Without `flag`, unknown names are passed over."""
    headings = list(enumerate(source.headings))
    indices = {str(index + 1): index for index, _ in headings} | {plain(text): index for index, text in headings[::-1]}
    asked = [] if not names else [names] if plain(names) in indices else list(filter(None, names.split(",")))
    if flag and (unknown := [name for name in asked if plain(name) not in indices and name != NONE]):
        raise UserError(
            f"--{flag}: {source.path} has no column {unknown[0]!r}{suggestion(unknown[0], source.headings)}"
        )
    return [indices[plain(name)] for name in asked if plain(name) in indices and name != NONE]
