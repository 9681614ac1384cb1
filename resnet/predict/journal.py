"""The results of an unfinished `predict` or `features`, in a hidden folder beside the output.

Each run appends the batches that it computes to a new numbered part file, and never changes an earlier one. Nothing is
synced, so a run may die at any moment: a checksum tells which batches reached the disk. A part's name
starts with the run's identity, which is a digest of everything but the images that decides the results.
"""

import collections
import contextlib
import hashlib
import itertools
import json
import logging
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from resnet.checkpoints.file import stored_form
from resnet.checkpoints.lock import FileLock
from resnet.config.predict import ImageSettings
from resnet.files import PARTIAL_SUFFIX, atomic_writer
from resnet.model.pretrained import Pretrained
from resnet.parts.plugins import plugin_digests
from resnet.predict.batches import Result
from resnet.predict.formats import Format
from resnet.version import VERSION

log = logging.getLogger(__name__)
_SECONDS_WORTH_KEEPING = 60
_JOURNAL_VERSION = 2
# These only say where things are, and what is found there counts instead. Any other setting counts, a new one too.
_PLACES = {"model_dir", "checkpoint", "dictionary", "thresholds", "plugins", "list", "images", "output", "result"}
_WITHOUT_EFFECT = {"share_work", "max_rejects", "stall_timeout", "overwrite"}
_FACTS_OF_VERSION_1 = {
    "settings": "encoding activation image_size view eval_crop interpolation eval_flips bands pixel_range precision "
    "xla cpu_kernels batch_size format top_k top_k_pred threshold",
    "model": "architecture head depth width transformer batch_norm_epsilon class_num class_names activation "
    "head_dropout prototypes rendering image_size eval_size view eval_crop interpolation eval_flips mean std",
}


class Header(NamedTuple):
    """The line of JSON before a batch's rows."""

    fingerprint: str
    names: list[str]
    unreadable: int
    seconds: float  # This is the time since the batch before.
    size: int  # The rows take this many bytes.
    checksum: int


class Journal:
    """Call `look_for`, then `follow` for as long as it agrees, then `start`, and `add` for each new batch."""

    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(f".{output.name}{PARTIAL_SUFFIX}")
        self._lock = FileLock(
            self.folder / ".lock",
            "another job is writing this output ({holder}); stop it, or choose another --output. "
            "If it is a rank of this job, add --share_work",
        )
        self._identity = ""
        # It maps a batch's number and fingerprint to its part file and offset.
        self._saved: dict[tuple[int, str], tuple[Path, int]] = {}
        self._places: list[tuple[Path, int]] = []  # The batches of this run's output lie here.
        self._part: BinaryIO | None = None

    def look_for(self, identity: str, earlier_identity: Callable[[], str]) -> bool:
        """Return whether a run with these weights and settings has left anything."""
        self._identity = identity
        for run in sorted(filter(Path.is_dir, self.folder.iterdir())):
            if run.name.startswith(earlier_identity()):
                _upgrade(run, _new_part(self.folder, identity))
        for part in self._parts(identity):
            for number, offset, header in _whole_batches(part):
                self._saved[number, header.fingerprint] = part, offset
        return bool(self._saved)

    def follow(self, fingerprint: str) -> bool:
        """Take over the next batch, if it is saved and was made from the same images."""
        if place := self._saved.get((len(self._places), fingerprint)):
            self._places.append(place)
        return place is not None

    def start(self) -> None:
        self._saved.clear()
        self._unused = self._unused_work()
        for identity, (images, _) in self._unused.items():
            why = "other weights or settings"
            if identity == self._identity:
                why = "images that differ from these in name, order, size or time of change"
            log.warning("WARNING: %s holds %d results of a run with %s; they are set aside", self.folder, images, why)
        self._path = _new_part(self.folder, self._identity)
        self._part = self._path.open("xb")
        self._last_added = time.monotonic()

    def add(self, result: Result) -> None:
        assert self._part
        before, self._last_added = self._last_added, time.monotonic()
        about = result.fingerprint, result.names, len(result.skipped), round(self._last_added - before, 6)
        self._places.append((self._path, self._part.tell()))
        _write(self._part, result.number, Header(*about, len(result.rows), zlib.crc32(result.rows)), result.rows)

    def batches(self) -> Iterator[tuple[Header, bytes]]:
        """Yield the batches of this run's output, in order."""
        for part, places in itertools.groupby(self._places, lambda place: place[0]):
            with part.open("rb") as file:
                for _, offset in places:
                    file.seek(offset)
                    yield _read(file)[1:]

    def names(self) -> Iterator[str]:
        return (name for header, _ in self.batches() for name in header.names)

    def clear(self) -> None:
        """A mistyped command must not cost another run's work, unless that is quickly done again."""
        kept = {name: images for name, (images, seconds) in self._unused.items() if seconds >= _SECONDS_WORTH_KEEPING}
        for part in self._parts():
            if part == self._path or part.name.partition("-")[0] not in kept:
                part.unlink()
        if images := sum(kept.values()):
            log.warning("WARNING: %s still holds %d results; resume that run, or delete it", self.folder, images)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failure here must not hide the error that ended the run.
            if self._part:
                self._part.close()
        with contextlib.suppress(OSError):
            if self._part and self._path.exists() and not any(h.names for *_, h in _whole_batches(self._path)):
                self._path.unlink()
            if [path.name for path in self.folder.iterdir()] == [".lock"]:
                (self.folder / ".lock").unlink()  # Once released, the file might be the next job's lock.
        self._lock.release()
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def _parts(self, identity: str = "*") -> list[Path]:
        return sorted(self.folder.glob(f"{identity}-*.part"))

    def _unused_work(self) -> dict[str, tuple[int, float]]:
        """The images and seconds of the batches that this run does not take over, by identity."""
        used, work = set(self._places), collections.defaultdict[str, tuple[int, float]](lambda: (0, 0.0))
        for part in self._parts():
            identity = part.name.partition("-")[0]
            for _, offset, header in _whole_batches(part):
                if header.names and (part, offset) not in used:
                    images, seconds = work[identity]
                    work[identity] = images + len(header.names), seconds + header.seconds
        return work


