"""Get a data set's features, from the cache or the backbone. The ranks share the work, and each ends with all of it.

The records go in windows. A window is read and hashed while the one before is computed, and then only its missing
pictures are decoded. So a pass that stops early has not read a large set to its end.
"""

import contextlib
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.comm.memory import spare_on_host
from resnet.comm.watchdog import watched
from resnet.comm.world import World
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.backbones import Backbones, Held
from resnet.evaluation.cache.features import Features, Part
from resnet.evaluation.cache.keys import picture_digest
from resnet.evaluation.cache.labels import SparseLabels
from resnet.evaluation.cache.pictures import Pictures
from resnet.evaluation.cache.store import Places
from resnet.inputs.decoding import Picture, read_or_skip, read_picture
from resnet.inputs.pipeline import evaluation_batches
from resnet.model.frozen import kept_for
from resnet.records import BadRecord, Dataset

_SHARE_OF_MEMORY = 0.5
_LABEL_BYTES = 512  # A record with some dozens of labels takes this much.
_FIRST_BATCHES, _MOST_BATCHES = 16, 128  # Each rank has so many in a window.
_WINDOW_BYTES = 128 << 20
_COUNTED_RECORDS = 256


class Timing(NamedTuple):
    """It describes one batch on every rank. Cached features do not count in it."""

    pictures: float  # The busiest rank computed this many. One that lacked half of its mirror images counts half.
    input_seconds: float  # This rank spent this long waiting for pictures.
    seconds: float


class Computed(NamedTuple):
    features: Features
    timings: list[Timing]  # Each batch that was computed has one.

    @property
    def seconds_each(self) -> float | None:
        """The seconds that a rank takes for a picture, or None if all were cached. The first batch is the slowest."""
        settled = self.timings[1:] or self.timings
        return sum(each.seconds for each in settled) / sum(each.pictures for each in settled) if settled else None


class _Hashed(NamedTuple):
    """Consecutive records. Only those that could be read have a row."""

    records: np.ndarray
    digests: list[bytes]
    labels: SparseLabels
    bad: dict[int, str]


def features_of(
    dataset: Dataset,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    world: World,
    threads: int,
    places: Places | None = None,
    speed: InferenceSettings | None = None,
) -> Computed:
    """Collective. Only what is missing is computed. For some records give a `Subset`, and for files `Pictures`."""
    features = blank(dataset, spec, world)
    backbones = Backbones(spec, weights, dataset.pending_conversion, world, places, speed)
    with (
        contextlib.closing(backbones),
        contextlib.closing(fill(features, dataset, backbones, world, threads)) as rounds,
    ):
        return Computed(features, [each for each in watched(rounds, "computing features") if each.pictures])


def count_cached(
    dataset: Dataset,
    spec: ModelSpec,
    weights: Mapping[str, np.ndarray],
    model_dir: Path | None = None,
    speed: InferenceSettings | None = None,
) -> int:
    """Return how many records need no computing. Of a large set, it is an estimate from a sample.

    It is for rank 0 alone, and builds no network. The backbone's weights are enough.
    """
    backbones = Backbones(spec, weights, dataset.pending_conversion, World(), Places(model_dir), speed)
    if any(store.is_empty() for store in backbones.stores):
        return 0
    sample = np.random.default_rng(0).choice(len(dataset), min(len(dataset), _COUNTED_RECORDS), replace=False)
    digests = _hash(dataset, np.sort(sample).tolist()).digests
    is_cached = np.all([backbone.lists(digests) for backbone in backbones.each], axis=0)
    return round(len(dataset) * float(is_cached.mean())) if digests else 0


def most_records(spec: ModelSpec, world: World) -> int:
    """Return how many records fit in this rank's share of the memory that the job may take."""
    return int(_SHARE_OF_MEMORY * spare_on_host(world.local_size) / _record_bytes(spec))


