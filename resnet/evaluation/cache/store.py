"""Where features are kept: in the user's cache, which all runs share, and where need be in the run's own folder."""

import logging
import math
import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from resnet.errors import UserError
from resnet.evaluation.cache.segments import Segments, make_room
from resnet.files import cache_folder

log = logging.getLogger(__name__)
FOLDER = "features"
SIZE_VARIABLE, _USUAL_GIGABYTES = "RESNET_FEATURE_CACHE_GB", 2
_SECONDS_BETWEEN_FILES, _BYTES_IN_FILE = 30, 64 << 20


@dataclass
class Places:
    """The folders of one pass over some pictures. Only rank 0 touches them.

    The run's own folder takes what the shared cache does not, so a pass that stops can always go on. A run that takes
    steps `keeps_all` there: features from another device differ in their last bits, and it must resume on the same.
    """

    model_dir: Path | None = None
    keeps_all: bool = False
    is_own_read_only: bool = False
    shared: list[Segments] = field(default_factory=list, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    def mark_begun(self) -> None:
        """The run's own folder of features tells that it has begun, even if that stays empty."""
        if self.model_dir and not self.is_own_read_only:
            try:
                (self.model_dir / FOLDER).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                self.warn(f"cannot keep features in {self.model_dir}", error)

    def warn(self, problem: str, cause: object, cure: str = "a restart computes them again") -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("WARNING: %s (%s); %s", problem, cause, cure)


class Store:
    """One backbone's entries. Features can be computed again, so a file that cannot be used only costs time."""

    def __init__(self, backbone: str, value_bytes: int, places: Places) -> None:
        self._places, self._most_bytes = places, most_bytes()
        self._own = Segments(places.model_dir / FOLDER, backbone, value_bytes) if places.model_dir else None
        self._shared = None
        if self._most_bytes and (folder := self._private_folder()):
            self._shared = Segments(folder, backbone, value_bytes)
            places.shared.append(self._shared)
        self._sources = [each for each in (self._own, self._shared) if each is not None]
        self._new: dict[bytes, bytes] = {}
        self._borrowed: dict[bytes, bytes] = {}  # These came from the shared cache, and the run is to keep a copy.
        self._most_waiting = max(min(_BYTES_IN_FILE, self._most_bytes / 8 or math.inf) // value_bytes, 1)
        self._saved_at = time.monotonic()

    def is_empty(self) -> bool:
        return not any(map(len, self._sources))

    def lists(self, keys: Sequence[bytes]) -> np.ndarray:
        return np.any([np.zeros(len(keys), bool), *(each.lists(keys) for each in self._sources)], axis=0)

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yield the keys that have an entry, each with its value."""
        found = {key: value for key in keys if (value := self._new.get(key) or self._borrowed.get(key))}
        for source in self._sources:
            more = dict(source.read([key for key in keys if key not in found]))
            if source is self._shared and self._places.keeps_all:
                self._borrowed |= more
            found |= more
        yield from found.items()

    def add(self, key: bytes, value: bytes) -> None:
        self._new[key] = value

    def save_if_due(self) -> None:
        is_much = len(self._new) + len(self._borrowed) >= self._most_waiting
        if is_much or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_FILES:
            self.save()

    def save(self) -> None:
        new, borrowed, places = self._new, self._borrowed, self._places
        self._new, self._borrowed, self._saved_at = {}, {}, time.monotonic()
        is_shared = bool(new) and self._share(new)
        own = borrowed if is_shared and not places.keeps_all else borrowed | new
        if own and self._own is not None and not places.is_own_read_only:
            places.mark_begun()
            try:
                self._own.write(own)
            except OSError as error:
                places.warn(f"cannot keep features in {places.model_dir}", error)

    def _share(self, entries: dict[bytes, bytes]) -> bool:
        if self._shared is None or not self._private_folder():
            return False
        folder, in_use = self._shared.folder, {name for each in self._places.shared for name in each.used}
        try:
            if make_room(folder, self._shared.size_of(entries), self._most_bytes, in_use):
                self._shared.write(entries)
                return True
        except OSError as error:
            self._warn_of_cache(error)
        else:
            cure = f"other runs compute them again, unless {SIZE_VARIABLE} and the free space in RESNET_CACHE_DIR allow"
            self._places.warn("not all features fit in the cache", folder, cure)
        return False

    def _private_folder(self) -> Path | None:
        """Features tell much of their pictures, and whoever could write here could change a model."""
        try:
            folder = shared_folder()
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if (status := folder.stat()).st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                folder.chmod(status.st_mode & stat.S_IRWXU)
        except (OSError, RuntimeError) as error:  # The second is for a user who has no home.
            self._warn_of_cache(error)
            return None
        return folder

    def _warn_of_cache(self, error: Exception) -> None:
        self._places.warn("cannot share features with other runs", error, "set RESNET_CACHE_DIR to a folder of yours")


def shared_folder() -> Path:
    """Several users may have the same RESNET_CACHE_DIR."""
    return cache_folder() / f"{FOLDER}-{os.geteuid()}"


def most_bytes() -> float:
    text = os.environ.get(SIZE_VARIABLE) or str(_USUAL_GIGABYTES)
    try:
        if float(text) >= 0:
            return float(text) * 1e9
    except ValueError:
        pass
    raise UserError(f"{SIZE_VARIABLE} is {text!r}; use a number of gigabytes, such as 10, or 0 for no shared cache")
