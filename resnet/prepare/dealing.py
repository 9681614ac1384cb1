"""Move the records from the shards that were written first to the final shards of each split and fold.

Splits must keep copies together, and copies are known only once every picture is decoded. Moving the records
afterwards saves decoding them twice.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.comm.pool import start_pool
from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.files import atomic_writer
from resnet.images import BadImage, perceptual
from resnet.prepare.earlier import draw_as_before
from resnet.prepare.output import FinishedShard, disk_errors
from resnet.prepare.plan import GROUPS, BuildPlan, PlannedShard, cut_shards
from resnet.prepare.shards import earlier_file, read_catalog, read_receipt, receipts_folder, remove_shard
from resnet.progress import ProgressBar
from resnet.records import example, framing
from resnet.records.catalog import Catalog
from resnet.splits.copies import Look, originals, places_in, unit_keys

log = logging.getLogger(__name__)
_LENGTHS, _DEALT = "lengths.npy", "dealt.npy"
_IN_WORDS = {"train": "training", "val": "validation", "test": "test"}
_SHARDS_A_ROUND = 4


class Deal(NamedTuple):
    """The first and the final shards. A first shard's positions are record numbers; a final one's index _DEALT."""

    first: list[PlannedShard]
    last: list[PlannedShard]
    left_out: int


class _Records:
    """Reads the records of the first shards by their number."""

    def __init__(self, shards: Sequence[PlannedShard], scratch: Path) -> None:
        self.shards, self.lengths = shards, np.load(scratch / _LENGTHS, "r")
        self._stops = np.array([shard.stop for shard in shards])

    def shard_of(self, numbers: np.ndarray) -> np.ndarray:
        return self._stops.searchsorted(numbers, "right")

    def framed(self, numbers: np.ndarray) -> Iterator[bytes]:
        places = self.shard_of(numbers)
        for run in np.split(np.arange(len(numbers)), np.flatnonzero(np.diff(places)) + 1) if len(numbers) else ():
            shard = self.shards[places[run[0]]]
            sizes, own = self.lengths[shard.start : shard.stop].astype(np.int64) + framing.OVERHEAD, numbers[run]
            starts = (np.cumsum(sizes) - sizes)[own - shard.start]
            with shard.path.open("rb", buffering=0) as file:
                for start, size in zip(starts.tolist(), sizes[own - shard.start].tolist(), strict=True):
                    yield os.pread(file.fileno(), size, start)

    def look(self, number: int, side: int) -> perceptual.Thumbnail | None:
        with contextlib.suppress(BadImage, framing.BadRecord):
            [framed] = self.framed(np.array([number]))
            image = example.parse(framing.unframe(framed, 0))["image"].bytes_list.value[0]
            return perceptual.thumbnail(image, side)
        return None


def settle(plan: BuildPlan, settings: BuildSettings) -> tuple[Deal, Catalog]:
    """Decide where each record goes. The catalog has a row for each that was written."""
    first, catalog = _written(plan, settings)
    catalog = dataclasses.replace(catalog, about=plan.corrected)
    rows = catalog.rows
    rows["hash"] *= settings.near_copies  # A hash of 0 matches nothing, here or later.
    look = _Records(first, plan.scratch).look
    pictures = rows["file"][originals(rows, look)]
    if copies := len(rows) - len(np.unique(pictures)):
        log.info("%d images are copies of others, perhaps resized or mirrored; see --nonear_copies", copies)
    rows["unit"] = unit_keys(rows["group"], pictures)
    if (is_added := catalog.is_added()).any():
        rows["unit"] = _units_as_without(is_added, rows, look)
    sources = {
        source: np.concatenate([np.arange(shard.start, shard.stop) for shard in first if shard.source == source])
        for source in dict.fromkeys(shard.source for shard in first)
    }
    kept = sources if settings.keep_copies else _without_leaks(sources, rows["unit"], pictures)
    last, dealt, position = [], [], 0
    for source, numbers in kept.items():
        if source == "train" and len(plan.draw.parts) > 1:
            own = catalog.take(numbers) if len(numbers) < len(rows) else catalog
            commonest = np.argsort(-np.bincount(own.classes), kind="stable")[:3].tolist()
            tasks = [
                (Path(first[0].images).resolve(), (plan.class_names or range(plan.class_num))[c]) for c in commonest
            ]
            places = draw_as_before(own, plan.draw, settings, earlier_file(plan, settings), tasks)
            parts = {part: numbers[places == place] for place, part in enumerate(plan.draw.parts)}
            for part, members in parts.items():
                last += cut_shards(part, position, position := position + len(members), plan.folder_of(part), settings)
                dealt.append(members)
            continue
        for shard in (shard for shard in first if shard.source == source):
            start, stop = position + numbers.searchsorted([shard.start, shard.stop])
            last.append(shard._replace(start=int(start), stop=int(stop)))
        dealt.append(numbers)
        position += len(numbers)
    np.save(plan.scratch / _DEALT, np.concatenate(dealt))
    return Deal(first, last, len(rows) - position), catalog


def _units_as_without(is_added: np.ndarray, rows: np.ndarray, look: Look) -> np.ndarray:
    """A unit's key decides its split, so a picture that corrections add takes its unit's key, and changes none."""
    numbers, units = np.flatnonzero(~is_added), rows["unit"].copy()
    given = rows[numbers]
    pictures = given["file"][originals(given, lambda number, side: look(int(numbers[number]), side))]
    units[numbers] = unit_keys(given["group"], pictures)
    mates = places_in(given["unit"], rows["unit"])
    is_joining = is_added & (mates >= 0)
    units[is_joining] = units[numbers[mates[is_joining]]]
    return units


def _written(plan: BuildPlan, settings: BuildSettings) -> tuple[list[PlannedShard], Catalog]:
    groups, first, catalogs, lengths, position = np.load(plan.scratch / GROUPS, "r"), [], [], [], 0
    for shard in plan.shards:
        catalog = read_catalog(shard, settings)
        catalog.rows["group"] = groups[shard.start : shard.stop]
        catalogs.append(dataclasses.replace(catalog, rows=catalog.rows[catalog.rows["bytes"] > 0]))
        lengths.append(np.array(read_receipt(shard, settings).lengths, np.uint32))
        first.append(shard._replace(start=position, stop=(position := position + len(lengths[-1]))))
    np.save(plan.scratch / _LENGTHS, np.concatenate(lengths))
    return first, Catalog.joined(catalogs)


def _without_leaks(sources: dict[str, np.ndarray], units: np.ndarray, pictures: np.ndarray) -> dict[str, np.ndarray]:
    """Leave out what the user's own splits share. The test set stays whole, and validation comes before training."""
    kept = dict(sources)
    for (source, _), (other, theirs) in itertools.combinations(sources.items(), 2):
        own = kept[source]
        if (is_shared := np.isin(units[own], units[theirs])).any():
            copies = int(np.isin(pictures[own], pictures[theirs]).sum())
            counts = {"are copies of": copies, "share a group with": is_shared.sum() - copies}
            how = " and ".join(f"{count} {words}" for words, count in counts.items() if count)
            what = f"of the {len(own)} {_IN_WORDS[source]} images, {how} {_IN_WORDS[other]} images"
            if is_shared.all():
                cure = "keep them with --keep_copies, or give --nonear_copies if they only look alike"
                raise UserError(f"{what}, which leaves none; give other images, {cure}")
            log.info("%s, so they are left out; --keep_copies keeps them", what.capitalize())
            kept[source] = own[~is_shared]
    return kept


