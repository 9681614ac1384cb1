"""One live run in a model folder."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from pathlib import Path

from resnet.errors import UserError

HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 4


class FolderLock:
    """The kernel drops a killed run's flock, so nothing blocks a restart.

    Some parallel file systems have no flock, or only within a node. For those the holder
    also rewrites the file every few seconds, and a newcomer watches whether it changes.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".lock"
        self._released = threading.Event()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise unwritable(folder, error) from error
        try:
            if self._is_held():
                holder = self._path.read_text().partition("\n")[0] or "another process"
                raise UserError(f"a run is already live in {folder} ({holder}); stop it, or use another --model_dir")
            self._beat()
        except BaseException as error:
            os.close(self._descriptor)
            if isinstance(error, OSError):
                raise unwritable(folder, error) from error
            raise
        self._thread = threading.Thread(target=self._keep_beating, name="lock", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _is_held(self) -> bool:
        has_flock = True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return True
            has_flock = False
        before = self._path.read_text()
        if not before or (has_flock and before.startswith(f"host {socket.gethostname()},")):
            return False
        for _ in range(_MISSED_HEARTBEATS):
            time.sleep(HEARTBEAT_SECONDS)
            if (now := self._path.read_text()) != before:
                return bool(now)
        return False

    def _beat(self) -> None:
        text = f"host {socket.gethostname()}, process {os.getpid()}\n{time.time():.3f}\n"
        os.pwrite(self._descriptor, text.ljust(320).encode(), 0)
        os.fsync(self._descriptor)

    def _keep_beating(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # the next save reports a failing disk
                self._beat()


def unwritable(folder: Path, error: OSError) -> UserError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cure = "free some space or lower --max_to_keep" if is_full else "use a folder that you can write to"
    return UserError(f"cannot write in {folder}: {error.strerror or error}; earlier checkpoints are untouched; {cure}")
