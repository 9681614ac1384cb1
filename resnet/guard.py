"""The rule for every output: a command replaces only what the same command wrote earlier, and never an input.

A file's look proves nothing, since a user's table can look like ours. So each output gets a mark that names its
command and has a digest of its content. The mark is an extended attribute, or a file in a hidden folder beside it.
"""

import contextlib
import filecmp
import hashlib
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from resnet.errors import UserError
from resnet.files import read_json, write_atomically

log = logging.getLogger(__name__)
MARKS_FOLDER = ".resnet-outputs"
_ATTRIBUTE = "user.resnet.output"
_MOST_HASHED = 256 << 20  # A larger file is known by its size and its time of change.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # A Path has made one slash of the two.


class _Mark(NamedTuple):
    name: str  # A file that the user has renamed is theirs.
    command: str
    subject: str
    digest: str


@dataclass(frozen=True)
class Outputs:
    """A command is about to write these. Call `guard` before any long work, and write within `replacing`."""

    command: str
    paths: Sequence[Path]
    inputs: Collection[str | Path] = ()
    overwrite: bool = False
    # What the output is of, such as a heat map's picture. Results of different subjects do not replace each other.
    subject: str = ""
    outdates: Collection[str] = ()  # The results of these subjects are all contained in this one's.
    # For a place that is the command's own, such as a run's report.html. What it wrote there without a mark (in an
    # earlier release) or for another subject is kept as a copy, and does not stop the command.
    looks_like_ours: Callable[[Path], bool] | None = None
    cure: str = "choose another --output, or add --overwrite"

    def guard(self) -> Self:
        if refusal := self.refusal():
            raise UserError(refusal)
        return self

    def refusal(self) -> str | None:
        for path in self.paths:
            refuse_url(path)
            if source := _input_in(path, self.inputs):
                what = "is also an input" if source.samefile(path) else f"holds the input {source}"
                return f"{path} {what}, which is never replaced; name another output"
            if not self.overwrite and (objection := self._objection(path)) and not self._is_kept_as_copy(path):
                return f"{path} {objection}, so it is not replaced; {self.cure}"
        return None

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Guard again, since files may have come during the work, and mark what the block writes."""
        self.guard()
        before = {path: _version(path) for path in self.paths}
        kept = [path for path in self.paths if not self.overwrite and self._objection(path)]
        copies = {path: _copy_aside(path) for path in kept}
        try:
            yield
        finally:
            for path in self.paths:
                if _version(path) not in (None, before[path]):
                    self._mark(path.resolve())
            for path, copy in copies.items():
                if path.exists() and filecmp.cmp(path, copy, shallow=False):
                    copy.unlink()
                else:
                    log.info("The earlier %s is kept as %s", path.name, copy)

    def _objection(self, path: Path) -> str | None:
        if not _has_content(path):
            return None
        if not (mark := _read_mark(path)):
            return f"exists, and is not known to come from `resnet {self.command}`"
        if mark.command != self.command:
            return f"was written by `resnet {mark.command}`"
        if mark.digest != _digest(path):
            return f"has changed since `resnet {mark.command}` wrote it"
        if mark.subject not in (self.subject, *self.outdates):
            return f"was written for {mark.subject or 'the defaults'}, not for {self.subject or 'the defaults'}"
        return None

    def _is_kept_as_copy(self, path: Path) -> bool:
        if not self.looks_like_ours or not path.is_file():
            return False
        if mark := _read_mark(path):
            return (mark.command, mark.digest) == (self.command, _digest(path))
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return self.looks_like_ours(path)
        return False

    def _mark(self, path: Path) -> None:
        mark = json.dumps(_Mark(path.name, self.command, self.subject, _digest(path)))
        with contextlib.suppress(OSError):  # NFS and some others have no extended attributes.
            os.setxattr(path, _ATTRIBUTE, mark.encode())
            # Copying and many editors drop the attribute, and an edited file must not pass for an earlier release's.
            if not self.looks_like_ours and not _mark_file(path).exists():
                return
        with contextlib.suppress(OSError):  # Without a mark, the next command refuses, and nothing is lost.
            _mark_file(path).parent.mkdir(exist_ok=True)
            write_atomically(_mark_file(path), mark)


def refuse_url(output: str | Path) -> None:
    if _URL.match(str(output)):
        raise UserError(f"{output} is a URL, but results go only to local paths; write them here, and upload them")


def starts_with(path: Path, pattern: bytes) -> bool:
    """Return whether a regular expression matches the start of a file, for `looks_like_ours`."""
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(4096), re.DOTALL))


def _input_in(path: Path, inputs: Collection[str | Path]) -> Path | None:
    """Return the input that `path` is, under any name or link, or that it holds."""
    if not _has_content(path):
        return None
    for source in map(Path, inputs):
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # Not every setting is a path.
            source = source.expanduser()
            if source.samefile(path) or (path.is_dir() and source.resolve().is_relative_to(path.resolve())):
                return source
    return None


def _has_content(path: Path) -> bool:
    """Nothing is lost in a pipe, a device, or an empty file or folder."""
    with contextlib.suppress(OSError, ValueError):  # Writing there fails with the real reason.
        return any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size > 0
    return False


def _version(path: Path) -> tuple[int, int, int] | None:
    if not _has_content(path):
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(path: Path) -> str:
    try:
        if path.is_dir():
            parts = [(each.name, _digest(each)) for each in sorted(path.iterdir()) if each.name != MARKS_FOLDER]
            return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
        if (status := path.stat()).st_size > _MOST_HASHED:
            return f"{status.st_size} {status.st_mtime_ns}"
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"


def _mark_file(path: Path) -> Path:
    return path.parent / MARKS_FOLDER / f"{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}.json"


def _read_mark(link: Path) -> _Mark | None:
    path = link.resolve()
    for read in (lambda: json.loads(os.getxattr(path, _ATTRIBUTE)), lambda: read_json(_mark_file(path))):
        with contextlib.suppress(OSError, ValueError, TypeError):
            if (mark := _Mark(*read())).name == path.name:
                return mark
    return None


def keep_copy(path: Path) -> None:
    """Keep what is about to be replaced, unless there is such a copy already."""
    earlier = path.parent.glob(f"{path.stem}.earlier-*{path.suffix}")
    if path.is_file() and not any(filecmp.cmp(path, each, shallow=False) for each in earlier):
        log.info("The earlier %s is kept as %s", path.name, _copy_aside(path))


def _copy_aside(path: Path) -> Path:
    names = (path.with_suffix(f".earlier-{number}{path.suffix}") for number in itertools.count(1))
    return Path(shutil.copyfile(path, next(name for name in names if not os.path.lexists(name))))
