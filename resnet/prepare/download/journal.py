"""What became of each URL.

Each rank appends to a file of its own, which needs no locks on a shared file system.
Look-ups go through a private database on local disk, so memory stays flat for any list.
"""

import contextlib
import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

FOLDER = ".download"
_PATTERN = "journal-v1-*.jsonl"


class Outcome(NamedTuple):
    key: str
    status: str
    detail: str = ""
    path: str = ""  # It is relative to --save_dir.
    size: int = 0
    content: str = ""  # This is a hash of the picture.
    redirected_to: str = ""  # This is a hash of the address.


def key_of(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:24]


@contextlib.contextmanager
def appending(save_dir: Path, rank: int) -> Iterator[Callable[[Outcome], object]]:
    """Start a journal whose name sorts after all that are there."""
    folder = save_dir / FOLDER
    number = 1 + max((int(path.name.split("-")[2]) for path in folder.glob(_PATTERN)), default=0)
    path = folder / _PATTERN.replace("*", f"{number:09}-{rank}-{time.time_ns()}")
    with path.open("x", buffering=1) as file:
        yield lambda outcome: file.write(json.dumps(outcome) + "\n")
    if path.stat().st_size == 0:
        path.unlink()


class Outcomes:
    """The latest outcome of each URL that `wanted` accepts."""

    def __init__(self, save_dir: Path, wanted: Callable[[str], bool] = lambda key: True) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("PRAGMA cache_size = -100000")  # A negative size is in kilobytes.
        self._database.execute(f"CREATE TABLE outcomes ({', '.join(Outcome._fields)}, PRIMARY KEY (key))")
        self.update(outcome for outcome in _journalled(save_dir) if wanted(outcome.key))

    def update(self, outcomes: Iterable[Outcome]) -> None:
        self._database.executemany(f"REPLACE INTO outcomes VALUES ({','.join('?' * len(Outcome._fields))})", outcomes)

    def get(self, key: str) -> Outcome | None:
        row = self._database.execute("SELECT * FROM outcomes WHERE key = ?", (key,)).fetchone()
        return Outcome(*row) if row else None

    def repeated_pictures(self, copies: int, redirects: int) -> set[str]:
        """Return the pictures that were served for `copies` URLs, or at an address that `redirects` URLs lead to."""
        query = """
            SELECT content FROM outcomes WHERE content != '' GROUP BY content HAVING COUNT(*) >= ?
            UNION SELECT content FROM outcomes WHERE content != '' AND redirected_to != ''
            GROUP BY content, redirected_to HAVING COUNT(*) >= ?"""
        return {content for (content,) in self._database.execute(query, (copies, redirects))}

    def close(self) -> None:
        self._database.close()


def _journalled(save_dir: Path) -> Iterator[Outcome]:
    for path in sorted((save_dir / FOLDER).glob(_PATTERN)):
        # Another rank may remove its empty journal meanwhile.
        with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, TypeError):  # A killed run may leave half a line.
                    yield Outcome(*json.loads(line))
