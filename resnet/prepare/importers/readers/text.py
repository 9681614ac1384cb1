"""Text files: CSV with any delimiter, columns with spaces between them, and lists of an image and its labels."""

import collections
import csv
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers.facts import Fact, Source
from resnet.prepare.importers.headings import IMAGE_HEADINGS, TAG_HEADINGS, split_in_name
from resnet.prepare.importers.places import finder
from resnet.prepare.importers.readers.tables import Cells, Grid, trimmed
from resnet.prepare.importers.values import is_class_value, is_number, plain
from resnet.records.text import read_lines

log = logging.getLogger(__name__)
_DELIMITERS = "\t;,|"
_AFTER_IMAGE = re.compile(rf'{IMAGE_SUFFIX}"? *([{_DELIMITERS}])')
_PATH = re.compile(rf'"((?:[^"]|"")+)"(?=[\s,;|]|$)|[^\t]*{IMAGE_SUFFIX}(?=[\s,;|]|$)')
_WORD = re.compile(r'"((?:[^"]|"")*)"|(\S+)')
_NUMBERS = re.compile(r'[\s,;|"]*(?:[-+\d][-+\d.,eE%]*(?: *: *[^\s,;|"]*)?[\s,;|"]*)*+')
_PLAIN_NUMBERS = re.compile(r"[-\d.:\t]*")
_DECIMAL_COMMA = re.compile(r"(?<=:[01]),(?=[0-9]+(?![0-9:]))|(?<=:-1),(?=0+(?![0-9:]))")
_BOXES = re.compile(r"(\s+(-?[0-9.]+,){4}[0-9]+)+")
_YOLO_BOX = re.compile(r"\d+( +-?[012](\.\d*)?(e-\d+)?){4,}")
_PAIR = re.compile(r"\d:-?[01](\.\d+)?\b")
_COMMENT = re.compile(r"\s#")
_BLANK = ' \t,;"\xa0'
_MOST_TITLE_LINES = 10


def is_list(file: Path, encoding: str | None) -> bool:
    """A list has the picture first, and then only numbers or words with spaces. Its labels need no headings."""
    numbered = _first_lines(file, encoding)
    lines = [line.strip() for _, line in numbered if line.strip(_BLANK) and line[0] != "#"]
    delimiter, halves = _delimiter(lines), list(map(split_line, lines))
    rows = [line.rstrip(_BLANK).split(delimiter) for line in lines]
    is_titled = any(
        len(row) >= max(3, len(rows[-1]) - 1)
        and not any(is_number(t) or is_image_name(t.strip(' "')) or ":" in t for t in row)
        for row in rows[:_MOST_TITLE_LINES][: len(rows) - 1]
    )
    if _spaced_header(numbered) or (is_titled and delimiter != " "):
        return False
    numbers = [
        labels for path, labels in halves if _NUMBERS.fullmatch(labels) and not re.search(f"[{_DELIMITERS}]", path)
    ]
    is_numeric = 2 * len(numbers) >= len(lines) and file.suffix.lower() not in (".csv", ".tsv")
    return delimiter == " " or is_numeric or any(":" in labels for labels in numbers)


def read_lists(files: Sequence[Path], root: Path | None, encoding: str | None) -> Source:
    """The lists of one folder may be named after their splits."""
    lines = [line.strip() for _, line in _first_lines(files[0], encoding) if line.strip(_BLANK) and line[0] != "#"]
    first = list(map(split_line, lines))
    if are_yolo_boxes(lines) or (
        all(_BOXES.fullmatch(labels) for _, labels in first) and any(" " in t.strip() for _, t in first)
    ):
        raise UserError(
            f"{files[0]} seems to list boxes, and no image has them as labels; export them as COCO or VOC, or for "
            "YOLO's form give its folder as --list and that of the images as --images"
        )
    # Lists in several folders may each be about the pictures beside it.
    top = Path(os.path.commonpath([file.parent for file in files]))
    are_local = (
        not root and files[0].parent != files[-1].parent and any(find_image(files[0].parent, p) for p, _ in first)
    )
    exists = finder([path for path, _ in first], files[0], root)
    has_suffixes = 2 * sum(is_image_name(path) for path, _ in first) >= len(first)
    has_labels = 2 * sum(bool(labels.strip(_BLANK)) for _, labels in first) > len(first)

    def is_heading(path: str, labels: str) -> bool:
        if is_image_name(path) or _PAIR.search(labels) or exists(path):
            return False
        is_id = re.fullmatch(r"\S*\d\S*", path) and labels.strip()
        return has_suffixes or bool(IMAGE_HEADINGS.fullmatch(plain(path))) or (has_labels and not is_id)

    def facts() -> Iterator[Fact]:
        for file in files:
            name, titles = str(file), _MOST_TITLE_LINES
            folder = f"{file.parent.relative_to(top)}/" if are_local else ""
            split = [split_in_name(file.stem) or ""] if files[1:] else []
            for number, line in read_lines(file, encoding):
                path, labels = split_line(line.strip(), exists)
                if not line.strip(_BLANK) or (path.startswith("#") and not exists(path)):
                    continue
                if titles and is_heading(path, labels):
                    _note_heading(name, number, line[:60])
                    titles -= 1
                else:
                    titles = 0
                    yield Fact(name, number, normalized(folder + path), [_tidied(labels), *split])

    are_words = 2 * sum(bool(_NUMBERS.fullmatch(labels)) for _, labels in first) < len(first)
    separator = next((mark for mark in "|;," if are_words and any(mark in _tidied(text) for _, text in first)), " ")
    root = top if are_local else root
    kind = "lines of an image and its labels" + (f", with {len(files) - 1} more lists" if files[1:] else "")
    return Source(files[0], kind, facts, ["", "split"] if files[1:] else [""], root, questions=[0], separator=separator)


