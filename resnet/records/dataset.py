"""A numbered set of labelled images in many files, of which any thread may read any record."""

import bisect
import contextlib
import hashlib
import os
import resource
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from resnet.comm.pool import own_cores, start_pool
from resnet.comm.watchdog import watched
from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.files import read_uncached, retry
from resnet.progress import ProgressBar
from resnet.records import example, framing
from resnet.records.framing import BadRecord
from resnet.records.index import Index
from resnet.records.manifest import Manifest, read_manifest
from resnet.records.schema import Layout, Record, Schema
from resnet.records.sources import Source

_COUNTED_RECORDS = 4096
T = TypeVar("T")
_CHUNK = 32


class Reader:
    def __init__(self, source: Source, index: Index) -> None:
        self.source = source
        self.index = index
        self._descriptors: dict[int, int] = {}
        self._lock = threading.Lock()
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_descriptors = min(limit // 8, 1024) if limit > 0 else 1024

    def __len__(self) -> int:
        return self.index.firsts[-1]

    def locate(self, number: int) -> str:
        shard = self._shard_of(number)
        return f"{self.source.path(shard)}, record {number - self.index.firsts[shard]}"

    def payload(self, number: int) -> bytes:
        shard = self._shard_of(number)
        start = self.index.ends.item(number - 1) if number > self.index.firsts[shard] else 0
        size = self.index.ends.item(number) - start
        # Only a scan checks this, and a stored index skips the scan.
        if not 0 <= size - framing.OVERHEAD <= framing.MAX_PAYLOAD:
            raise framing.BadRecord(f"{framing.too_large((size - framing.OVERHEAD) % 2**32)}, at byte offset {start}")
        try:
            return framing.unframe(self._read(shard, start, size), start)
        except framing.BadRecord:
            pass  # Perhaps only this read was bad, so the record is read once more.
        except OSError:
            self._reopen(shard)
        path = self.source.path(shard)
        return framing.unframe(retry(lambda: read_uncached(path, start, size), f"read {self.locate(number)}"), start)

    def examples(self, numbers: Iterable[int]) -> Iterator[example.Features]:
        """Parse these records. Bad ones are passed over: they are reported when they are used."""
        for number in numbers:
            with contextlib.suppress(framing.BadRecord):
                yield example.parse(self.payload(number))

    def sample(self, count: int) -> list[int]:
        """The numbers of at most `count` records, always the same ones."""
        return sorted(np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False).tolist())

    def close(self) -> None:
        with self._lock:
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])

    def __del__(self) -> None:
        self.close()

    def _shard_of(self, number: int) -> int:
        if not 0 <= number < self.index.firsts[-1]:
            raise IndexError(f"record {number} of {len(self)}")
        return bisect.bisect_right(self.index.firsts, number) - 1

    def _reopen(self, shard: int) -> None:
        """Replace a handle that may be stale. It keeps its number, since other threads may be reading."""
        with self._lock, contextlib.suppress(OSError):
            if shard in self._descriptors:
                with self.source.path(shard).open("rb", buffering=0) as file:
                    os.dup2(file.fileno(), self._descriptors[shard], inheritable=False)

    def _read(self, shard: int, start: int, size: int) -> bytes:
        # The first files stay open and none is evicted. Under shuffled reads that hits as often as any
        # other policy, and no thread can close a file that another is reading.
        if (descriptor := self._descriptors.get(shard)) is not None:
            return os.pread(descriptor, size, start)
        descriptor = os.open(f"{self.source.folder}/{self.source.names[shard]}", os.O_RDONLY)
        with self._lock:
            keep = len(self._descriptors) < self._most_descriptors and shard not in self._descriptors
            if keep:
                self._descriptors[shard] = descriptor
        try:
            return os.pread(descriptor, size, start)
        finally:
            if not keep:
                os.close(descriptor)


