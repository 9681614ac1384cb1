"""Finding the table in a CSV file: its delimiter, header and column of images."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from resnet.errors import UserError, suggestion
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.records.text import read_lines

_DELIMITERS = "\t;,|"
_AFTER_IMAGE = re.compile(rf'{IMAGE_SUFFIX}"? *([{_DELIMITERS}])')
_IMAGE_HEADINGS = re.compile(r"(image|img|picture|photo|file)s?(id|name|path|file|filename|index)?|path|name|id")
_SAMPLE_ROWS = 1000

Cells = tuple[int, list[str]]  # line number, and the row


@dataclass(frozen=True)
class Table:
    file: Path
    encoding: str | None
    delimiter: str
    header: list[str] | None
    header_line: int
    image_column: int
    images: Path

    def rows(self) -> Iterator[Cells]:
        for number, cells in _rows(self.file, self.encoding, self.delimiter):
            is_comment = cells[0].startswith("#") and not (self.image_column == 0 and find_image(self.images, cells[0]))
            if number > self.header_line and not is_comment and cells != self.header:
                yield number, cells

    def sample(self) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(self.rows(), _SAMPLE_ROWS)]

    def column(self, name: str) -> int | None:
        return next((place for place, title in enumerate(self.header or ()) if plain(title) == plain(name)), None)

    def named_column(self, name: str, flag: str) -> int:
        if (place := self.column(name)) is None:
            raise UserError(f"--{flag}: {self.file} has no column {name!r}{suggestion(name, self.header or ())}")
        return place


def plain(heading: str) -> str:
    return re.sub(r"[\s_#-]", "", heading).casefold()


def cell(cells: list[str], column: int) -> str:
    """Spreadsheets leave out empty cells at the end of a row."""
    return cells[column] if column < len(cells) else ""


def open_table(file: Path, images: Path, encoding: str | None, image_column: str | None) -> Table:
    delimiter = _delimiter(file, encoding)
    sample = list(itertools.islice(_rows(file, encoding, delimiter), _SAMPLE_ROWS))
    if image_column:
        for number, cells in sample:
            if plain(image_column) in (titles := list(map(plain, cells))):
                return Table(file, encoding, delimiter, cells, number, titles.index(plain(image_column)), images)
        raise UserError(f"--image_column: {file} has no column {image_column!r}; check its header")
    first, column = _first_image(sample, images) or _below_image_heading(sample, file, images)
    above = [(number, cells) for number, cells in sample[:first] if len(cells) > 1]
    titled = [row for row in above if _IMAGE_HEADINGS.fullmatch(plain(cell(row[1], column)))]
    above = titled or [row for row in above if not row[1][0].startswith("#")]
    if not above:
        return Table(file, encoding, delimiter, None, sample[first][0] - 1, column, images)
    # Without suffixes, rows of missing images may lie between the header and the first image found.
    is_sure = titled or is_image_name(cell(sample[min(first, len(sample) - 1)][1], column))
    number, header = above[-1] if is_sure else max(above, key=lambda row: len(row[1]))
    return Table(file, encoding, delimiter, header, number, column, images)


def _first_image(sample: list[Cells], images: Path) -> tuple[int, int] | None:
    """(row, column) of the first cell that names an image. A column of files that exist beats one of URLs."""
    for place, (_, cells) in enumerate(sample[:50]):
        named = [column for column, text in enumerate(cells) if is_image_name(text)]
        # A label such as 1 may match 1.jpg, so bare ids are looked for under a fitting heading first.
        titled = [
            c for _, row in sample[:place] for c, text in enumerate(row) if _IMAGE_HEADINGS.fullmatch(plain(text))
        ]
        tried = named + titled if named or titled else [0, 1]
        found = [column for column in tried if cell(cells, column) and find_image(images, normalized(cells[column]))]
        if found or (named and not cells[0].startswith("#")):
            return place, (found or named)[0]
    return None


def _below_image_heading(sample: list[Cells], file: Path, images: Path) -> tuple[int, int]:
    for place, (_, cells) in enumerate(sample[:50]):
        for column, text in enumerate(cells):
            if len(cells) > 1 and _IMAGE_HEADINGS.fullmatch(plain(text)):
                return place + 1, column
    raise UserError(f"no column of {file} names an image in {images}; check --images, or give --image_column")


def _delimiter(file: Path, encoding: str | None) -> str:
    """The character after the image's name; else the one in most lines, and earliest in them."""
    lines = [line for _, line in itertools.islice(read_lines(file, encoding), 200) if line.strip()]
    if after := collections.Counter(found[1] for line in lines if (found := _AFTER_IMAGE.search(line))):
        return after.most_common(1)[0][0]
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines if not line.startswith("#")]
    earliest = collections.Counter(found[0] for line in bare if (found := re.search(f"[{_DELIMITERS}]", line)))
    return earliest.most_common(1)[0][0] if earliest else ","


def _rows(file: Path, encoding: str | None, delimiter: str) -> Iterator[Cells]:
    """Rows that are not blank, without empty cells at their ends."""
    # A quotation mark in a comment must not open a cell.
    lines = ((line.replace('"', "") if line.startswith("#") else line) + "\n" for _, line in read_lines(file, encoding))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            if reader.line_num > start and any(_AFTER_IMAGE.search(text) or text.endswith("\n") for text in row):
                raise csv.Error("a quotation mark is never closed")
            cells = [text.strip() for text in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}:{start}: {error}; mend the quotation marks of this row") from None
