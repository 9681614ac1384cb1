"""Tables of any file format: finding the header and the column of pictures. Workbooks are read here too."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from resnet.config.build import BuildSettings
from resnet.errors import UserError, suggestion
from resnet.images.paths import is_image_name, normalized
from resnet.prepare.importers.facts import Fact, Source, cell
from resnet.prepare.importers.headings import IMAGE_HEADINGS, TAG_HEADINGS
from resnet.prepare.importers.places import DERIVED, finder
from resnet.prepare.importers.values import is_class_value, plain
from resnet.records.checks import listing
from resnet.records.text import unescape_formula

Cells = tuple[int, list[str]]  # line number, and the row
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 200, 50


class NoImageColumn(UserError):
    pass


@dataclasses.dataclass(frozen=True)
class Grid:
    """Rows of text cells. The fields after `header` are what the format says beside them."""

    file: Path
    kind: str
    rows: Callable[[], Iterator[Cells]]  # none is blank, or ends in an empty cell
    header: list[str] | None = None  # if the format tells it apart from the rows
    root: Path | None = None
    picture: int | None = None
    questions: tuple[str, ...] = ()
    ids: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    problems: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by picture
    are_objects: bool = False


def trimmed(rows: Iterable[tuple[int, Iterable[Any]]]) -> Iterator[Cells]:
    for number, values in rows:
        cells = [value.strip() if isinstance(value, str) else as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def as_text(value: Any) -> str:
    """As pandas would write the value to CSV, but lists as JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, bytes):
        return value[:1000].decode(errors="replace")
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def read_workbook(file: Path, root: Path | None, settings: BuildSettings, sheet: str | None) -> Source:
    import python_calamine

    try:
        with file.open("rb") as opened:
            book = python_calamine.CalamineWorkbook.from_filelike(opened)
        if sheet and sheet not in book.sheet_names:
            raise UserError(f"{file} has no sheet {sheet!r}{suggestion(sheet, book.sheet_names)}")
        names = [sheet] if sheet else book.sheet_names
        sheets = {name: _values_of(book.get_sheet_by_name(name)) for name in names}
    except python_calamine.CalamineError as error:
        raise UserError(f"{file} is not a workbook that can be read ({error}); save it as CSV, or unpack it") from None
    sources = {}
    for name, values in sheets.items():
        with contextlib.suppress(NoImageColumn):
            rows = list(trimmed(enumerate(values, 1)))
            sources[name] = read(Grid(file, f"sheet {name!r}", functools.partial(iter, rows)), root, settings)
    if not sources:
        raise UserError(f"no sheet of {file} has a column that names images; check --images, or give --image_column")
    if len(sources) > 1:
        raise UserError(
            f"{file} has the sheets {listing(list(sources), 10)}; choose with --sheet, and with --val_sheet"
        )
    return next(iter(sources.values()))


def _values_of(sheet: Any) -> list[list[Any]]:
    """A cell that is merged over several rows holds for each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return list(rows)


def read(grid: Grid, root: Path | None, settings: BuildSettings) -> Source:
    grid, root, file = _upright(grid), grid.root or root, grid.file
    sample = list(itertools.islice(grid.rows(), _SAMPLE_ROWS))
    start, header = (0, grid.header) if grid.header else _header(sample, file, root, settings.image_column)
    rows = [cells for number, cells in sample if number > start]
    has_comments = not grid.header and not all(cells[0].startswith("#") for cells in rows)
    rows = [cells for cells in rows if not (has_comments and cells[0].startswith("#"))]
    header = _with_row_names(header, rows) if header else [""] * max(map(len, rows), default=1)
    picture = _picture_column(header, rows, file, root, settings.image_column) if grid.picture is None else grid.picture
    exists = finder([cell(cells, picture) for cells in rows], file, root)
    annotation = (
        header.index("annotation_id") if {"annotation_id", "annotator"} <= set(header) else None
    )  # Label Studio

    def facts() -> Iterator[Fact]:
        for number, cells in grid.rows():
            is_comment = has_comments and cells[0].startswith("#") and not (picture == 0 and exists(cells[0]))
            name = normalized(unescape_formula(cell(cells, picture)))
            is_total = name.casefold() in ("total", "totals", "sum") and not exists(name)
            if number > start and cells != header and not (is_comment or is_total):
                problem = grid.problems.get(name) if name else "no image is named"
                is_open = annotation is not None and not cell(cells, annotation)
                yield Fact(str(file), number, name, cells, "was never annotated" if is_open else problem)

    if settings.format == "openimages" and "labelname" not in map(plain, header):
        raise UserError(f"--format=openimages: {file} has no column 'LabelName'; drop the flag")
    kind = f"{grid.kind}; images in {header[picture] or f'column {picture + 1}'!r}"
    questions = list(map(header.index, grid.questions))
    return Source(file, kind, facts, header, root, (), picture, questions, ids=grid.ids, are_objects=grid.are_objects)


def _upright(grid: Grid) -> Grid:
    """Transpose a table that has a column for each picture."""
    top = [] if grid.header else itertools.islice(grid.rows(), _MOST_TITLE_ROWS)
    naming = [(number, cells) for number, cells in top if any(map(is_image_name, cells))]
    if len(naming) != 1 or len(naming[0][1]) < 3 or not all(map(is_image_name, naming[0][1][1:])):
        return grid
    rows = [["image", *filter(is_image_name, naming[0][1])], *(cells for n, cells in grid.rows() if n > naming[0][0])]
    header, *columns = map(list, itertools.zip_longest(*rows, fillvalue=""))
    return Grid(grid.file, f"{grid.kind}, transposed", lambda: trimmed(enumerate(columns, 2)), header)


def _header(sample: list[Cells], file: Path, root: Path | None, named: str | None) -> tuple[int, list[str] | None]:
    """The header and its line, or else the line before the first picture's."""

    def is_titled(cells: list[str]) -> bool:
        return plain(named) in map(plain, cells) if named else any(map(_is_image_heading, cells))

    top = sample[:_MOST_TITLE_ROWS]
    rows = [(number, cells) for number, cells in top if not cells[0].startswith("#")] or top
    first = next((row for row in rows if any(map(is_image_name, row[1]))), None)
    has_suffixes = first is not None
    if first is None:  # bare ids are known for pictures by their heading, or else by their files
        if is_titled((widest := max(top, key=lambda row: len(row[1]), default=(0, [])))[1]):
            return widest
        exists = finder([cells[0] for _, cells in sample], file, root)
        first = next((row for row in rows if any(map(exists, row[1][:2]))), None)
    above = [(number, cells) for number, cells in top if not first or number < first[0]]
    if titled := [row for row in above if is_titled(row[1]) and (not first or 2 * len(row[1]) >= len(first[1]))]:
        return titled[-1 if first else 0]
    if first is None:
        raise NoImageColumn(
            f"no column of {file} names an image; check --images and --channels, or give --image_column"
        )
    above = [row for row in above if len(row[1]) > 1 and row in rows]
    # Without suffixes, rows of missing pictures may lie between the header and the first picture that is found.
    return (above[-1] if has_suffixes else max(above, key=lambda row: len(row[1]))) if above else (first[0] - 1, None)


