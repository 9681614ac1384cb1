"""Storage can fail. So transient errors are retried, and files are written so that a crash leaves no part of one."""

import contextlib
import errno
import json
import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import tenacity

log = logging.getLogger(__name__)
T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
MAX_JSON_BYTES = 16 << 20  # The thresholds of 100,000 classes fit.
RETRY_SECONDS: tuple[float, ...] = (0.1, 0.4, 1.5, 4, 9)
# What disks, NFS, Lustre, GPFS, SMB and FUSE answer while a server is away or a client is evicted.
_TRANSIENT = {
    *(errno.EIO, errno.EREMOTEIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ETIMEDOUT),
    *(errno.ESHUTDOWN, errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET, errno.ECOMM),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.ENOLINK),
    *(errno.ENODEV, errno.ENOBUFS, errno.ENOMEM, errno.EPROTO),
}


class StorageError(Exception):
    """A transient error outlasted its retries. This is no OSError, so that nobody takes it for a mistake."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT


def retrying(pauses: Sequence[float], when: Callable[[BaseException], bool], **options: Any) -> tenacity.Retrying:
    """Return a caller that tries again after each of the `pauses`, and then raises the last error."""
    waits, tries = tenacity.wait_chain(*map(tenacity.wait_fixed, pauses)), tenacity.stop_after_attempt(len(pauses) + 1)
    return tenacity.Retrying(retry=tenacity.retry_if_exception(when), wait=waits, stop=tries, reraise=True, **options)


def retry(action: Callable[[], T], what: str) -> T:
    """Repeat `action` after transient errors. `what` completes "cannot ...".

    The action must open and write its file anew: a stale handle stays stale, and after a failed fsync
    the kernel has dropped the data, so a second fsync would succeed with nothing on disk.
    """

    def warn(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and isinstance(error := state.outcome.exception(), OSError):
            log.warning("WARNING: cannot %s: %s; trying again", what, error.strerror)

    try:
        return retrying(RETRY_SECONDS, is_transient, before_sleep=warn)(action)
    except OSError as error:
        if not is_transient(error):
            raise
        raise StorageError(
            f"cannot {what}: {error.strerror}, even after {sum(RETRY_SECONDS):g} s of retries; "
            "run the same command again once the storage works"
        ) from error


def check_writable(folder: Path) -> None:
    """Make the folder, and raise now the OSError that would otherwise end a long job.

    It writes a file, since permission bits know nothing of read-only mounts, root squashing or a server's own rules.
    """
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def read_uncached(path: Path, start: int = 0, size: int = -1) -> bytes:
    """Ask the storage itself, for a second look at bytes that seemed damaged."""
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # This is only a hint.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(start)
        return file.read(size)


def read_at_most(path: Path, limit: int) -> bytes:
    """Read a file or pipe that should be small. A larger one is an OSError, as if the system refused it."""
    with path.open("rb") as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise OSError(errno.EFBIG, f"it is over {size}", str(path))
    return content


def as_system_text(text: str) -> str:
    """Spell text from a file as a command line would. A path with accents then opens in an ASCII locale too."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def read_json(path: Path) -> Any:
    """Read a file of settings, or raise OSError or ValueError."""
    try:
        return json.loads(read_at_most(path, MAX_JSON_BYTES))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden file that takes the place of `path` once it is wholly on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("xb") as file:
            yield file
            put_in_place(file, path)
    finally:
        with contextlib.suppress(OSError):  # This must not hide the error that brought us here.
            partial.unlink()


def put_in_place(file: BinaryIO, path: Path) -> None:
    """Close a file, and move it to `path` on the same file system once it is wholly on disk."""
    with file:
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
    _sync_folder(path.parent)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_writer(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if is_transient(error):  # Some network file systems never sync a folder, which is no fault.
            raise


def cache_folder() -> Path:
    """All of a user's runs share this folder. It raises RuntimeError for a user who has no home."""
    if folder := os.environ.get("RESNET_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resnet-horovod"
