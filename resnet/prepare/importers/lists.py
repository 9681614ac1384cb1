"""Lists of `path index:confidence ...` as in ML-Images, of `path index ...`, or of a path and a vector."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.images.paths import IMAGE_SUFFIX, find_image, is_image_name, normalized
from resnet.prepare.importers import vectors
from resnet.prepare.importers.places import Place
from resnet.prepare.importers.rows import Annotations, Label, Row, confidence, is_number
from resnet.records.text import read_lines

log = logging.getLogger(__name__)
_QUOTED_PATH = re.compile(r'"((?:[^"]|"")+)"(?=[\s,;|]|$)')
_PATH_WITH_SUFFIX = re.compile(rf".*{IMAGE_SUFFIX}(?=[\s,;|]|$)")
_FIRST_PAIR = re.compile(r"\s+[^\s:]*:\S*(\s|$)|\s+-?[0-9]+$")
_DECIMAL_COMMA = re.compile(r"(?<=:[01]),(?=[0-9]+(?![0-9:]))|(?<=:-1),(?=0+(?![0-9:]))")
_COMMENT = re.compile(r"\s#")
_INDEX = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
_BOX = re.compile(r"(-?[0-9.]+,){4}[0-9]+")
_GAP = re.compile(r"[\s,;]+")
_BLANK = ' \t,;"\xa0'
_MOST_HEADING_LINES = 10


def read_lists(files: Sequence[Path], place: Place, settings: BuildSettings, class_num: int | None) -> Annotations:
    def exists(name: str) -> bool:
        return find_image(place.folder, place.rename(name) if place.rename else name) is not None

    def lines() -> Iterator[tuple[str, int, str, str]]:
        for file in files:
            yield from _data_lines(file, exists, settings.encoding)

    texts = [labels for *_, labels in itertools.islice(lines(), 100)]
    if settings.label_kind is None and _are_boxes(texts):
        raise UserError(
            f"{files[0]} seems to list boxes, as x1,y1,x2,y2,class; export them as COCO or VOC, "
            "or give --label_kind=indices if every number is a class"
        )
    sample = list(map(_words, texts))
    length = vectors.vector_length(sample, class_num, files[0], settings, must_ask=True)
    lowest = 0.0 if settings.minus_one == "absent" else -1.0
    is_padded = not length and any(len(words) > 1 and words[-1] == "-1" for words in sample) and _is_even(sample)

    def parsed(text: str) -> list[Label]:
        if length:
            return vectors.vector_labels(_words(text), length, settings)
        labels = parse_labels(text)
        if is_padded or lowest == 0:
            return [(key, max(value, lowest)) for key, value in labels if not (is_padded and key == -1)]
        return labels

    def rows() -> Iterator[Row]:
        for file, number, image, labels in lines():
            try:
                yield Row(file, number, image, parsed(labels))
            except ValueError as error:
                yield Row(file, number, image, [], f"bad label: {error}")

    source = files[0] if len(files) == 1 else f"{len(files)} lists in {files[0].parent}"
    kind = f"a vector of {length} values" if length else f"class indices from {settings.label_offset or 0}"
    is_single = not length and _is_single_label(labels for *_, labels in lines())
    understood = f"{source}: lines of an image and {kind}"
    return Annotations(rows, place.folder, understood, by_name=False, single_label=is_single, class_num=length)


def names_in(files: Sequence[Path], encoding: str | None) -> Iterator[str]:
    """The names that the lines may mean."""
    for file in files:
        for _, text in read_lines(file, encoding):
            readings = _readings(text.strip()) if text.strip(_BLANK) else []
            yield from dict.fromkeys(path for path, _ in readings[:1] + readings[-1:])


def _are_boxes(texts: list[str]) -> bool:
    """Groups of five numbers, with spaces between the groups. One group alone may be five classes."""
    rows = [text.split() for text in texts]
    return any(row[1:] for row in rows) and all(_BOX.fullmatch(word) for row in rows for word in row)


def _is_even(rows: list[list[str]]) -> bool:
    return len(set(map(len, rows))) == 1


def _readings(line: str) -> list[tuple[str, str]]:
    """Without a suffix, `b 2 3` may be the image `b 2` or `b`. The longest name comes first."""
    path, labels = split_line(line)
    readings = [(normalized(path), labels)]
    if not (is_image_name(path) or line.startswith('"') or (labels and "\t" in line[len(path) : len(path) + 1])):
        body = _COMMENT.split(line)[0].rstrip(_BLANK)
        for gap in reversed(list(_GAP.finditer(body, 0, len(path) + 1))):
            if not is_number(_GAP.split(body[gap.end() :], maxsplit=1)[0].partition(":")[0]):
                break
            readings.append((normalized(body[: gap.start()]), body[gap.start() :]))
    return readings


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


def _data_lines(file: Path, exists: Callable[[str], bool], encoding: str | None) -> Iterator[tuple[str, int, str, str]]:
    name = str(file)
    headings = _MOST_HEADING_LINES
    for number, text in read_lines(file, encoding):
        if not text.strip(_BLANK):
            continue
        readings = _readings(text.strip())
        path, labels = next((one for one in readings[:-1] if exists(one[0])), readings[-1])
        if path.startswith("#") and not exists(path):
            continue
        is_id = re.fullmatch(r"\S*\d\S*", path) and labels and all(map(str.isdecimal, _words(labels)))
        if headings and not (is_image_name(path) or is_id or exists(path) or has_only_pairs(labels)):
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
