"""Rows of text cells, whatever kind of file held them."""

import datetime
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Cells = tuple[int, list[str]]  # line number, and the row


@dataclass(frozen=True)
class Grid:
    file: Path
    kind: str
    rows: Callable[[], Iterator[Cells]]  # none is blank, or ends in an empty cell
    delimiter: str = ""
    header: list[str] | None = None  # if the format tells it apart from the rows
    is_typed: bool = False  # written by a program, so without titles or comments
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # by column; under "" for any
    images: Path | None = None  # where the file's own pictures were unpacked
    class_ids: Mapping[int, str] = field(default_factory=dict)  # where the file gives each class its number


def trimmed(rows: Iterable[tuple[int, Iterable[Any]]]) -> Iterator[Cells]:
    for number, values in rows:
        cells = [value.strip() if isinstance(value, str) else _as_text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _as_text(value: Any) -> str:
    """As pandas would write the value to CSV, but lists as JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=_as_text)
    if isinstance(value, bytes):
        return value[:1000].decode(errors="replace")
    if isinstance(value, datetime.date):
        return value.isoformat()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
