"""Finding the table in a grid: its header and its column of images."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from resnet.errors import UserError, suggestion
from resnet.images.paths import find_image, is_image_name, normalized
from resnet.prepare.importers.grids import Cells, Grid
from resnet.prepare.importers.literals import plain
from resnet.prepare.importers.rows import is_class_value

Rename = Callable[[str], str]
IMAGE_HEADINGS = re.compile(r"(image|img|picture|photo|file)s?(id|name|path|file|filename|index)?|path|name|id")
TAG_HEADINGS = re.compile(r"(finding|class)?(tag|label|class|classe|category|categorie|target|attributeid)s?(name)?")
# Words for what several pictures may show, and so for what a split must not divide.
PERSONS = "patient|subject|participant|donor|subj|sub|pat"
SUBJECTS = "case|study|exam|visit|lesion|specimen|slide|video|clip|session|series|sequence"
_IDENTIFIES = "id|uid|uuid|instanceuid|identifier|no|nr|num|number|name|code|key|ref|hash|pseudonym|file"
SUBJECT_HEADINGS = re.compile(rf"({PERSONS}|{SUBJECTS}|mrn|pid)\.?({_IDENTIFIES})?\.?")
_SAMPLE_ROWS = 1000


class NoImageColumn(UserError):
    pass


@dataclass(frozen=True)
class Table:
    grid: Grid
    header: list[str] | None
    header_line: int
    image_column: int
    images: Path

    @property
    def file(self) -> Path:
        return self.grid.file

    def rows(self) -> Iterator[Cells]:
        for number, cells in self.grid.rows():
            if number > self.header_line and not self.is_comment(cells) and cells != self.header:
                yield number, cells

    def is_comment(self, cells: list[str]) -> bool:
        if self.grid.is_typed or not cells[0].startswith("#"):
            return False
        return not (self.image_column == 0 and find_image(self.images, cells[0]))

    def sample(self) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(self.rows(), _SAMPLE_ROWS)]

    def title(self, column: int) -> str:
        return cell(self.header or [], column) or f"column {column + 1}"

    def column(self, name: str) -> int | None:
        return next((place for place, title in enumerate(self.header or ()) if plain(title) == plain(name)), None)

    def named_column(self, name: str, flag: str) -> int:
        """By its heading, or else by its number from 1."""
        if (place := self.column(name)) is not None:
            return place
        if name.isdecimal() and 0 < int(name) <= max(map(len, [self.header or [], *self.sample()])):
            return int(name) - 1
        raise UserError(f"--{flag}: {self.file} has no column {name!r}{suggestion(name, self.header or ())}")

    def named_columns(self, names: str | None, flag: str) -> list[int]:
        if names and (place := self.column(names)) is not None:  # a heading may hold a comma
            return [place]
        return [self.named_column(name, flag) for name in (names or "").split(",") if name]


def cell(cells: list[str], column: int) -> str:
    """Spreadsheets leave out empty cells at the end of a row."""
    return cells[column] if column < len(cells) else ""


def open_table(grid: Grid, images: Path, image_column: str | None, rename: Rename | None = None) -> Table:
    return _with_row_names(_find_table(grid, images, image_column, rename or str))


def _find_table(grid: Grid, images: Path, image_column: str | None, rename: Rename) -> Table:
    sample = list(itertools.islice(grid.rows(), _SAMPLE_ROWS))
    if grid.header:
        sample.insert(0, (0, grid.header))
    if image_column:
        for number, cells in sample:
            if plain(image_column) in (titles := list(map(plain, cells))):
                return Table(grid, cells, number, titles.index(plain(image_column)), images)
        raise NoImageColumn(f"--image_column: {grid.file} has no column {image_column!r}; check its header")
    first, column = _first_image(sample, images, rename) or _below_image_heading(sample, grid.file, images)
    if grid.header or grid.is_typed:
        return Table(grid, grid.header, 0, column, images)
    above = [(number, cells) for number, cells in sample[:first] if len(cells) > 1]
    titled = [row for row in above if IMAGE_HEADINGS.fullmatch(plain(cell(row[1], column)))]
    above = titled or [row for row in above if not row[1][0].startswith("#")]
    # Without suffixes, rows of missing images may lie between the header and the first image found.
    is_sure = titled or is_image_name(cell(sample[min(first, len(sample) - 1)][1], column))
    if not above:
        return Table(grid, None, sample[first][0] - 1, column, images)
    number, header = above[-1] if is_sure else max(above, key=lambda row: len(row[1]))
    return Table(grid, header, number, column, images)


def _with_row_names(table: Table) -> Table:
    """R and CelebA give the first column no heading, not even an empty one."""
    header, rows = table.header, table.sample()
    if not header or not rows or 2 * sum(len(row) == len(header) + 1 for row in rows) <= len(rows):
        return table
    starts = [row[0] for row in rows]
    if all(map(str.isdecimal, starts)) and len(set(starts)) == len(starts) and not find_image(table.images, starts[0]):
        named = [column for column, text in enumerate(rows[0]) if is_image_name(text)]
        if named or IMAGE_HEADINGS.fullmatch(plain(cell(header, table.image_column))):
            return dataclasses.replace(table, header=["", *header], image_column=(named or [table.image_column + 1])[0])
    are_values = 2 * sum(all(map(is_class_value, row[1:])) for row in rows) > len(rows)
    is_heading = (
        not header[0] or IMAGE_HEADINGS.fullmatch(plain(header[0])) or TAG_HEADINGS.fullmatch(plain(header[-1]))
    )
    is_unnamed = table.image_column == 0 and are_values and not is_heading
    return dataclasses.replace(table, header=["", *header]) if is_unnamed else table


def _first_image(sample: list[Cells], images: Path, rename: Rename) -> tuple[int, int] | None:
    """(row, column) of the first cell that names an image. A column of files that exist beats one of URLs."""
    for place, (_, cells) in enumerate(sample[:50]):
        named = [column for column, text in enumerate(cells) if is_image_name(text)]
        # A label such as 1 may match 1.jpg, so bare ids are looked for under a fitting heading first.
        titled = [c for _, row in sample[:place] for c, text in enumerate(row) if IMAGE_HEADINGS.fullmatch(plain(text))]
        tried = named + titled if named or titled else [0, 1]
        found = [
            column for column in tried if cell(cells, column) and find_image(images, rename(normalized(cells[column])))
        ]
        if found or (named and not cells[0].startswith("#")):
            return place, (found or named)[0]
    return None


def _below_image_heading(sample: list[Cells], file: Path, images: Path) -> tuple[int, int]:
    for place, (_, cells) in enumerate(sample[:50]):
        titled = [column for column, text in enumerate(cells) if IMAGE_HEADINGS.fullmatch(plain(text))]
        if len(cells) > 1 and titled:
            return place + 1, titled[0]
    raise NoImageColumn(f"no column of {file} names an image in {images}; check --images, or give --image_column")
