"""The unit of work of `predict` and `features`: a numbered batch of images, and its result.

Batches are cut from the input alone, so the network sees the same ones on any number of ranks and after a resume.
"""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from resnet.comm.watchdog import watched
from resnet.images.paths import files_of
from resnet.inference.listing import Entry, Listed, located
from resnet.predict.formats import Format

if TYPE_CHECKING:
    from resnet.inference.engine import Engine


class Batch(NamedTuple):
    number: int
    images: list[Listed]


class Skipped(NamedTuple):
    listed: Listed
    complaint: str


@dataclass
class Result:
    number: int
    fingerprint: str
    rows: bytes  # These bytes go into the output as they are.
    names: list[str] = field(default_factory=list)  # Only images that have rows are named.
    skipped: list[Skipped] = field(default_factory=list)


def in_batches(images: Iterator[Listed], batch_size: int) -> Iterator[Batch]:
    for number in itertools.count():
        if not (some := list(itertools.islice(images, batch_size))):
            return
        yield Batch(number, some)


def fingerprint(entries: Iterable[Entry]) -> str:
    """The result changes with the images' names, labels and files. No file is read for it."""
    facts = [(entry.name, entry.label, str(entry.path), *map(_stamp, files_of(entry.path))) for entry in entries]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[int, int, bool] | None:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116 (runs for every image)
        return status.st_size, int(status.st_mtime), os.access(path, os.R_OK)  # A copy may lose parts of a second.
    return None


class _Item(NamedTuple):
    entry: Entry
    listed: Listed
    batch: Sequence[Listed]
    result: Result


def run_batches(
    engine: "Engine", batches: Iterable[Batch], batch_size: int, form: Format, finish: Callable[[Result], None]
) -> None:
    """One stream goes through the engine, so it decodes the next batch while the network has this one."""

    def items() -> Iterator[_Item]:
        # A list may come slowly through a pipe, and other ranks may be slower than this one.
        for number, images in watched(batches, "waiting for the next images", math.inf):
            entries = list(map(located, images))
            result = Result(number, fingerprint(entries), b"" if number else form.header)
            yield from (_Item(*pair, images, result) for pair in zip(entries, images, strict=True))

    def skip(item: _Item, reason: str) -> None:
        item.result.skipped.append(Skipped(item.listed, f"{item.entry.place}cannot read {item.entry.name}: {reason}"))
        if len(item.result.skipped) == len(item.batch):  # The engine gives nothing for such a batch.
            finish(item.result)

    outputs = engine.run(items(), lambda item: item.entry.path, batch_size, skip)
    for good, features, logits in watched(outputs, "predicting"):
        result, entries = good[0].result, [item.entry for item in good]
        result.names = [entry.name for entry in entries]
        result.rows += form.rows(entries, features, logits, engine.unfamiliar_scores(features))
        finish(result)