class Dataset:
    """Records are numbered through the files in natural order of their names. See `open_dataset`."""

    def __init__(
        self,
        reader: Reader,
        schema: Schema,
        class_num: int,
        class_names: tuple[str, ...] | None,
        manifest: Manifest | None,  # It is None unless it describes exactly these records.
    ) -> None:
        self.source = reader.source
        self.schema = schema
        self.class_num = class_num
        self.class_names = class_names
        self.single_label = schema.layout is Layout.SINGLE
        self.fingerprint = _fingerprint(reader, schema)
        self.conversion = AS_FILES_SAY
        self.is_converted = False  # It is true if the build already did this to the pictures.
        self.reader = reader
        self._manifest = manifest

    def __len__(self) -> int:
        return len(self.reader)

    @property
    def class_descriptions(self) -> list[str] | None:
        """Those of the dictionary that the records were built with. They hold for any part of the shards."""
        manifest = read_manifest(self.source.folder)
        is_of_these = manifest and tuple(manifest.class_names or ()) == self.class_names
        return manifest.class_descriptions if manifest and is_of_these else None

    @property
    def pending_conversion(self) -> RgbConversion:
        """The records' images must be decoded with this."""
        return AS_FILES_SAY if self.is_converted else self.conversion

    def read(self, number: int) -> Record:
        """Any thread may call this. It raises BadRecord."""
        return self.schema.record(self.reader.payload(int(number)), self.class_num)

    def locate(self, number: int) -> str:
        return self.reader.locate(int(number))

    def name_of(self, number: int) -> str:
        with contextlib.suppress(framing.BadRecord):
            return self.read(number).name or self.locate(number)
        return self.locate(number)

    def label_counts(self, threshold: float = PRESENT_FROM, most: int = _COUNTED_RECORDS) -> np.ndarray:
        """Images that have each class. Unless the manifest has counted so, estimated from `most` records."""
        manifest = self._manifest
        if manifest and (manifest.counted_from == threshold or self.single_label):
            return np.array(manifest.label_counts, np.int64)
        counts, as_in_manifest = np.zeros((2, self.class_num), np.int64)
        sample = self.reader.sample(most)
        for number in sample:
            with contextlib.suppress(framing.BadRecord):
                record = self.read(number)
                counts[record.present(threshold)] += 1
                as_in_manifest[record.present(manifest.counted_from if manifest else threshold)] += 1
        estimate = counts * (len(self) / len(sample))
        if manifest:  # The sample only corrects its counts, so that they stay exact for labels of 0 and 1.
            stored = np.array(manifest.label_counts)
            estimate = np.where(as_in_manifest, stored * counts / np.maximum(as_in_manifest, 1), stored + estimate)
        return np.round(estimate).astype(np.int64)

    def close(self) -> None:
        self.reader.close()


def _fingerprint(reader: Reader, schema: Schema) -> str:
    """Checkpoints keep this to know their data again, so it must never change for the same records."""
    content = framing.join_digests(zip(reader.index.counts, reader.index.digests, strict=True))
    described = f"{len(reader)} {content} {schema.image_key} {schema.label_key} {schema.offset}"
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def visit(dataset: Dataset, action: Callable[[Record], T], world: World) -> Iterator[tuple[int, T | BadRecord]]:
    """All ranks call this. For each record of its share, a rank gets the number, and `action`'s result or the fault."""

    def one(number: int) -> T | BadRecord:
        try:
            return action(dataset.read(number))
        except BadRecord as error:
            return error
        except OSError as error:
            return BadRecord(f"cannot be read: {error.strerror}")

    share = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)
    chunks = (share[start : start + _CHUNK] for start in range(0, len(share), _CHUNK))

    def results(cores: int) -> Iterator[tuple[int, T | BadRecord]]:
        with start_pool(cores) as pool, ProgressBar(str(dataset.source), "records", len(share)) as progress:
            done = pool.map(lambda chunk: [(number, one(number)) for number in chunk], chunks)
            for some in watched(done, "reading the records"):
                yield from some
                progress.advance(len(some))

    return results(own_cores(world))