def numbers_in(shards: Sequence[PlannedShard], scratch: Path) -> np.ndarray:
    dealt = np.load(scratch / _DEALT, "r")
    return np.concatenate([dealt[shard.start : shard.stop] for shard in shards])


def deal_records(deal: Deal, plan: BuildPlan, settings: BuildSettings, world: World) -> list[FinishedShard]:
    """All ranks write the final shards, and rank 0 gets their list. Each first shard is removed once it is used."""
    records = world.together(lambda: _Records(deal.first, plan.scratch))
    to_do = world.on_root(lambda: _to_rewrite(deal, records, plan.scratch))
    changed = {shard.path for _, shard in to_do}
    intact = {shard.path for shard in deal.last} - changed
    spent = [place for place, shard in enumerate(deal.first) if shard.path not in intact]
    size, digests = _SHARDS_A_ROUND * world.size, {}

    def rewrite(shards: list[tuple[int, PlannedShard]]) -> dict[PlannedShard, int]:
        own = [shard for _, shard in shards]
        # With several threads, copying goes on during a sync.
        with disk_errors(settings.output), start_pool(_SHARDS_A_ROUND) as pool:
            found = pool.map(lambda shard: _rewrite(shard, records, plan.scratch, settings), own)
            return dict(zip(own, found, strict=True))

    def remove_spent(before: int) -> None:
        while spent and spent[0] < before:
            remove_shard(deal.first[spent.pop(0)], settings)

    with ProgressBar("Dealing the records", "shards", len(to_do)) as progress:
        for start in range(0, len(to_do), size):
            own, next_needs = to_do[start : start + size][world.rank :: world.size], to_do[start + size :][:1]
            for found in world.gather(world.together(functools.partial(rewrite, own))):
                digests.update(found)
            world.on_root(functools.partial(remove_spent, next_needs[0][0] if next_needs else len(deal.first)))
            progress.advance(len(to_do[start : start + size]))

    def finished(shard: PlannedShard) -> FinishedShard:
        if shard in digests:
            (receipts_folder(shard.folder, settings) / shard.name).replace(shard.path)
        digest = digests[shard] if shard in digests else read_receipt(shard, settings).digest
        return FinishedShard(shard.folder, shard.name, records.lengths[numbers_in([shard], plan.scratch)], digest)

    return world.together(lambda: list(map(finished, deal.last)) if world.is_root else [])


def _to_rewrite(deal: Deal, records: _Records, scratch: Path) -> list[tuple[int, PlannedShard]]:
    """Return the final shards that must be written, each with the number of the first shard that it starts in."""
    first, found = {shard.path: shard for shard in deal.first}, []
    for shard in deal.last:
        numbers, before = numbers_in([shard], scratch), first.get(shard.path)
        if not (before and np.array_equal(numbers, np.arange(before.start, before.stop))):
            found.append((int(records.shard_of(numbers[:1]).min(initial=len(deal.first))), shard))
    return sorted(found)


def _rewrite(shard: PlannedShard, records: _Records, scratch: Path, settings: BuildSettings) -> int:
    numbers, checksums = numbers_in([shard], scratch), []
    with atomic_writer(receipts_folder(shard.folder, settings) / shard.name) as file:
        for framed in records.framed(numbers):
            file.write(framed)
            checksums.append(int.from_bytes(framed[-framing.FOOTER.size :], "little"))
    return framing.digest(records.lengths[numbers].tolist(), checksums)
