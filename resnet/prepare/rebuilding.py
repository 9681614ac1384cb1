"""A build in a folder that has finished records. They stay whole until the new input has proved good."""

import contextlib
import dataclasses
import filecmp
import functools
import itertools
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from resnet.comm.pool import start_pool
from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.images.paths import find_image, read_file
from resnet.prepare import output
from resnet.prepare.plan import BuildPlan, PlannedShard
from resnet.prepare.shards import receipts_folder
from resnet.prepare.spool import read_entries
from resnet.records.catalog import CATALOG_NAME, Catalog, Described
from resnet.records.manifest import read_manifest

_CHUNK = 64
_CURE = "to keep both, choose another --output; to replace the records, add --overwrite"


def stage_folder(settings: BuildSettings) -> Path:
    return Path(settings.output, f".rebuild-{settings.start_index}")


def staged(plan: BuildPlan, settings: BuildSettings) -> BuildPlan:
    """The same plan in a hidden folder of the output, if it would otherwise replace finished records."""
    in_the_way = [path for path in output.in_the_way(plan, settings) if not path.name.startswith(".")]
    in_the_way += [path for shard in plan.shards if (path := shard.folder / shard.name).exists()]
    if all(receipts_folder(path.parent, settings).exists() for path in in_the_way):
        return plan
    stage = stage_folder(settings)
    return dataclasses.replace(plan, output=stage, shards=moved(plan.shards, plan.output, stage))


def moved(shards: Iterable[PlannedShard], source: Path, target: Path) -> list[PlannedShard]:
    return [shard._replace(folder=target / shard.folder.relative_to(source)) for shard in shards]


def guard_pictures(plan: BuildPlan, settings: BuildSettings, workers: int, world: World) -> None:
    """Collective. Refuse unless every picture of the finished records is still there, with the same bytes.

    After a disk is unmounted or pictures are edited, the records may be the only copy, and a run may need them.
    """
    recorded = world.together(lambda: _recorded(plan, settings) if world.is_root else None)
    if world.on_root(lambda: recorded is None):
        return

    def read_share() -> np.ndarray:
        chunks = itertools.islice(_chunks(plan), world.rank, None, world.size)
        with output.disk_errors(settings.output), start_pool(workers) as pool:
            return np.concatenate([_keys(Catalog()), *pool.map(functools.partial(_read_keys, plan.scratch), chunks)])

    present = world.gather(world.together(read_share))

    def compare() -> None:
        assert recorded is not None
        lost = recorded.rows[~np.isin(_keys(recorded), np.concatenate(present))]
        if len(lost):
            name = next(name for name in _names(plan) if Catalog.of([Described(name)]).rows["name"] == lost["name"][0])
            raise UserError(
                f"{len(lost)} of the {len(recorded.rows)} pictures in {plan.output} are now missing or changed, "
                f"such as {name!r}; restore them (is a disk unmounted?), or else: {_CURE}"
            )

    world.on_root(compare)


def put_in_place(stage: BuildPlan, plan: BuildPlan, settings: BuildSettings) -> None:
    """Remove the old records, and move the first shards and their receipts from the hidden folder to the output."""
    shards = {new.folder / new.name: old.folder / old.name for new, old in zip(stage.shards, plan.shards, strict=True)}
    if not settings.overwrite and _recorded(plan, settings) is None:  # so the pictures could not be compared
        for new, old in shards.items():
            if old.exists() and not filecmp.cmp(new, old, shallow=False):
                raise UserError(f"{old} was built from other labels or pictures than are there now; {_CURE}")
    output.make_room(plan, settings)
    for new, old in shards.items():
        shutil.move(new, old)
    for new, old in zip(stage.folders, plan.folders, strict=True):
        for receipt in list(receipts_folder(new, settings).iterdir()):
            shutil.move(receipt, receipts_folder(old, settings) / receipt.name)


def _recorded(plan: BuildPlan, settings: BuildSettings) -> Catalog | None:
    """The pictures of the finished records that this very plan made, if they have a catalog."""
    built = [each for each in plan.folders if (manifest := read_manifest(each)) and manifest.build == plan.identity]
    catalogs = [catalog for folder in built if (catalog := Catalog.read(folder / CATALOG_NAME))]
    return Catalog.joined(catalogs) if built and len(catalogs) == len(built) and not settings.overwrite else None


def _keys(catalog: Catalog) -> np.ndarray:
    """One number for each picture's name and bytes together."""
    return catalog.rows["name"] + catalog.rows["file"]


def _read_keys(scratch: Path, chunk: PlannedShard) -> np.ndarray:
    found = []
    for entry in read_entries(scratch, chunk.start, chunk.stop):
        if path := find_image(chunk.images, entry.image):
            with contextlib.suppress(BadImage):
                found.append(Described.of(entry.image, read_file(path), None, ()))
    return _keys(Catalog.of(found))


def _names(plan: BuildPlan) -> Iterator[str]:
    for chunk in _chunks(plan):
        yield from (entry.image for entry in read_entries(plan.scratch, chunk.start, chunk.stop))


def _chunks(plan: BuildPlan) -> Iterator[PlannedShard]:
    for shard in plan.shards:
        for start in range(shard.start, shard.stop, _CHUNK):
            yield shard._replace(start=start, stop=min(start + _CHUNK, shard.stop))
