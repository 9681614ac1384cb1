"""Parquet files, which may hold the pictures too, as those of Hugging Face do."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resnet.errors import UserError, import_extra
from resnet.images.paths import is_image_name, normalized
from resnet.prepare.importers.headings import split_in_name
from resnet.prepare.importers.readers.tables import Grid, trimmed
from resnet.records.checks import listing
from resnet.records.schema import is_image_file

_BATCH_ROWS = 64


def read(path: Path, files: list[Path], scratch: Path) -> Grid:
    """`files` are the parts of one table."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    if len(splits := {split_in_name(str(file.relative_to(path))) for file in files}) > 1:
        raise UserError(
            f"{path} has Parquet files of {len(splits)} splits; give --list one file, or one split's folder"
        )

    def objects(columns: list[str] | None) -> Iterator[dict[str, Any]]:
        for file in files:
            try:
                with parquet.ParquetFile(file) as table:
                    if table.schema_arrow.names != parquet.read_schema(files[0]).names:
                        raise UserError(f"{file} has other columns than {files[0]}; give the parts of one table")
                    for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                        yield from batch.to_pylist()
            except (arrow.ArrowException, OSError) as error:
                raise UserError(f"{file} cannot be read as Parquet ({str(error)[:100]}); copy it again") from None

    first = list(itertools.islice(objects(None), _BATCH_ROWS))
    if not first:
        raise UserError(f"{path} has no rows; give the file of labels")
    pictures = [name for name in first[0] if any(is_image_file(_content(row[name])) for row in first)]
    if len(pictures) > 1 and "image" not in pictures:
        raise UserError(f"{path} has pictures in {listing(pictures)}; name the column to be used 'image'")
    header = [name for name in first[0] if name not in pictures]
    ids = _class_names(parquet.read_schema(files[0]).metadata or {})

    def rows() -> Iterator[list[Any]]:
        return ([_or_path(value) for value in row.values()] for row in objects(header))

    if not pictures:
        return Grid(path, "Parquet", lambda: trimmed(enumerate(rows(), 1)), header, ids=ids)
    column = "image" if "image" in pictures else pictures[0]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    names = [_unpack(row[column], number, folder) for number, row in enumerate(objects([column]), 1)]
    named = lambda: ([name, *row] for name, row in zip(names, rows(), strict=True))  # noqa: E731
    kind = "Parquet with its own pictures"
    return Grid(path, kind, lambda: trimmed(enumerate(named(), 1)), [column, *header], folder, 0, ids=ids)


def _content(value: Any) -> bytes:
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else b""


def _or_path(value: Any) -> Any:
    return value["path"] if isinstance(value, dict) and value.keys() == {"bytes", "path"} else value


def _unpack(value: Any, number: int, folder: Path) -> str:
    """Named by the row where the stored name is missing or taken. What a file holds is told from its bytes."""
    name = normalized(str(value.get("path") or "")).rpartition("/")[2] if isinstance(value, dict) else ""
    if not (is_image_name(name) and name.isprintable() and len(name.encode()) < 200) or (folder / name).exists():
        name = f"rows/{number}.jpg"
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(_content(value))
    return name


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """Hugging Face keeps the names of a ClassLabel with the schema."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        lists = {column: _names_in(feature) for column, feature in features.items()}
        return {column: dict(enumerate(names[0])) for column, names in lists.items() if len(names) == 1}
    return {}


def _names_in(feature: Any) -> list[list[str]]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return [list(map(str, feature["names"]))]
    members = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    return [names for member in members for names in _names_in(member)]
