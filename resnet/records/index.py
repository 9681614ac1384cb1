"""Where every record lies. Ranks share the work of finding out, and each keeps four bytes a record."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from resnet.comm.world import World
from resnet.errors import UserError
from resnet.files import retry
from resnet.records import cache, framing
from resnet.records.manifest import Manifest, read_index
from resnet.records.sources import Source

log = logging.getLogger(__name__)
T = TypeVar("T")
_ANNOUNCE_BYTES = 1 << 30


@dataclass(frozen=True)
class Index:
    firsts: list[int]  # It has the number of each shard's first record, and then the total.
    ends: np.ndarray  # Each record ends at this byte offset in its shard.
    digests: list[int]
    stamp: str  # It changes when any file is touched.

    @property
    def counts(self) -> list[int]:
        return [end - first for first, end in itertools.pairwise(self.firsts)]


def load_index(source: Source, manifest: Manifest | None, world: World) -> Index:
    """Take the index from the builder, else from the cache, else from the shards."""
    stats = _for_each_shard(source, world, _size_and_time)
    sizes = [size for size, _ in stats]
    name, stamp = cache.key(world.on_root(source.resolved_folder), source.names), cache.key(stats)
    found: dict[str, np.ndarray] = {}

    def look_up() -> tuple[list[int], list[int]] | None:
        found.update(_from_builder(source, manifest, sizes) or cache.load(name, stamp) or {})
        return (found["counts"].tolist(), found["digests"].tolist()) if found else None

    if known := world.on_root(look_up):
        counts, digests = known
        lengths = found.pop("lengths") if world.is_root else np.empty(sum(counts), np.uint32)
        world.broadcast_array(lengths)
    else:
        if sum(sizes) > _ANNOUNCE_BYTES or len(sizes) > 100:
            log.info("Indexing %d shards of %s; later runs use the cached index", len(sizes), source)
        counts, digests, lengths = _scan(source, world)
        if world.is_root:
            cache.save(name, stamp, counts=np.array(counts), digests=np.array(digests, np.uint64), lengths=lengths)
    firsts = [0, *itertools.accumulate(counts)]
    return Index(firsts, _as_ends(lengths, firsts, max(sizes)), digests, stamp)


def check_counts(source: Source, expected: Sequence[int | None], index: Index) -> None:
    for shard, (wanted, count) in enumerate(zip(expected, index.counts, strict=True)):
        check_count(source.path(shard), wanted, count, int(index.ends[index.firsts[shard + 1] - 1]) if count else 0)
        if count == 0 and wanted is None:
            log.warning("%s is empty", source.path(shard))


def check_count(path: Path, wanted: int | None, count: int, size: int) -> None:
    """Only a count kept elsewhere reveals a shard that was cut between two records."""
    if wanted is not None and count < wanted:
        raise UserError(
            f"{path} is cut short at byte offset {size}, after {count} of its {wanted} records; copy or build it again"
        )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _for_each_shard(source: Source, world: World, action: Callable[[Path], T]) -> list[T]:
    """Deal the shards out to the ranks, and give every rank all the results."""

    def own_share() -> list[T]:
        results = []
        for shard in range(world.rank, len(source.names), world.size):
            with reading(path := source.path(shard)):
                results.append(retry(functools.partial(action, path), f"read {path}"))
        return results

    shares = world.allgather(world.together(own_share))
    return [shares[shard % world.size][shard // world.size] for shard in range(len(source.names))]


def _from_builder(source: Source, manifest: Manifest | None, sizes: list[int]) -> dict[str, np.ndarray] | None:
    if manifest is None or [(s.name, s.bytes) for s in manifest.shards] != list(zip(source.names, sizes, strict=True)):
        return None
    lengths = read_index(source.folder, manifest)
    counts = np.array([shard.records for shard in manifest.shards])
    if lengths is None or len(lengths) != counts.sum():
        return None
    digests = np.array([int(shard.digest, 16) for shard in manifest.shards], np.uint64)
    return {"counts": counts, "digests": digests, "lengths": lengths}


def _scan(source: Source, world: World) -> tuple[list[int], list[int], np.ndarray]:
    own: list[np.ndarray] = []

    def scan(path: Path) -> tuple[int, int]:
        lengths, digest = framing.scan(path)
        own.append(lengths)
        return len(lengths), digest

    counts, digests = map(list, zip(*_for_each_shard(source, world, scan), strict=True))
    firsts = [0, *itertools.accumulate(counts)]
    lengths = np.zeros(firsts[-1], np.uint32)
    for shard in reversed(range(world.rank, len(counts), world.size)):
        lengths[firsts[shard] : firsts[shard + 1]] = own.pop()
    return counts, digests, world.sum(lengths)


def _as_ends(lengths: np.ndarray, firsts: list[int], largest_file: int) -> np.ndarray:
    ends = lengths if largest_file < 2**32 else lengths.astype(np.uint64)
    ends += framing.OVERHEAD
    for first, end in itertools.pairwise(firsts):
        np.cumsum(ends[first:end], dtype=ends.dtype, out=ends[first:end])
    return ends