def _is_image_heading(text: str) -> bool:
    return bool(IMAGE_HEADINGS.fullmatch(plain(text)))


def _with_row_names(header: list[str], rows: list[list[str]]) -> list[str]:
    """R and CelebA give the first column no heading, not even an empty one."""
    if not header[0] or 2 * sum(len(row) == len(header) + 1 for row in rows) <= len(rows):
        return header
    are_numbered = len({row[0] for row in rows if row[0].isdecimal()}) == len(rows)
    are_values = 2 * sum(all(map(is_class_value, row[1:])) for row in rows) > len(rows)
    if any(map(_is_image_heading, header)):
        # With ids for pictures, the further cell may as well be a tag after an unquoted comma.
        is_unnamed = are_numbered and all(len(row) > len(header) or any(map(is_image_name, row)) for row in rows)
    else:
        is_unnamed = are_numbered or (are_values and not TAG_HEADINGS.fullmatch(plain(header[-1])))
    return ["", *header] if is_unnamed else header


def _picture_column(header: list[str], rows: list[list[str]], file: Path, root: Path | None, named: str | None) -> int:
    if named:
        if plain(named) in (headings := list(map(plain, header))):
            return headings.index(plain(named))
        if named.isdecimal() and 0 < int(named) <= len(header):
            return int(named) - 1
        raise NoImageColumn(f"--image_column: {file} has no column {named!r}{suggestion(named, header)}")
    texts = [[text for row in rows[:20] if (text := cell(row, index))] for index in range(len(header))]
    with_suffix = [index for index, names in enumerate(texts) if 2 * sum(map(is_image_name, names)) > len(names)]
    titled = [index for index, heading in enumerate(header) if _is_image_heading(heading)]
    choices = sorted({*with_suffix, *titled}) or list(range(len(header)))[:2]

    def is_original(index: int) -> bool:
        return not DERIVED.search(header[index]) and not all(map(DERIVED.search, texts[index]))

    @functools.cache
    def files(index: int) -> tuple[str | None, ...]:
        return tuple(map(finder(texts[index], file, root), texts[index]))

    def is_found(index: int) -> bool:
        return any(files(index))

    def is_likely(index: int) -> bool:
        """`id` and `name` may be anything, and the id 1 may match 1.jpg by chance."""
        return index in with_suffix or (index in titled and plain(header[index]) not in ("id", "name"))

    tests: list[Callable[[int], bool]] = [
        lambda index: is_original(index) and is_likely(index) and is_found(index),
        lambda index: is_original(index) and (is_likely(index) or is_found(index)),
        is_found,
        is_likely,
    ]
    for test in tests:
        choices = (list(filter(test, choices)) or choices) if len(choices) > 1 else choices
    if len(choices) > 1 and len({files(index) for index in choices}) > 1 and (with_suffix or titled):
        titles = listing([header[index] or str(index + 1) for index in choices])
        raise UserError(f"{file}: the columns {titles} all name images; choose one with --image_column")
    return choices[0]
