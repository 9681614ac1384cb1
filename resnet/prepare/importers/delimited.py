"""Tables in text files: CSV with any delimiter, and columns with spaces between them."""

import collections
import csv
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, is_image_name
from resnet.prepare.importers.grids import Cells, Grid, trimmed
from resnet.prepare.importers.literals import plain
from resnet.prepare.importers.rows import is_class_value, is_number
from resnet.prepare.importers.tables import IMAGE_HEADINGS, TAG_HEADINGS
from resnet.records.text import read_lines

log = logging.getLogger(__name__)
_DELIMITERS = "\t;,|"
_AFTER_IMAGE = re.compile(rf'{IMAGE_SUFFIX}"? *([{_DELIMITERS}])')
_PATH_THEN_SPACE = re.compile(rf'(?!")(.*?{IMAGE_SUFFIX})\s+(.*)')
_WORD = re.compile(r'"((?:[^"]|"")*)"|(\S+)')
_MOST_TITLE_LINES = 10


def text_grid(file: Path, encoding: str | None) -> Grid:
    lines = first_lines(file, encoding)
    if found := spaced_header(lines):
        start, header = found
        _check_first_heading(file, header, [line for number, line in lines if number > start])
        words = lambda: ((n, _words(line)) for n, line in read_lines(file, encoding) if n > start)  # noqa: E731
        return Grid(file, "columns with spaces between them", lambda: trimmed(words()), " ", header)
    delimiter = _delimiter([line for _, line in lines])
    if delimiter == " ":
        halves = lambda: ((n, _halves(line.strip())) for n, line in read_lines(file, encoding))  # noqa: E731
        return Grid(file, "lines of an image and its tags", lambda: trimmed(halves()), " ")
    return Grid(file, f"CSV with {delimiter!r} between cells", lambda: _csv_rows(file, encoding, delimiter), delimiter)


def _check_first_heading(file: Path, header: list[str], rows: list[str]) -> None:
    """A space in one class's name would move every heading to its neighbour's column."""
    if len(header) == len(_words(rows[-1])) and not IMAGE_HEADINGS.match(plain(header[0])):
        log.warning(
            "%s: taking %r for the heading of the images; if it is a class, put quotes around names that hold spaces",
            file,
            header[0],
        )


def first_lines(file: Path, encoding: str | None) -> list[tuple[int, str]]:
    return [(number, line) for number, line in itertools.islice(read_lines(file, encoding), 200) if line.strip()]


def spaced_header(lines: list[tuple[int, str]]) -> tuple[int, list[str]] | None:
    """The line of class names above columns of values, as CelebA and R's write.table have it."""
    rows = [(number, line, _words(line)) for number, line in lines if not line.startswith("#")]
    for place, (number, line, header) in enumerate(rows[:_MOST_TITLE_LINES]):
        below = [words for _, _, words in rows[place + 1 :]]
        bare = re.sub(r'"[^"]*"', "", line.strip())
        if not below or re.search(f"[{_DELIMITERS}]", bare) or any(is_number(w) or is_image_name(w) for w in header):
            continue
        has_image_heading = bool(header and IMAGE_HEADINGS.fullmatch(plain(header[0])))
        values = len(header) - has_image_heading
        if values == len(below[0]):  # the heading of the images has some other name
            values -= 1
        fitting = sum(0 < len(row) - values <= 2 and all(map(is_class_value, row[-values:])) for row in below)
        is_list_heading = any(TAG_HEADINGS.fullmatch(plain(word)) for word in header)
        is_next = below[0][values:] and all(map(is_class_value, below[0][-values:]))
        if values > 1 and is_next and 2 * fitting > len(below) and not is_list_heading:
            return number, header
    return None


def _words(line: str) -> list[str]:
    if named := _PATH_THEN_SPACE.fullmatch(line.strip()):
        return [named[1], *named[2].split()]
    return [word or quoted.replace('""', '"') for quoted, word in _WORD.findall(line)]


def _halves(line: str) -> list[str]:
    if named := _PATH_THEN_SPACE.fullmatch(line):
        return [named[1], named[2]]
    if is_image_name(line) or not (first := _WORD.match(line)):
        return [line]
    return [first[1] or first[2] or "", line[first.end() :]]


def _delimiter(lines: list[str]) -> str:
    """The character after the image's name; else the one in most lines, and earliest in them."""
    if after := collections.Counter(found[1] for line in lines if (found := _AFTER_IMAGE.search(line))):
        return after.most_common(1)[0][0]
    bare = [re.sub(r'"[^"]*"', "_", line) for line in lines if not line.startswith("#")]
    spaced = [found for line in bare if (found := _PATH_THEN_SPACE.fullmatch(line.strip()))]
    if spaced and not any(re.search(f"[{_DELIMITERS}]", found[1]) for found in spaced):
        return " "
    earliest = collections.Counter(found[0] for line in bare if (found := re.search(f"[{_DELIMITERS}]", line)))
    return earliest.most_common(1)[0][0] if earliest else " " if any(" " in line.strip() for line in bare) else ","


def _csv_rows(file: Path, encoding: str | None, delimiter: str) -> Iterator[Cells]:
    # A quotation mark in a comment must not open a cell.
    lines = ((line.replace('"', "") if line.startswith("#") else line) + "\n" for _, line in read_lines(file, encoding))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            if reader.line_num > start and any(_AFTER_IMAGE.search(text) or text.endswith("\n") for text in row):
                raise csv.Error("a quotation mark is never closed")
            yield from trimmed([(start, _with_lists_whole(row, delimiter))])
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}:{start}: {error}; mend the quotation marks of this row") from None


def _with_lists_whole(row: list[str], delimiter: str) -> list[str]:
    """A script that prints `f"{name},{labels}"` puts no quotation marks around the list."""
    opening = next((place for place, text in enumerate(row) if text[:1] == "[" and "]" not in text), None)
    if opening is None:
        return row
    closing = next((place for place in range(opening, len(row)) if row[place].rstrip().endswith("]")), None)
    if closing is None:
        return row
    items = [row[opening][1:], *row[opening + 1 : closing], row[closing].rstrip()[:-1]]
    if items[0].startswith('"'):  # the reader took the marks off the others
        items[1:] = [f'"{item}"' for item in items[1:]]
    return [*row[:opening], f"[{delimiter.join(items)}]", *row[closing + 1 :]]
