"""Arrays in an .npz file, which is written whole or not at all."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from resnet.files import atomic_writer, retry


def write_arrays(path: Path, /, **arrays: Any) -> None:
    with atomic_writer(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Those of an .npz file, or None if it is missing or damaged."""

    def read() -> dict[str, np.ndarray]:
        with path.open("rb") as file, np.load(file) as saved:
            return dict(saved)

    try:
        return retry(read, f"read {path}")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None
