"""Copy inputs to a node's own disk, and keep the copies that are still fresh."""

import contextlib
import fnmatch
import json
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from resnet.checkpoints.lock import FileLock, LockedError
from resnet.config.job import Input
from resnet.config.secrets import reveal
from resnet.errors import UserError, import_extra
from resnet.files import retry, write_atomically
from resnet.launch.http_source import HttpSource, file_name
from resnet.launch.plan import absolute_source

PREFIX = ".resnet-stage"
MANIFEST_VERSION = 1
_COPIES_AT_ONCE = 8
_VERSION_FIELDS = ("size", "mtime", "ETag", "etag", "LastModified", "last_modified", "generation", "CRC", "created")


@dataclass(frozen=True)
class Staged:
    copied: int
    reused: int


@dataclass(frozen=True)
class _Remote:
    path: str
    size: int | None
    version: str  # It changes whenever the file does.
    mtime: float | None


def stage(entry: Input, root: Path) -> Staged:
    """Make `root / entry.destination` hold the source's matching files. Only our own copies are ever removed."""
    folder = root / entry.destination

    def attempt() -> Staged:
        system, files = _list(entry, folder)
        with _locked(folder, root):
            return _update(folder, system, files, entry)

    try:
        return retry(attempt, f"stage {entry.source} in {folder}")
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise UserError(
            f"cannot stage {entry.source} in {folder}: {error}; check permissions and credentials"
        ) from None


def _open_source(source: str) -> tuple[Any, str]:
    if "://" not in source:
        return LocalFileSystem(), absolute_source(source)
    if source.startswith(("http://", "https://")):
        return HttpSource(), reveal(source)
    if source.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3")
    try:
        return fsspec.url_to_fs(reveal(source), skip_instance_cache=True)
    except (ImportError, ValueError) as error:
        raise UserError(f"cannot read {source}: {error}; use a path, or install fsspec's package for it") from None


def _list(entry: Input, folder: Path) -> tuple[Any, dict[str, _Remote]]:
    system, top = _open_source(entry.source)
    try:
        if (info := system.info(top))["type"] != "directory":
            found = {file_name(top) if isinstance(system, HttpSource) else PurePosixPath(top).name: info}
        elif isinstance(system, LocalFileSystem):
            if folder.resolve().is_relative_to(Path(top).resolve()):
                raise UserError(f"the destination {folder} lies in its source; choose a folder outside it")
            found = dict(_walk(Path(top), "", ()))
        else:
            listed = system.find(top, detail=True).items()
            found = {path.removeprefix(top).lstrip("/"): info for path, info in listed if not path.endswith("/")}
    except FileNotFoundError:
        raise UserError(f"there is nothing at {entry.source}; correct the input's source") from None
    except _credential_errors():
        raise UserError(f"no credentials for {entry.source}; export them, and list them in job.env.keep") from None
    files = {name: _remote(entry, info) for name, info in found.items() if _matches(name, entry.mask)}
    if not files:
        raise UserError(f"no file in {entry.source} matches {entry.mask!r}; correct the input's source or mask")
    for name in filter(_escapes, files):
        raise UserError(f"{entry.source} holds {name!r}, which would land outside {folder}; leave it out with a mask")
    return system, files


def _credential_errors() -> tuple[type[Exception], ...]:
    """botocore is loaded only if a source is in S3."""
    errors = sys.modules.get("botocore.exceptions")
    return (errors.NoCredentialsError, errors.PartialCredentialsError) if errors else ()


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike fsspec's listing, follow links: data sets are often folders of them."""
    if folder.resolve() in above:
        return
    for path in folder.iterdir():
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/", (*above, folder.resolve()))
        elif path.is_file():
            status = path.stat()
            yield prefix + path.name, {"name": str(path), "size": status.st_size, "mtime": status.st_mtime}
        elif path.is_symlink():  # A broken link is an error only if the mask selects it.
            yield prefix + path.name, {"name": str(path)}


