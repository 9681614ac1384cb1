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
from resnet.prepare.importers.grids import Grid, trimmed
from resnet.records.checks import listing, split_of
from resnet.records.schema import is_image_file
from resnet.records.sources import natural_order

SIGNATURE = b"PAR1"
_BATCH_ROWS = 64


def parquet_grid(path: Path, scratch: Path) -> Grid:
    """`path` is a file, or a folder of the parts of one table."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    files = [path / name for name in natural_order(f.name for f in path.glob("*.parquet"))] if path.is_dir() else [path]
    if len(splits := {split_of(file.name.partition("-")[0]) for file in files}) > 1 or not files:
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
    class_names = _class_names(parquet.read_schema(files[0]).metadata or {})

    def rows() -> Iterator[list[Any]]:
        return ([_or_path(value) for value in row.values()] for row in objects(header))

    if not pictures:
        return Grid(path, "Parquet", lambda: trimmed(enumerate(rows(), 1)), "", header, True, class_names)
    column = "image" if "image" in pictures else pictures[0]
    folder = Path(tempfile.mkdtemp(dir=scratch))
    names = [_unpack(row[column], number, folder) for number, row in enumerate(objects([column]), 1)]
    named = lambda: ([name, *row] for name, row in zip(names, rows(), strict=True))  # noqa: E731
    kind = "Parquet with its own pictures"
    return Grid(path, kind, lambda: trimmed(enumerate(named(), 1)), "", [column, *header], True, class_names, folder)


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


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face keeps the names of a ClassLabel with the schema."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {column: lists[0] for column, feature in features.items() if len(lists := _names_in(feature)) == 1}
    return {}


def _names_in(feature: Any) -> list[list[str]]:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return [list(map(str, feature["names"]))]
    members = feature.values() if isinstance(feature, dict) else feature if isinstance(feature, list) else ()
    return [names for member in members for names in _names_in(member)]
