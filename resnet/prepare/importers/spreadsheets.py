"""CSV with a column per class, with a column of tags, or in Open Images' form."""

import collections
import contextlib
import functools
import itertools
import json
import logging
import re
import sqlite3
from collections.abc import Callable, Iterator

from resnet.config.build import TableSettings
from resnet.errors import UserError
from resnet.images.paths import normalized
from resnet.prepare.importers.rows import Annotations, Label, Row, confidence, merged
from resnet.prepare.importers.tables import Table, cell, plain
from resnet.prepare.importers.tags import tag_splitter
from resnet.records.dictionary import Dictionary, clean_name

log = logging.getLogger(__name__)
_TAG_HEADINGS = re.compile(r"(finding|class)?(tag|label|class|classe|category|categorie|target|attributeid)s?(name)?")
_WORDS = {
    **dict.fromkeys(("", "false", "no", "n", "falsch", "faux", "falso"), 0.0),
    **dict.fromkeys(("true", "yes", "y", "x", "wahr", "vrai", "verdadero"), 1.0),
}


def read_table(table: Table, settings: TableSettings, dictionary: Dictionary | None) -> Annotations:
    if table.column("LabelName") is not None and not settings.tag_column:
        return read_open_images(table)
    sample = table.sample()
    skipped = [table.named_column(name, "skip_columns") for name in (settings.skip_columns or "").split(",") if name]
    width = len(table.header) if table.header else max(map(len, sample), default=0)
    columns = [
        column
        for column in range(width)
        if column not in (table.image_column, *skipped) and not _is_filler(table, sample, column)
    ]
    if not columns:
        raise UserError(f"{table.file} has no column of labels beside the images; check its delimiter and header")
    tags = _tag_column(table, sample, columns, settings)
    if tags is None:
        return _read_class_columns(table, sample, columns, settings)
    return _read_tags(table, tags, tag_splitter(table, tags, settings.tag_separator, dictionary))


def read_open_images(table: Table) -> Annotations:
    """A row for each label or box. Confidence 0 is a verified absence; an empty one counts as 1."""
    name, value = table.named_column("LabelName", "format=openimages"), table.column("Confidence")

    def labels(cells: list[str]) -> list[Label]:
        if not cell(cells, name):
            raise ValueError("LabelName is empty")
        return [(clean_name(cells[name]), confidence(cell(cells, value) or "1") if value is not None else 1.0)]

    return Annotations(lambda: _by_image(_rows(table, labels)), table.images)


def _is_filler(table: Table, sample: list[list[str]], column: int) -> bool:
    """An untitled column that is empty, or that numbers the rows as pandas and R do."""
    if table.header and plain(table.header[column]) not in ("", "unnamed:0"):
        return False
    values = [cell(cells, column) for cells in sample]
    return not any(values) or (column == 0 and all(map(str.isdigit, values)) and len(set(values)) == len(values))


def _tag_column(table: Table, sample: list[list[str]], columns: list[int], settings: TableSettings) -> int | None:
    if settings.tag_column:
        return table.named_column(settings.tag_column, "tag_column")
    if not table.header:
        if len(columns) > 1:
            raise UserError(f"{table.file} has several columns of labels but no header; add a row of their names")
        return columns[0]
    titled = [column for column in columns if _TAG_HEADINGS.fullmatch(plain(table.header[column]))]
    if len(columns) == 1:
        return columns[0] if titled or not _holds_confidences(sample, columns[0]) else None
    titled = [column for column in titled if not _holds_confidences(sample, column)]
    if len(titled) == 1:
        log.info("%s: taking the labels from the column %r alone", table.file, table.header[titled[0]])
    return titled[0] if len(titled) == 1 else None


def _read_tags(table: Table, column: int, split: Callable[[str], list[str]]) -> Annotations:
    def labels(cells: list[str]) -> list[Label]:
        return [(tag, 1.0) for tag in split(cell(cells, column))]

    tags = (tag for cells in table.sample() for tag in split(cell(cells, column)))
    is_number = collections.Counter(re.fullmatch("-?[0-9]+", tag) is not None for tag in tags)
    return Annotations(
        lambda: _by_image(_rows(table, labels)), table.images, by_name=is_number[False] >= is_number[True]
    )


def _read_class_columns(
    table: Table, sample: list[list[str]], columns: list[int], settings: TableSettings
) -> Annotations:
    names = [clean_name((table.header or [])[column]) for column in columns]
    if odd := [name for name, column in zip(names, columns, strict=True) if not _holds_confidences(sample, column)]:
        raise UserError(
            f"{table.file}: the columns {', '.join(map(repr, odd[:8]))} hold something other than 0 to 1; "
            "leave them out with --skip_columns, or name the one with the labels by --tag_column"
        )
    if unclear := [name for name, times in collections.Counter(names).items() if times > 1 or not name]:
        raise UserError(f"{table.file}:{table.header_line}: the heading {unclear[0]!r} is empty or repeated; mend it")
    texts = {cell(cells, column) for cells in sample for column in columns}
    if settings.minus_one is None and texts == {"1", "-1"}:
        raise UserError(f"{table.file} has only 1 and -1; say what -1 means with --minus_one=absent or =ignore")
    lowest = 0.0 if settings.minus_one == "absent" else -1.0

    def labels(cells: list[str]) -> list[Label]:
        found: list[Label] = []
        for name, column in zip(names, columns, strict=True):
            try:
                if value := max(lowest, _cell_value(cell(cells, column))):
                    found.append((name, value))
            except ValueError as error:
                raise ValueError(f"column {name!r}: {error}") from None
        return found

    return Annotations(lambda: _rows(table, labels), table.images, names=names)


@functools.lru_cache(maxsize=4096)
def _cell_value(text: str) -> float:
    return _WORDS[text.lower()] if text.lower() in _WORDS else confidence(text)


def _holds_confidences(sample: list[list[str]], column: int) -> bool:
    valid = 0
    for cells in sample:
        with contextlib.suppress(ValueError):
            _cell_value(cell(cells, column))
            valid += 1
    return 2 * valid >= len(sample)


def _rows(table: Table, labels: Callable[[list[str]], list[Label]]) -> Iterator[Row]:
    file = str(table.file)
    for number, cells in table.rows():
        image = normalized(cell(cells, table.image_column))
        try:
            if len(cells) > len(table.header or table.image_column * [""] + ["", ""]):
                raise ValueError(f"more cells than the table has columns; quote a cell that holds {table.delimiter!r}")
            yield Row(file, number, image, labels(cells), None if image else "no image is named")
        except ValueError as error:
            yield Row(file, number, image, [], f"bad label: {error}")


def _by_image(rows: Iterator[Row]) -> Iterator[Row]:
    """Join the rows of each image, wherever they stand. On disk: Open Images has tens of millions."""
    with contextlib.closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (image, row)")
        database.executemany("INSERT INTO rows VALUES (?, ?)", ((row.image, json.dumps(row)) for row in rows))
        ordered = (Row(*json.loads(text)) for (text,) in database.execute("SELECT row FROM rows ORDER BY image, rowid"))
        for _, same in itertools.groupby(ordered, lambda row: row.image or row.line):
            group = list(same)
            bad = next((row for row in group if row.problem), None)
            yield bad or group[0]._replace(labels=merged([label for row in group for label in row.labels]))
