"""This lock guards a model folder, a build, a file of predictions and a staged copy."""

import contextlib
import errno
import fcntl
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from resnet.errors import UserError
from resnet.files import is_transient, retry

T = TypeVar("T")
HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 4
_TEXT_BYTES = 320


class LockedError(UserError):
    """Another process holds the lock."""


class FileLock:
    """The kernel drops a killed run's flock, so nothing blocks a restart.

    Some parallel file systems have no flock, or only within a node. For those the holder
    also rewrites the file every few seconds, and a newcomer watches whether it changes.
    On SMB a lock bars every other descriptor, even the holder's own, so there is only ever one.
    The package filelock trusts a flock that succeeds, so it would let in a second host there.
    """

    def __init__(self, path: Path, refusal: str = "{holder} holds the lock") -> None:
        """Take the lock, or raise LockedError with the `refusal`, in which {holder} stands for a host and a process."""
        self._path, self._refusal = path, refusal
        self._descriptor: int | None = None
        self._has_flock = False
        self._released = threading.Event()
        try:
            what = f"write in {path.parent}"
            retry(lambda: path.parent.mkdir(parents=True, exist_ok=True), what)
            retry(self._refuse_if_live, what)
            retry(self._beat, what)
        except BaseException:
            self._close()
            raise
        self._thread = threading.Thread(target=self._keep_beating, name="lock", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)
        self._close()

    def _refuse_if_live(self) -> None:
        before = self._read_anew()
        if not before or (self._has_flock and before.startswith(f"host {socket.gethostname()},")):
            return
        for _ in range(_MISSED_HEARTBEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if not (now := self._read_anew()):
                return
            if now != before:
                raise self._already_live(now)

    def _read_anew(self) -> str:
        """NFS shows what another host wrote only to those who open the file afterwards."""
        return _text(self._reopen())

    def _reopen(self) -> int:
        self._close()
        descriptor = self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._has_flock = True
        except OSError as error:
            self._has_flock = False
            if error.errno in (errno.EAGAIN, errno.EACCES):
                holder = ""
                with contextlib.suppress(OSError):  # SMB lets only the holder read.
                    holder = _text(descriptor)
                self._close()
                raise self._already_live(holder) from None
            if is_transient(error):
                self._close()
                raise
        return descriptor

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _already_live(self, text: str) -> LockedError:
        return LockedError(self._refusal.replace("{holder}", text.partition("\n")[0] or "another process"))

    def _beat(self) -> None:
        descriptor = self._reopen() if self._descriptor is None else self._descriptor
        text = f"host {socket.gethostname()}, process {os.getpid()}\n{time.time():.3f}\n"
        try:
            os.pwrite(descriptor, text.ljust(_TEXT_BYTES).encode(), 0)
            os.fsync(descriptor)
        except OSError as error:
            if error.errno == errno.ESTALE:  # The handle is lost for good, and its flock with it.
                self._close()
            raise

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, UserError):  # The next save reports a failing disk.
                self._beat()


class FolderLock(FileLock):
    """It allows one live run in a model folder."""

    def __init__(self, folder: Path) -> None:
        refusal = f"a run is already live in {folder} ({{holder}}); stop it, or use another --model_dir"
        write_in(folder, functools.partial(super().__init__, folder / ".lock", refusal))


def _text(descriptor: int) -> str:
    return os.pread(descriptor, _TEXT_BYTES, 0).decode(errors="replace").strip("\0")


def write_in(folder: Path, action: Callable[[], T]) -> T:
    """Run `action`, which writes in `folder`. Transient errors are retried; the others are the user's to cure."""
    try:
        return retry(action, f"write in {folder}")
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "free some space or lower --max_to_keep" if is_full else "use a folder that you can write to"
        raise UserError(
            f"cannot write in {folder}: {error.strerror or error}; earlier checkpoints are untouched; {cure}"
        ) from error
