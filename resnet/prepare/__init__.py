"""`resnet data build`: from images and their labels to shuffled shards.

The other `data` commands are in `download`, `convert`, `verify` and `stats`.
"""

import collections
import contextlib
import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet.comm.pool import own_cores
from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.shared import over_limit
from resnet.errors import UserError
from resnet.guard import Outputs, refuse_url, starts_with
from resnet.images.faults import Ambiguity
from resnet.images.survey import warn_of_ambiguities
from resnet.prepare import dealing, output
from resnet.prepare.earlier import read_earlier
from resnet.prepare.plan import BuildPlan, check_images, make_plan
from resnet.prepare.rgb_conversion import choose_conversion
from resnet.prepare.shards import earlier_file, read_receipt, receipts_folder, write_shards
from resnet.prepare.spool import Reject, read_rejects
from resnet.records import checks
from resnet.records.cache import write_arrays
from resnet.records.catalog import Catalog
from resnet.records.manifest import Manifest, read_manifest
from resnet.records.sources import SPLITS
from resnet.records.text import printable, write_table

__all__ = ["BuildSettings", "Summary", "build", "was_built_from"]

log = logging.getLogger(__name__)
_REJECTS_SHOWN = 20


@dataclass(frozen=True)
class Summary:
    listed: int
    records: dict[Path, int]  # This counts the records in each output folder.
    class_num: int
    rejects_file: Path
    left_out: int = 0  # These images were left out because a held-out split has their copies or groups.

    @property
    def rejected(self) -> int:
        return self.listed - sum(self.records.values()) - self.left_out

    def __str__(self) -> str:
        written = sum(self.records.values())
        places = ", ".join(f"{count} in {folder}" for folder, count in self.records.items())
        rejects = f" (see {self.rejects_file})" if self.rejected else ""
        outcome = f"{written} written ({places}), {self.rejected} rejected{rejects}"
        outcome += f", {self.left_out} left out as held out elsewhere" if self.left_out else ""
        return f"{self.listed} images of {self.class_num} classes: {outcome}"


def build(settings: BuildSettings, world: World | None = None) -> Summary:
    """All ranks call this, and all must see the input and the output."""
    world, on_disk = world or World(), output.disk_errors(settings.output)
    workers = settings.workers or own_cores(world)
    with _planned(settings, world) as plan:
        if built := world.on_root(lambda: _built_before_catalogs(plan, settings)):
            return built
        stage = world.on_root(on_disk(lambda: _prepare(plan, settings)))
        if reused := sum(
            world.allgather(world.together(on_disk(lambda: write_shards(stage, settings, workers, world))))
        ):
            log.info("Kept %d of %d shards from an interrupted build", reused, len(plan.shards))
        world.on_root(on_disk(lambda: output.check_same_pictures(stage, plan, settings)))
        summary = world.on_root(on_disk(lambda: _check_rejects(stage, settings)))
        # The catalog is large, so only rank 0 gets it.
        settled = world.together(on_disk(lambda: _settle(stage, plan, settings) if world.is_root else None))
        deal, catalog = settled or (dealing.Deal([], [], 0), Catalog())
        finished = dealing.deal_records(world.broadcast(deal), plan, settings, world)
        return world.on_root(on_disk(lambda: _finish(summary, deal, finished, catalog, plan, settings)))


def was_built_from(settings: BuildSettings, world: World) -> bool | None:
    """Return whether the output's finished records came from this input, or None if it has none. All ranks call it."""
    if not (manifests := world.on_root(lambda: _manifests(settings))):
        return None
    first = next(iter(manifests.values()))
    if first.is_before_catalogs:
        log.info("Using the records in %s as they are; the label files are not read again", settings.output)
        return True
    with _planned(settings, world) as plan:
        return first.build == plan.identity


@contextlib.contextmanager
def _planned(settings: BuildSettings, world: World) -> Iterator[BuildPlan]:
    refuse_url(settings.output)
    scratch = Path(settings.output) / f".plan-{settings.start_index}"
    with contextlib.ExitStack() as held:
        world.on_root(lambda: held.enter_context(output.scratch_folder(scratch)))
        yield world.on_root(output.disk_errors(settings.output)(lambda: make_plan(settings, scratch)))


def _manifests(settings: BuildSettings) -> dict[Path, Manifest]:
    """Return the manifest of each output folder, or nothing if a build is unfinished there."""
    folders = [folder for name in ("", *SPLITS) if (folder := Path(settings.output, name)).is_dir()]
    if any(receipts_folder(folder, settings).exists() for folder in folders):
        return {}
    return {folder: manifest for folder in folders if (manifest := read_manifest(folder))}