def are_yolo_boxes(lines: Sequence[str]) -> bool:
    """A class and then fractions, of which a box's width and height are above 0."""
    return bool(lines) and all(_YOLO_BOX.fullmatch(line) and _has_size(line.split()) for line in lines)


def _has_size(words: list[str]) -> bool:
    return any("." in word for word in words) and (len(words) > 6 or all(0 < float(word) <= 1.5 for word in words[3:5]))


@functools.cache
def _note_heading(file: str, number: int, text: str) -> None:
    log.info("%s:%d: taking %r for a heading", file, number, text)


def split_line(line: str, exists: Callable[[str], str | None] | None = None) -> tuple[str, str]:
    """The path, which may hold spaces, and the text of the labels."""
    body = _COMMENT.split(line)[0] if "#" in line else line
    if found := _PATH.match(body) or _PATH.match(line):
        return found[1].replace('""', '"') if found[1] else found[0], _COMMENT.split(line[found.end() :])[0]
    path, tab, labels = body.partition("\t")
    if tab:
        return path, labels
    # Without a suffix, `b 2 3` may be the picture `b 2` or `b`. The longest name that exists is meant.
    gaps = [gap.start() for gap in itertools.islice(re.finditer(r"[\s,;]+|$", body), 6)]
    shortest = next((end for end in gaps if body[end:] and _NUMBERS.fullmatch(body[end:])), gaps[0])
    end = next((end for end in gaps[::-1] if end > shortest and exists and exists(body[:end])), shortest)
    return body[:end], body[end:]


def _tidied(labels: str) -> str:
    """Numbers with spaces between them, whatever stood there."""
    if _PLAIN_NUMBERS.fullmatch(labels) or not _NUMBERS.fullmatch(labels):
        return labels.strip(" \t,;")
    text = _DECIMAL_COMMA.sub(".", re.sub(r" *: *(?=[-0-9.]+(?![0-9:]))", ":", labels))
    return re.sub('[,;|"]', " ", text).strip()


def read_table(file: Path, encoding: str | None) -> Grid:
    lines = _first_lines(file, encoding)
    if found := _spaced_header(lines):
        start, header = found
        _check_first_heading(file, header, [line for number, line in lines if number > start])

        def rows() -> Iterator[Cells]:
            return trimmed(
                (n, _words(line)) for n, line in read_lines(file, encoding) if n > start and line[:2] != "# "
            )

        return Grid(file, "columns with spaces between them", rows, header)
    delimiter = _delimiter([line for _, line in lines])
    return Grid(file, f"CSV with {delimiter!r} between cells", lambda: _csv_rows(file, encoding, delimiter))


def _check_first_heading(file: Path, header: list[str], rows: list[str]) -> None:
    """A space in one class's name would move every heading to its neighbour's column."""
    if len(header) == len(_words(rows[-1])) and not IMAGE_HEADINGS.match(plain(header[0])):
        log.warning(
            "%s: taking %r for the heading of the images; if it is a class, put quotes around names that hold spaces",
            file,
            header[0],
        )


def _first_lines(file: Path, encoding: str | None) -> list[tuple[int, str]]:
    return [(number, line) for number, line in itertools.islice(read_lines(file, encoding), 200) if line.strip()]


def _spaced_header(lines: list[tuple[int, str]]) -> tuple[int, list[str]] | None:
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
    if (named := _PATH.match(line := line.strip())) and not named[1]:
        return [named[0], *line[named.end() :].split()]
    return [word or quoted.replace('""', '"') for quoted, word in _WORD.findall(line)]


def _delimiter(lines: list[str]) -> str:
    """The character after the image's name; else the one in most lines, and earliest in them."""
    if after := collections.Counter(found[1] for line in lines if (found := _AFTER_IMAGE.search(line))):
        return after.most_common(1)[0][0]
    bare = [re.sub(r'"[^"]*"', "_", line) for line in lines if not line.startswith("#")]
    spaced = [found[0] for line in bare if (found := _PATH.match(line.strip())) and found[0] != line.strip()]
    if spaced and not any(re.search(f"[{_DELIMITERS}]", path) for path in spaced):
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
