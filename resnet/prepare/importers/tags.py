"""What stands between the tags in a cell."""

import collections
import logging
import re
from collections.abc import Callable

from resnet.errors import UserError
from resnet.prepare.importers.tables import Table, cell
from resnet.records.dictionary import Dictionary, clean_name

log = logging.getLogger(__name__)
_MOST_DISTINCT_CELLS = 100_000
_LIST = re.compile(r"\[(.*)\]", re.DOTALL)  # as Python and JSON write one


def tag_splitter(
    table: Table, column: int, given: str | None, dictionary: Dictionary | None
) -> Callable[[str], list[str]]:
    separator = {"space": " ", "none": None}.get(given, given) if given else _detect(table, column, dictionary)

    def split(text: str) -> list[str]:
        if listed := _LIST.fullmatch(text):
            parts = [part.strip().strip("'\"") for part in listed[1].split(",")]
        elif separator is None or (dictionary and dictionary.has(text)):
            parts = [text]
        else:
            parts = text.split() if separator == " " else text.split(separator)
        return [name for part in parts if (name := clean_name(part))]

    return split


def _detect(table: Table, column: int, dictionary: Dictionary | None) -> str | None:
    cells: dict[str, int] = {}
    for number, row in table.rows():
        text = cell(row, column)
        if not _LIST.fullmatch(text) and not (dictionary and dictionary.has(text)):
            cells.setdefault(text, number)
        if len(cells) > _MOST_DISTINCT_CELLS:
            break
    for separator in "|;\n,":
        if any(separator in text for text in cells):
            return separator
    spaced = [text for text in cells if len(text.split()) > 1]
    if not spaced or dictionary or all(word.isdigit() for text in spaced for word in text.split()):
        return " "
    # "cat dog" is two tags and "traffic light" is one. Go ahead only where the heading and the words agree.
    uses = collections.Counter(word for text in cells for word in set(text.split()))
    words = {word for text in spaced for word in text.split()}
    is_plural = table.header is None or table.header[column].lower().endswith("s") != (
        table.header[column].lower() == "class"
    )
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