def _new_part(folder: Path, identity: str) -> Path:
    numbers = [int(part.stem.rpartition("-")[2]) for part in folder.glob("*-[0-9]*.part")]
    return folder / f"{identity}-{max(numbers, default=0) + 1:04}.part"


def _write(part: BinaryIO, number: int, header: Header, rows: bytes) -> None:
    part.write(f"{json.dumps([number, *header])}\n".encode() + rows)
    part.flush()


def _read(part: BinaryIO) -> tuple[int, Header, bytes]:
    number, *fields = json.loads(part.readline())
    header = Header(*fields)
    return number, header, part.read(header.size)


def _whole_batches(part: Path) -> Iterator[tuple[int, int, Header]]:
    """The number, offset and header of each batch, up to the first that is cut or damaged."""
    with part.open("rb") as file, contextlib.suppress(ValueError, TypeError):
        while True:
            offset = file.tell()
            number, header, rows = _read(file)
            if zlib.crc32(rows) != header.checksum:
                return
            yield number, offset, header


def _upgrade(run: Path, new_part: Path) -> None:
    """Version 1 had a folder for each run, with the headers in `index` and the rows in `rows`."""
    with (
        atomic_writer(new_part) as part,
        contextlib.suppress(FileNotFoundError, ValueError, TypeError),  # The run may have died at any moment.
        (run / "index").open("rb") as index,
        (run / "rows").open("rb") as rows,
    ):
        for number, line in enumerate(index):
            header = Header(*json.loads(line))
            _write(part, number, header, rows.read(header.size))
    shutil.rmtree(run)


def identity_of(config: ImageSettings, model: Pretrained, form: Format) -> str:
    return _digest(_facts(config, model, form), model)


def identity_in_version_1(config: ImageSettings, model: Pretrained, form: Format) -> str:
    """Return the identity that release 7b828c4 gave to the same run."""
    facts = _facts(config, model, form)
    facts["version"] = ["0.1.0", 1]
    for group, names in _FACTS_OF_VERSION_1.items():
        facts[group] = {name: value for name, value in facts[group].items() if name in names.split()}
    facts["plugins"] = [_source_of(plugin) for plugin in config.plugins.split(",") if plugin]
    return _digest(facts, model)


def _source_of(plugin: str) -> bytes | str:
    path = Path(getattr(sys.modules.get(plugin), "__file__", None) or plugin).expanduser()
    return path.read_bytes() if path.is_file() else plugin


def _facts(config: ImageSettings, model: Pretrained, form: Format) -> dict[str, Any]:
    return {
        "version": [VERSION, _JOURNAL_VERSION],
        "settings": {name: value for name, value in vars(config).items() if name not in _PLACES | _WITHOUT_EFFECT},
        "plugins": plugin_digests(config.plugins),
        "model": stored_form(model.spec),
        "format": [form.kind, form.selector and form.selector.facts(), *[model.unfamiliar] * form.flags_unfamiliar],
    }


def _digest(facts: dict[str, Any], model: Pretrained) -> str:
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=_plain).encode())
    for name, value in sorted(model.weights.items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()[:24]


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)