def blank(dataset: Dataset, spec: ModelSpec, world: World) -> Features:
    """Collective."""

    def make() -> Features:
        if (count := len(dataset)) > (most := most_records(spec, world)):
            raise UserError(
                f"the features of {count:,} records do not fit in half of the free memory, which holds {most:,} for "
                "each rank; lower --max_train_records or --max_val_records, use a head that only pools, or drop "
                "--cache_features"
            )
        shape, kind = kept_for(spec)
        return Features(np.zeros((count, *shape), kind), SparseLabels.blank(count, dataset.class_num), {})

    return world.together(make)


def fill(
    features: Features, dataset: Dataset, backbones: Backbones, world: World, threads: int
) -> Generator[Timing, None, None]:
    """Collective. Each item adds records to blank `features`: one batch from every rank, or else cached ones alone."""
    assert dataset.pending_conversion == backbones.conversion
    with contextlib.closing(_windows(dataset, backbones, world, threads)) as windows:
        for hashed, waited in windows:
            with contextlib.closing(_Window(hashed, backbones, world).fill(features, dataset, threads)) as rounds:
                for pictures, input_seconds, seconds in rounds:
                    for store in backbones.stores:
                        store.save_if_due()
                    reading = waited * pictures * world.size / max(len(hashed.records), 1)
                    yield Timing(pictures, input_seconds + reading, seconds + reading)


