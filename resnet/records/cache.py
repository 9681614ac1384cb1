"""Arrays in .npz files, and the cache that keeps the results of scanning shards in such files.

The cache lies outside the data folder. It is never needed, so it never fails.
"""

import contextlib
import hashlib
import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from resnet.files import atomic_writer, cache_folder, retry

log = logging.getLogger(__name__)
_VERSION = 1


def write_arrays(path: Path, /, **arrays: Any) -> None:
    with atomic_writer(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays of an .npz file, or None if it is missing or damaged."""

    def read() -> dict[str, np.ndarray]:
        with path.open("rb") as file, np.load(file) as saved:
            return dict(saved)

    try:
        return retry(read, f"read {path}")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def key(*parts: object) -> str:
    return hashlib.sha256(ascii((_VERSION, parts)).encode()).hexdigest()[:32]


def load(name: str, stamp: str) -> dict[str, np.ndarray] | None:
    """Return what was saved under `name`, if that was for the same `stamp` and is whole."""
    with contextlib.suppress(RuntimeError):  # Python raises this if there is no home folder.
        if (saved := read_arrays(_path(name))) and saved.get("stamp") == stamp:
            return saved
    return None


def save(name: str, stamp: str, **arrays: np.ndarray) -> None:
    try:
        _path(name).parent.mkdir(parents=True, exist_ok=True)
        write_arrays(_path(name), stamp=stamp, **arrays)
    except (OSError, RuntimeError) as error:
        log.warning("Cannot write to the cache (%s); set RESNET_CACHE_DIR to a folder that you can write", error)


def _path(name: str) -> Path:
    return cache_folder() / "records" / f"{name}.npz"