def _built_before_catalogs(plan: BuildPlan, settings: BuildSettings) -> Summary | None:
    """Keep an earlier release's records. A new build would leave their copies out, and a run could not resume."""
    found = {folder: each for folder, each in _manifests(settings).items() if each.build == plan.labels}
    if settings.overwrite or settings.indexs or found.keys() != set(plan.folders):
        return None
    log.info("An earlier release built these records from the same labels, so they stay; --overwrite builds them anew")
    records = {folder: sum(shard.records for shard in each.shards) for folder, each in found.items()}
    return Summary(plan.listed, records, plan.class_num, _rejects_file(settings))


def _prepare(plan: BuildPlan, settings: BuildSettings) -> BuildPlan:
    """Make the folders ready, and return the plan to write by. It is staged if the output has finished records."""
    check_images(plan, settings)
    stage = output.staged(plan, settings)
    _rejects_output(plan, settings).guard()
    conversion, earlier = choose_conversion(plan, settings), read_earlier(plan.draw, settings)
    output.make_room(stage, settings)
    if earlier:
        write_arrays(earlier_file(stage, settings), **earlier)
    return dataclasses.replace(stage, conversion=conversion)


def _rejects_file(settings: BuildSettings) -> Path:
    return Path(settings.output) / f"rejects{f'-{settings.start_index}' if settings.start_index else ''}.csv"


def _rejects_output(plan: BuildPlan, settings: BuildSettings) -> Outputs:
    heading = ",".join(Reject._fields).encode()
    return Outputs(
        "data build",
        [_rejects_file(settings)],
        plan.files,
        settings.overwrite,
        looks_like_ours=lambda path: starts_with(path, heading),
    )


def _check_rejects(plan: BuildPlan, settings: BuildSettings) -> Summary:
    """List the rows and pictures that gave no record, and stop if they are too many."""
    records, ambiguities = collections.Counter[Path](), collections.Counter[Ambiguity]()

    def rejects() -> Iterator[Reject]:
        yield from read_rejects(plan.scratch)
        for shard in plan.shards:
            receipt = read_receipt(shard, settings)
            records[shard.folder] += len(receipt.lengths)
            ambiguities.update({Ambiguity[name]: count for name, count in receipt.doubts.items()})
            yield from (
                Reject(plan.files[file], line, image, why) for file, line, image, why in sorted(receipt.rejects)
            )

    path, found = _rejects_file(settings), rejects()
    with _rejects_output(plan, settings).replacing():
        for reject in (first := list(itertools.islice(found, _REJECTS_SHOWN))):
            log.warning("%s", printable(str(reject)))
        if first:
            write_table(path, Reject._fields, itertools.chain(first, found))
        else:
            path.unlink(missing_ok=True)
    warn_of_ambiguities(ambiguities, f"{plan.listed} pictures")
    summary = Summary(plan.listed, dict(records), plan.class_num, path)
    excess = over_limit(summary.rejected, plan.listed, settings.max_rejects)
    if failure := excess if all(records.values()) else "a set without records is of no use: check --images":
        output.mark_failed(plan, settings, f"{summary}; {failure}")
        raise UserError(f"{summary}; {failure}")
    return summary


def _settle(stage: BuildPlan, plan: BuildPlan, settings: BuildSettings) -> tuple[dealing.Deal, Catalog]:
    """Draw the splits. If that succeeds, the input has proved good, and may replace the old records."""
    try:
        deal, catalog = dealing.settle(stage, settings)
    except UserError as error:
        output.mark_failed(stage, settings, str(error))
        raise
    if stage.output != plan.output:
        output.put_in_place(stage, plan, settings)
    shutil.rmtree(output.stage_folder(settings), ignore_errors=True)
    first, last = (output.moved(shards, stage.output, plan.output) for shards in (deal.first, deal.last))
    return deal._replace(first=first, last=last), catalog


def _finish(
    summary: Summary,
    deal: dealing.Deal,
    finished: Sequence[output.FinishedShard],
    catalog: Catalog,
    plan: BuildPlan,
    settings: BuildSettings,
) -> Summary:
    tallies = {}
    for folder in sorted(plan.folders, key=lambda folder: (folder.name == "test", folder.name == "val")):
        own = catalog.take(dealing.numbers_in([each for each in deal.last if each.folder == folder], plan.scratch))
        shards = [each for each in finished if each.folder == folder]
        tallies[str(folder)] = output.finish(folder, shards, own, plan, settings)
    for folder in plan.folders:
        shutil.rmtree(receipts_folder(folder, settings))
    for warning in checks.label_warnings(tallies, plan.class_names, bool(settings.dictionary or settings.class_num)):
        log.warning("WARNING: %s", warning)
    records = {Path(folder): tally.records for folder, tally in tallies.items()}
    return dataclasses.replace(summary, records=records, left_out=deal.left_out)
