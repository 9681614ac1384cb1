"""The hidden folder beside an output, which holds a lock and a journal for each run that has not finished."""

import contextlib
import logging
import shutil
import uuid
from pathlib import Path

from resnet.checkpoints.lock import FolderLock
from resnet.errors import UserError
from resnet.files import PARTIAL_SUFFIX
from resnet.inference.journal import Journal

log = logging.getLogger(__name__)
_SECONDS_WORTH_KEEPING = 60


class Unfinished:
    """Call `look_for`, then `follow` for as long as it agrees, then `open`."""

    def __init__(self, output: Path) -> None:
        self._folder = output.with_name(f".{output.name}{PARTIAL_SUFFIX}")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = _OutputLock(self._folder)
        self._identity = ""
        self._matching: list[Journal] = []
        self._journals: list[Journal] = []

    def look_for(self, identity: str) -> bool:
        """Whether a run with these weights and settings has left anything."""
        self._identity = identity
        self._journals = [Journal(folder) for folder in self._runs() if folder.name.startswith(identity)]
        self._matching = list(self._journals)
        return bool(self._matching)

    def follow(self, fingerprint: str) -> bool:
        """Whether one of those runs has the next batch too."""
        self._matching = [journal for journal in self._matching if journal.follow(fingerprint)]
        return bool(self._matching)

    def open(self) -> Journal:
        """The journal that matched longest. No batch that did not match is overwritten."""
        fresh = Journal(self._folder / f"{self._identity}-{uuid.uuid4().hex[:8]}")
        self._journals.append(fresh)
        journal = max(self._journals, key=lambda each: (each.batches, not each.has_more()))
        if journal.has_more():
            journal.branch(fresh.folder)
        journal.open()
        for other in self._runs():
            if other != journal.folder and (images := _work_in(other)[0]):
                why = "other weights or settings"
                if other.name.startswith(self._identity):
                    why = "images that differ from these in name, order, size or time of change"
                log.warning("WARNING: %s holds %d results of a run with %s; they are set aside", other, images, why)
        return journal

    def clear(self, finished: Journal) -> None:
        """A mistyped command must not cost another run's work, unless that is quickly done again."""
        finished.close()
        shutil.rmtree(finished.folder, ignore_errors=True)
        for other in self._runs():
            images, seconds = _work_in(other)
            if seconds < _SECONDS_WORTH_KEEPING:
                shutil.rmtree(other, ignore_errors=True)
            else:
                log.warning("WARNING: %s still holds %d results; resume that run, or delete the folder", other, images)

    def close(self) -> None:
        for journal in self._journals:
            journal.close()
        with contextlib.suppress(OSError):  # must not hide the error that brought us here
            for folder in self._runs():
                if not any(mark.names for mark in Journal(folder).marks()):
                    shutil.rmtree(folder)
            if not self._runs():
                (self._folder / ".lock").unlink()  # while it is held, or it might be the next job's
        self._lock.release()
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _runs(self) -> list[Path]:
        return sorted(path for path in self._folder.iterdir() if path.is_dir())


def _work_in(folder: Path) -> tuple[int, float]:
    images, seconds = 0, 0.0
    for mark in Journal(folder).marks():
        images, seconds = images + len(mark.names), seconds + mark.seconds
    return images, seconds


class _OutputLock(FolderLock):
    """A model folder's lock, without its words about checkpoints."""

    def __init__(self, folder: Path) -> None:
        try:
            super().__init__(folder)
        except UserError as error:
            raise (error.__cause__ or error) from None

    def _already_live(self, text: str) -> UserError:
        holder = text.partition("\n")[0] or "another process"
        return UserError(
            f"another job is writing this output ({holder}); stop it, or choose another --output. "
            "If it is a rank of this job, add --share_work"
        )
