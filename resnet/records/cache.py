"""Results of scanning shards, kept outside the data folder. The cache is never needed, so it never fails."""

import contextlib
import hashlib
import logging
from pathlib import Path

import numpy as np

from resnet.files import cache_folder
from resnet.records.arrays import read_arrays, write_arrays

log = logging.getLogger(__name__)
_VERSION = 1


def key(*parts: object) -> str:
    return hashlib.sha256(ascii((_VERSION, parts)).encode()).hexdigest()[:32]


def load(name: str, stamp: str) -> dict[str, np.ndarray] | None:
    """Return what was saved under `name`, if that was for the same `stamp` and is whole."""
    with contextlib.suppress(RuntimeError):  # there is no home folder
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