def _remote(entry: Input, info: dict[str, Any]) -> _Remote:
    version = json.dumps([absolute_source(entry.source), *map(info.get, _VERSION_FIELDS)], default=str)
    if all(info.get(name) is None for name in _VERSION_FIELDS if name != "size"):
        version = uuid.uuid4().hex  # Nothing would show a change, so no copy is fresh.
    mtime = info.get("mtime", info.get("LastModified"))
    mtime = mtime.timestamp() if isinstance(mtime, datetime) else mtime
    return _Remote(info["name"], info.get("size"), version, mtime if isinstance(mtime, int | float) else None)


def _matches(name: str, mask: str) -> bool:
    if PurePosixPath(name).name.startswith(PREFIX):
        return False
    if "/" not in mask:
        return fnmatch.fnmatchcase(PurePosixPath(name).name, mask)
    try:
        return bool(re.match(glob_translate(mask.removeprefix("./")), name))
    except ValueError as error:
        raise UserError(f"mask {mask!r}: {error}") from None


def _escapes(name: str) -> bool:
    return not name or name.startswith("/") or ".." in name.split("/")


@contextlib.contextmanager
def _locked(folder: Path, root: Path) -> Iterator[None]:
    """Jobs that share a node wait for one copy."""
    if folder.is_relative_to(root) and not root.exists():
        # Everyone can read /tmp, but the data may be private.
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
    waiting = tenacity.Retrying(retry=tenacity.retry_if_exception_type(LockedError), wait=tenacity.wait_fixed(1))
    lock = waiting(FileLock, folder / f"{PREFIX}.lock")
    try:
        yield
    finally:
        lock.release()


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_text())
        if manifest["version"] == MANIFEST_VERSION:
            return {name: record for name, record in manifest["files"].items() if not _escapes(name)}
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UserError(f"{path} is damaged or from a newer release; remove {path.parent} to copy afresh")


def _update(folder: Path, system: Any, files: dict[str, _Remote], entry: Input) -> Staged:
    manifest = folder / f"{PREFIX}.json"
    known = _read_manifest(manifest)
    oldest = datetime.fromisoformat(entry.created_after).timestamp() if entry.created_after else 0
    for name in files.keys() - known.keys():
        if (folder / name).exists():
            raise UserError(f"{folder / name} is not a staged copy and would be lost; choose another destination")
    fresh = {name for name in files if _is_fresh(folder / name, known.get(name), files[name], oldest)}
    for path in [*(folder / name for name in known.keys() - fresh), *folder.glob(f"{PREFIX}-*")]:
        path.unlink(missing_ok=True)
    wanted = [name for name in files if name not in fresh]
    needed, free = sum(files[name].size or 0 for name in wanted), shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{entry.source} needs {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB free; "
            "set LOCAL_SCRATCH to a larger disk"
        )
    # A copy appears only when it is whole, so the manifest can go first and a killed run loses no finished file.
    records = {name: known[name] for name in fresh}
    records |= {name: {"version": files[name].version, "copied": time.time()} for name in wanted}
    write_atomically(manifest, json.dumps({"version": MANIFEST_VERSION, "files": records}))

    def copy(number: int, name: str) -> None:
        _copy(system, files[name], folder / f"{PREFIX}-{number}", folder / name)

    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        list(pool.map(copy, range(len(wanted)), wanted))
    return Staged(len(wanted), len(fresh))


def _is_fresh(copy: Path, record: dict[str, Any] | None, remote: _Remote, oldest: float) -> bool:
    if not record or record["version"] != remote.version or record["copied"] < oldest:
        return False
    return copy.is_file() and remote.size in (None, copy.stat().st_size)  # Sites clean /tmp file by file.


def _copy(system: Any, remote: _Remote, partial: Path, target: Path) -> None:
    try:
        system.get_file(remote.path, str(partial))
    except FileNotFoundError:
        raise UserError(f"{remote.path} is listed but cannot be opened; mend it, or leave it out by a mask") from None
    if remote.size not in (None, partial.stat().st_size):
        raise OSError(f"{remote.path} changed size while it was copied")
    if remote.mtime is not None:  # Caches that go by this time then agree on every node.
        os.utime(partial, (time.time(), remote.mtime))
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(target)