class _Window:
    """Records with the same bytes are one picture here, so they have the very same features."""

    def __init__(self, hashed: _Hashed, backbones: Backbones, world: World) -> None:
        self._hashed, self._backbones, self._world = hashed, backbones, world
        self._digests = list(dict.fromkeys(hashed.digests))
        numbers = {digest: number for number, digest in enumerate(self._digests)}
        self._picture_of = np.array([numbers[digest] for digest in hashed.digests], np.int64)
        self._first_record = hashed.records[np.unique(self._picture_of, return_index=True)[1]]
        self._held = world.on_root(lambda: [backbone.look_up(self._digests) for backbone in backbones.each])
        self._undecodable: dict[int, str] = {}

    def fill(self, features: Features, dataset: Dataset, threads: int) -> Generator[Timing, None, None]:
        world, backbones, size = self._world, self._backbones.each, self._backbones.each[0].batch_size
        shares = [held.is_missing.mean(axis=1) for held in self._held]
        work = np.average(shares, axis=0, weights=[each.cost for each in backbones]) if self._digests else np.empty(0)
        missing, end = np.flatnonzero(work), features.done + len(self._hashed.records) + len(self._hashed.bad)
        # After each round, the records are ready up to the first that a later round computes.
        stops = [*self._first_record[missing[:: size * world.size]].tolist(), end]
        if stops[0] > features.done:
            self._add_to(features, stops[0], work)
            yield Timing(0, 0, 0)
        if not len(missing):
            return
        for backbone, share in zip(backbones, shares, strict=True):
            if share.any():
                world.together(backbone.build)  # The batches' timings must not hold this.
        own = missing[np.arange(len(missing)) // size % world.size == world.rank].tolist()
        batches = evaluation_batches(self._pictures(dataset), world, self._backbones.spec, size, threads, own)
        with contextlib.closing(batches):
            for stop in stops[1:]:
                began = time.monotonic()
                batch = next(batches, None)
                input_seconds = time.monotonic() - began
                computed = (batch.records, self._compute(batch.images, batch.records), batch.bad) if batch else None
                everyones = list(filter(None, world.allgather(computed)))
                for pictures, maps, bad in everyones:
                    self._take(pictures, maps, bad)
                self._add_to(features, stop, work)
                busiest = max(float(work[pictures].sum()) for pictures, _, _ in everyones)
                yield Timing(busiest, input_seconds, time.monotonic() - began)

    def _pictures(self, dataset: Dataset) -> Pictures:
        def read(picture: int) -> bytes:
            data = dataset.read(self._first_record[picture]).image
            if picture_digest(data) != self._digests[picture]:  # Its features would go under the other's key.
                raise BadRecord("it changed while it was being read")
            return data

        conversion = dataset.pending_conversion
        return Pictures(len(self._digests), read, conversion, lambda each: dataset.locate(self._first_record[each]))

    def _compute(self, pixels: np.ndarray, pictures: np.ndarray) -> list[np.ndarray]:
        return [
            backbone.compute(pixels, Held(held.maps[pictures], held.is_missing[pictures]))
            for backbone, held in zip(self._backbones.each, self._held, strict=True)
        ]

    def _take(self, pictures: np.ndarray, maps: list[np.ndarray], bad: dict[int, str]) -> None:
        self._undecodable |= bad
        for backbone, held, new in zip(self._backbones.each, self._held, maps, strict=True):
            held.maps[pictures] = new
            backbone.keep([self._digests[each] for each in pictures], new, held.is_missing[pictures])

    def _add_to(self, features: Features, stop: int, work: np.ndarray) -> None:
        hashed, start = self._hashed, features.done
        rows = np.arange(*hashed.records.searchsorted([start, stop]))
        is_bad = np.isin(self._picture_of[rows], list(self._undecodable))
        bad = {record: why for record, why in hashed.bad.items() if start <= record < stop}
        bad |= {int(hashed.records[row]): self._undecodable[int(self._picture_of[row])] for row in rows[is_bad]}
        rows = rows[~is_bad]
        maps = self._backbones.join([held.maps[self._picture_of[rows]] for held in self._held])
        features.add(Part(maps, hashed.labels[rows], hashed.records[rows], dict(sorted(bad.items()))))
        features.cached += int(np.count_nonzero(work[self._picture_of[rows]] == 0))


def _windows(
    dataset: Dataset, backbones: Backbones, world: World, threads: int
) -> Generator[tuple[_Hashed, float], None, None]:
    """Collective. Each comes with the seconds that this rank waited for it."""
    size, pool = backbones.each[0].batch_size, ThreadPoolExecutor(max(threads, 1), "hashing")
    most = min(max(_WINDOW_BYTES // (_record_bytes(backbones.spec) * size * world.size), 1), _MOST_BATCHES)

    def started() -> Iterator[list[Future[_Hashed]]]:
        firsts, count = range(0, len(dataset), size), min(_FIRST_BATCHES, most)
        while firsts:
            own = firsts[world.rank : count * world.size : world.size]
            yield [pool.submit(_hash, dataset, range(first, min(first + size, len(dataset)))) for first in own]
            firsts, count = firsts[count * world.size :], min(2 * count, most)

    try:
        windows = started()
        pending = next(windows, None)
        while pending is not None:
            began = time.monotonic()
            by_rank = world.allgather([each.result() for each in pending])
            batches = [each[turn] for turn in range(len(by_rank[0])) for each in by_rank if turn < len(each)]
            pending = next(windows, None)
            yield _joined(batches), time.monotonic() - began
    finally:
        pool.shutdown(cancel_futures=True)


def _hash(dataset: Dataset, numbers: Sequence[int]) -> _Hashed:
    def digest(data: bytes, _: object) -> Picture:
        return Picture(picture_digest(data), (0, 0), False)

    found = read_or_skip(dataset, numbers, lambda number: read_picture(dataset, number, digest))
    return _Hashed(
        found.records, [picture.data for picture in found.pictures], SparseLabels.from_dense(found.labels), found.bad
    )


def _joined(parts: Sequence[_Hashed]) -> _Hashed:
    return _Hashed(
        np.concatenate([part.records for part in parts]),
        [digest for part in parts for digest in part.digests],
        SparseLabels.joined([part.labels for part in parts]),
        {record: why for part in parts for record, why in part.bad.items()},
    )


def _record_bytes(spec: ModelSpec) -> int:
    shape, kind = kept_for(spec)
    return math.prod(shape) * np.dtype(kind).itemsize + _LABEL_BYTES
