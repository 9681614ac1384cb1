"""ML-Images lists: `path index:confidence ...`, or `path index`."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers.rows import Annotations, Label, Row, confidence
from resnet.records.text import read_lines

log = logging.getLogger(__name__)
_QUOTED_PATH = re.compile(r'"((?:[^"]|"")+)"(?=[\s,;|]|$)')
_PATH_WITH_SUFFIX = re.compile(rf".*{IMAGE_SUFFIX}(?=[\s,;|]|$)")
_FIRST_PAIR = re.compile(r"\s+[^\s:]*:\S*(\s|$)|\s+-?[0-9]+$")
_DECIMAL_COMMA = re.compile(r"(?<=:[01]),(?=[0-9]+(?![0-9:]))|(?<=:-1),(?=0+(?![0-9:]))")
_COMMENT = re.compile(r"\s#")
_INDEX = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
_BLANK = ' \t,;"\xa0'
_MOST_HEADING_LINES = 10


def read_lists(files: Sequence[Path], images: Path, encoding: str | None) -> Annotations:
    def lines() -> Iterator[tuple[str, int, str, str]]:
        for file in files:
            yield from _data_lines(file, images, encoding)

    def rows() -> Iterator[Row]:
        for file, number, image, labels in lines():
            try:
                yield Row(file, number, image, parse_labels(labels))
            except ValueError as error:
                yield Row(file, number, image, [], f"bad label: {error}")

    _refuse_rows_of_flags([labels for *_, labels in itertools.islice(lines(), 100)], files[0])
    return Annotations(rows, images, by_name=False, single_label=_is_single_label(labels for *_, labels in lines()))


def split_line(line: str) -> tuple[str, str]:
    """Return the path, which may hold spaces, and the text of the labels."""
    path, tab, labels = line.partition("\t")
    if tab and is_image_name(path):
        return path, labels
    if quoted := _QUOTED_PATH.match(line):
        return quoted[1].replace('""', '"'), line[quoted.end() :]
    if named := _PATH_WITH_SUFFIX.match(_COMMENT.split(line)[0]) or _PATH_WITH_SUFFIX.match(line):
        return named[0], line[named.end() :]
    if not tab and (label := _FIRST_PAIR.search(line)):
        return line[: label.start()], line[label.start() :]
    return path, labels


def parse_labels(text: str) -> list[Label]:
    """Raises ValueError with the reason."""
    try:
        return list(map(_label, text.split()))
    except ValueError:
        return list(map(_label, _words(text)))


def _words(text: str) -> list[str]:
    text = _DECIMAL_COMMA.sub(".", re.sub(r" *: *(?=[-0-9.]+(?![0-9:]))", ":", text.partition("#")[0]))
    return re.sub('[,;|"]', " ", text).split()


@functools.lru_cache(maxsize=1 << 17)
def _label(word: str) -> Label:
    index, colon, value = word.partition(":")
    if not _INDEX.fullmatch(index):
        raise ValueError(f"{word[:40]!r} is not index:confidence")
    return int(index.partition(".")[0]), confidence(value) if colon else 1.0


def _data_lines(file: Path, images: Path, encoding: str | None) -> Iterator[tuple[str, int, str, str]]:
    name = str(file)
    headings = _MOST_HEADING_LINES
    for number, text in read_lines(file, encoding):
        if not text.strip(_BLANK):
            continue
        path, labels = split_line(text.strip())
        path = normalized(path)
        if path.startswith("#") and not find_image(images, path):
            continue
        if headings and not (is_image_name(path) or find_image(images, path) or has_only_pairs(labels)):
            _note_heading(name, number, text.strip()[:60])
            headings -= 1
            continue
        headings = 0
        yield name, number, path, labels


def has_only_pairs(labels: str) -> bool:
    try:
        return ":" in labels and bool(parse_labels(labels))
    except ValueError:
        return False


@functools.cache
def _note_heading(file: str, number: int, text: str) -> None:
    log.info("%s:%d: taking %r for a heading", file, number, text)


def _is_single_label(texts: Iterator[str]) -> bool:
    """Whether every image has one bare index. Lines without a valid label do not vote."""
    found = False
    for text in texts:
        if ":" in text.partition("#")[0] or len(words := _words(text)) > 1:
            return False
        found = found or bool(words)
    return found


def _refuse_rows_of_flags(texts: list[str], file: Path) -> None:
    rows = [_words(text) for text in texts]
    if len(rows) > 1 and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1:  # noqa: SIM102
        if all(word in ("0", "1", "-1") for row in rows for word in row):
            raise UserError(
                f"{file}: {' '.join(rows[0][:8])!r} could be class indices or a column per class; "
                "write labels as index:1, or save the file as CSV with a header of class names"
            )
