"""Reading any record of many files, from any thread."""

import bisect
import contextlib
import os
import resource
import threading
from collections.abc import Iterable, Iterator

import numpy as np

from resnet.files import read_uncached, retry
from resnet.records import example, framing
from resnet.records.index import Index
from resnet.records.sources import Source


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
        if not 0 <= size - framing.OVERHEAD <= framing.MAX_PAYLOAD:  # a stored index is not held to it by a scan
            raise framing.BadRecord(f"{framing.too_large((size - framing.OVERHEAD) % 2**32)}, at byte offset {start}")
        try:
            return framing.unframe(self._read(shard, start, size), start)
        except framing.BadRecord:
            pass  # perhaps only this read was bad; a record is given up after a second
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
