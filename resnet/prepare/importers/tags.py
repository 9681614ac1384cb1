"""The tags in a cell, and what stands between them."""

import collections
import contextlib
import logging
import re
from collections.abc import Callable, Sequence

from resnet.errors import UserError
from resnet.prepare.importers.literals import Phrase, Tag, is_structured, tags_in
from resnet.prepare.importers.rows import confidence, is_class_value, is_flag, is_number
from resnet.prepare.importers.tables import Table, cell
from resnet.records.dictionary import Dictionary, clean_name

log = logging.getLogger(__name__)
_MOST_DISTINCT_CELLS = 100_000
_OF_LABEL_STUDIO = re.compile(r'\{"choices":|[a-z]labels":|"taxonomy":')
_WITH_CONFIDENCE = re.compile(r"(.+?) ?[:=] ?([-0-9.]+)")


def tag_splitter(
    table: Table, columns: Sequence[int], given: str | None, dictionary: Dictionary | None
) -> Callable[[str], list[Tag]]:
    """The function raises ValueError with the reason."""
    separator = {"space": " ", "none": None}.get(given, given) if given else _detect(table, columns, dictionary)

    def parts(text: str) -> list[str]:
        if separator is None or (dictionary and dictionary.has(text)):
            return [text]
        return text.split() if separator == " " else text.split(separator)

    def split(text: str) -> list[Tag]:
        if not is_structured(text) or (dictionary and dictionary.has(text)):
            tags = [(part, 1.0) for part in parts(text)]
        else:
            tags = [
                (part, value)
                for tag, value in tags_in(text)
                for part in (parts(tag) if isinstance(tag, Phrase) and not has_commas else [tag])
            ]
        return [(name, value) for tag, value in tags if (name := clean_name(tag))]

    cells = [cell(row, column) for row in table.sample() for column in columns]
    has_commas = any("," in text for text in cells if is_structured(text))
    names = [name for text in cells if not is_structured(text) for name, _ in split(text)]
    found = [_WITH_CONFIDENCE.fullmatch(name) for name in names if not (dictionary and dictionary.has(name))]
    if names and 2 * sum(bool(pair and is_class_value(pair[2])) for pair in found) > len(names):
        return lambda text: [_with_confidence(*tag) for tag in split(text)]
    return split


def _with_confidence(name: str, value: float) -> Tag:
    pair = _WITH_CONFIDENCE.fullmatch(name)
    return (pair[1], confidence(pair[2])) if pair else (name, value)


def _detect(table: Table, columns: Sequence[int], dictionary: Dictionary | None) -> str | None:
    cells: dict[str, int] = {}
    phrases: dict[str, int] = {}
    has_commas = False
    for number, row in table.rows():
        for text in (cell(row, column) for column in columns):
            if not is_structured(text):
                cells.setdefault(text, number)
            elif _OF_LABEL_STUDIO.search(text):  # it writes a lone choice as plain text
                return None
            elif "," in text:
                has_commas = True
            else:
                with contextlib.suppress(ValueError):
                    phrases.update({tag: number for tag, _ in tags_in(text) if isinstance(tag, Phrase)})
        if len(cells) + len(phrases) > _MOST_DISTINCT_CELLS:
            break
    cells |= {} if has_commas else phrases
    cells = {text: number for text, number in cells.items() if not (dictionary and dictionary.has(text))}
    for separator in "|;\n,\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}":
        if any(separator in text for text in cells):
            return separator
    if dictionary and (proven := _joining_known(list(cells), dictionary)):
        return proven
    spaced = [text for text in cells if len(text.split()) > 1]
    words = {word for text in spaced for word in text.split()}
    if not spaced or dictionary or all(is_number(word) or is_flag(word) for word in words):
        return " "
    if table.grid.delimiter == " " or all(map(_WITH_CONFIDENCE.fullmatch, words)):
        return " "
    if len(columns) > 1 or (table.grid.is_typed and not table.header):
        return None
    # "cat dog" is two tags and "traffic light" is one. Go ahead only where the heading and the words agree.
    uses = collections.Counter(word for text in cells for word in set(text.split()))
    heading = table.header[columns[0]].lower() if table.header else "tags"
    is_plural = heading.endswith("s") != (heading == "class")
    if is_plural and 2 * sum(uses[word] > 1 for word in words) >= len(words):
        log.info("%s: taking %r for several tags; --tag_separator=none says otherwise", table.file, spaced[0])
        return " "
    if not is_plural and not words & cells.keys():
        log.info("%s: taking %r for one tag; --tag_separator=space says otherwise", table.file, spaced[0])
        return None
    raise UserError(
        f"{table.file}:{cells[spaced[0]]}: {spaced[0][:60]!r} could be one tag or several; "
        "say which with --tag_separator=none or =space"
    )


def _joining_known(cells: list[str], dictionary: Dictionary) -> str | None:
    """A rarer separator, which the dictionary proves."""
    for separator in "/+&\t":
        joined = [text.split(separator) for text in cells if separator in text]
        if joined and all(dictionary.has(part.strip()) for parts in joined for part in parts):
            return separator
    return None
