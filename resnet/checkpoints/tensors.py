"""Read a safetensors file straight into arrays.

The library either copies the whole file twice, or maps it into memory, where a storage error could not be retried.
"""

import contextlib
import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np


class UnknownType(ValueError):
    """Its argument is the name of a tensor's type."""


def read_header(file: io.BufferedIOBase) -> tuple[dict[str, Any], dict[str, str]]:
    """Return each tensor's entry and the metadata, and leave the file at its data. Damage raises ValueError."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if 8 + (length := int.from_bytes(file.read(8), "little")) > size:
        raise ValueError("its header is incomplete")
    with _checking_header():
        entries = json.loads(file.read(length))
        return entries, dict(entries.pop("__metadata__", None) or {})


def read_safetensors(
    file: io.BufferedIOBase, types: Mapping[str, Any], is_wanted: Callable[[str], bool] = lambda name: True
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the tensors and the metadata. A damaged file raises ValueError."""
    entries, metadata = read_header(file)
    tensors, start, size = {}, file.tell(), file.seek(0, io.SEEK_END)
    with _checking_header():
        if start + max((entry["data_offsets"][1] for entry in entries.values()), default=0) != size:
            raise ValueError("its length is not what its header says")
        for name in filter(is_wanted, entries):
            kind, (first, end) = entries[name]["dtype"], entries[name]["data_offsets"]
            if kind not in types:
                raise UnknownType(kind)
            if not 0 <= first <= end:
                raise ValueError(f"{name} has no place in it")
            file.seek(start + first)
            array = np.empty(end - first, np.uint8)
            tensors[name] = array[: file.readinto(array.data)].view(types[kind]).reshape(entries[name]["shape"])
    return tensors, metadata


@contextlib.contextmanager
def _checking_header() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"its header is unsound: {error}") from None
