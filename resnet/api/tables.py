"""Tables in memory. They become files, so that the builder reads them by its one set of rules."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from resnet.errors import UserError, suggestion
from resnet.files import write_atomically
from resnet.guard import refuse_url
from resnet.images.paths import is_image_name
from resnet.inference.outputs import writing
from resnet.records.checks import listing

Table = Any  # This is a DataFrame, or a mapping from headings to columns. pandas is never imported.
_TABLE_FLAGS = ("list", "val_list", "test_list", "corrections")


def is_table(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")


def columns_of(table: Table) -> dict[str, list[Any]]:
    """An index that has a name, or holds text, is a column too."""
    if hasattr(table, "reset_index") and len(table):
        is_column = any(table.index.names) or isinstance(table.index[0], str | os.PathLike)
        is_column = is_column and not any(name in table.columns for name in table.index.names)
        table = table.reset_index(drop=not is_column)
        table = table.astype(object).where(table.notna(), None)
    headings = list(table if isinstance(table, Mapping) else table.columns)
    if len(set(map(str, headings))) < len(headings):
        raise UserError("the table has two columns of one name; rename one")
    columns = {str(heading): list(table[heading]) for heading in headings}
    if len(set(map(len, columns.values()))) != 1 or not any(columns.values()):
        raise UserError("the table is empty, or its columns differ in length; give it a row for each picture")
    return columns


def with_files(keywords: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Write the tables and any list of class names to `folder`. Their pictures' paths count from the current folder."""
    given = dict(keywords)
    if is_table(given.get("list")):
        given["images"] = given.get("images") or str(Path.cwd())
    for name in (name for name in _TABLE_FLAGS if is_table(given.get(name))):
        given[name] = _saved(folder, _as_csv(columns_of(given[name])), "csv")
    if not isinstance(names := given.get("dictionary"), str | os.PathLike | None):
        given["dictionary"] = _saved(folder, json.dumps(list(map(str, names))), "json")
    return given


def pictures_in(table: Table, image_column: str | None) -> list[Any]:
    columns = columns_of(table)
    if image_column is not None:
        if image_column not in columns:
            raise UserError(f"the table has no column {image_column!r}{suggestion(image_column, columns)}")
        return columns[image_column]
    found = [heading for heading, cells in columns.items() if len(columns) == 1 or any(map(_is_picture, cells[:100]))]
    if len(found) != 1:
        headings = listing(found or list(columns))
        raise UserError(f"cannot tell which of the columns {headings} has the pictures; name it as image_column=")
    return columns[found[0]]


def _is_picture(cell: object) -> bool:
    if isinstance(cell, str | os.PathLike):
        return is_image_name(os.fspath(cell))
    return isinstance(cell, bytes) or hasattr(cell, "getexif") or (isinstance(cell, np.ndarray) and cell.ndim == 3)


def _as_csv(columns: Mapping[str, list[Any]]) -> str:
    text = io.StringIO(newline="")
    cells = ([_as_cell(cell, heading) for cell in column] for heading, column in columns.items())
    csv.writer(text).writerows([list(columns), *zip(*cells, strict=True)])
    return text.getvalue()


def _as_cell(value: Any, heading: str) -> object:
    if _is_picture(value) and not isinstance(value, str | os.PathLike):
        raise UserError(f"the column {heading!r} holds pictures themselves; save them as files, and give their paths")
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = sorted(value) if isinstance(value, set | frozenset) else value
        return json.dumps(items, ensure_ascii=False, default=lambda each: each.tolist())
    return None if value != value else value  # NaN is blank.


def _saved(folder: Path, text: str, ending: str) -> str:
    """The name follows from the content, so the same table resumes a run and replaces no other."""
    content = text.encode(errors="surrogateescape")
    refuse_url(folder)
    with writing(folder, "choose another --model_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path := folder / f"table-{hashlib.sha256(content).hexdigest()[:12]}.{ending}", content)
    return str(path)
