"""From images and their labels to shuffled shards."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from resnet.comm.pool import own_cores, start_pool
from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.shared import over_limit
from resnet.errors import UserError
from resnet.guard import Outputs, refuse_url, starts_with
from resnet.images.faults import Ambiguity
from resnet.images.survey import warn_of_ambiguities
from resnet.prepare import dealing, output, rebuilding
from resnet.prepare.earlier import read_earlier
from resnet.prepare.plan import BuildPlan, check_images, make_plan
from resnet.prepare.rgb_conversion import choose_conversion
from resnet.prepare.shards import earlier_file, read_receipt, receipts_folder, write_shards
from resnet.prepare.spool import Reject
from resnet.records import checks
from resnet.records.cache import write_arrays
from resnet.records.catalog import Catalog
from resnet.records.manifest import Manifest, read_manifest
from resnet.records.sources import SPLITS
from resnet.records.text import printable, write_table

__all__ = ["BuildSettings", "Summary", "build"]

log = logging.getLogger(__name__)
_REJECTS_SHOWN = 20


@dataclass(frozen=True)
class Summary:
    listed: int
    records: dict[Path, int]  # by output folder
    rejected: int
    class_num: int
    rejects_file: Path
    left_out: int = 0  # of a split, since a held-out one has their copies or groups

    def __str__(self) -> str:
        written = sum(self.records.values())
        places = ", ".join(f"{count} in {folder}" for folder, count in self.records.items())
        rejects = f" (see {self.rejects_file})" if self.rejected else ""
        outcome = f"{written} written ({places}), {self.rejected} rejected{rejects}"
        outcome += f", {self.left_out} left out as held out elsewhere" if self.left_out else ""
        return f"{self.listed} images of {self.class_num} classes: {outcome}"


def build(settings: BuildSettings, world: World | None = None) -> Summary:
    """Collective over `world`, whose ranks must all see the input and the output."""
    world = world or World()
    workers = settings.workers or own_cores(world)
    with _planned(settings, world) as plan:
        if built := world.on_root(lambda: _built_before_catalogs(plan, settings)):
            return built
        world.on_root(lambda: _guard(plan, settings))
        rebuilding.guard_pictures(plan, settings, workers, world)
        stage = world.on_root(lambda: _prepare(plan, settings))
        reused = sum(world.allgather(world.together(lambda: _write_share(stage, settings, workers, world))))
        if reused:
            log.info("Kept %d of %d shards from an interrupted build", reused, len(plan.shards))
        summary = world.on_root(lambda: _check_rejects(stage, settings))
        deal, catalog = world.together(lambda: _settle(stage, settings) if world.is_root else (None, Catalog()))
        dealt = world.on_root(lambda: _unstage(deal, stage, plan, settings))
        finished = dealing.deal_records(dealt, plan, settings, world)
        return world.on_root(lambda: _finish(summary, dealt, finished, catalog, plan, settings))


def was_built_from(settings: BuildSettings, world: World) -> bool | None:
    """Collective. Whether the finished records in the output came from this input. None if there are none."""
    if not (manifests := world.on_root(lambda: _manifests(settings))):
        return None
    first = next(iter(manifests.values()))
    if first.labels is None:
        log.info("Using the records in %s as they are; the label files are not read again", settings.output)
        return True
    with _planned(settings, world) as plan:
        return first.build == plan.identity


@contextlib.contextmanager
def _planned(settings: BuildSettings, world: World) -> Iterator[BuildPlan]:
    refuse_url(settings.output)
    scratch = Path(settings.output) / f".plan-{settings.start_index}"

    def plan() -> BuildPlan:
        with output.disk_errors(settings.output):
            return make_plan(settings, scratch)

    with contextlib.ExitStack() as held:
        world.on_root(lambda: held.enter_context(output.scratch_folder(scratch)))
        yield world.on_root(plan)


def _manifests(settings: BuildSettings) -> dict[Path, Manifest]:
    """Of the output's folders, unless a build is unfinished there."""
    folders = [folder for name in ("", *SPLITS) if (folder := Path(settings.output, name)).is_dir()]
    if any(receipts_folder(folder, settings).exists() for folder in folders):
        return {}
    return {folder: manifest for folder in folders if (manifest := read_manifest(folder))}


def _built_before_catalogs(plan: BuildPlan, settings: BuildSettings) -> Summary | None:
    """A run may need such records as they are, and building them again would leave their copies out."""
    found = {folder: each for folder, each in _manifests(settings).items() if each.build == plan.labels}
    if settings.overwrite or settings.indexs or found.keys() != set(plan.folders):
        return None
    log.info("An earlier release built these records from the same labels, so they stay; --overwrite builds them anew")
    records = {folder: sum(shard.records for shard in each.shards) for folder, each in found.items()}
    return Summary(plan.listed, records, plan.listed - sum(records.values()), plan.class_num, _rejects_file(settings))


def _guard(plan: BuildPlan, settings: BuildSettings) -> None:
    with output.disk_errors(settings.output):
        check_images(plan, settings)
        output.in_the_way(plan, settings)
        _rejects_output(plan, settings).guard()


def _prepare(plan: BuildPlan, settings: BuildSettings) -> BuildPlan:
    """The plan to write by, whose folders are ready."""
    with output.disk_errors(settings.output):
        conversion, earlier = choose_conversion(plan, settings), read_earlier(plan.draw, settings)
        stage = dataclasses.replace(rebuilding.staged(plan, settings), conversion=conversion)
        output.make_room(stage, settings)
        if earlier:
            write_arrays(earlier_file(stage, settings), **earlier)
    return stage


def _unstage(deal: dealing.Deal | None, stage: BuildPlan, plan: BuildPlan, settings: BuildSettings) -> dealing.Deal:
    """Every picture is converted and the splits are drawn, so the input is good and may replace the old records."""
    assert deal is not None
    with output.disk_errors(settings.output):
        if stage.output != plan.output:
            rebuilding.put_in_place(stage, plan, settings)
        shutil.rmtree(rebuilding.stage_folder(settings), ignore_errors=True)
    first, last = (rebuilding.moved(shards, stage.output, plan.output) for shards in (deal.first, deal.last))
    return deal._replace(first=first, last=last)


def _write_share(plan: BuildPlan, settings: BuildSettings, workers: int, world: World) -> int:
    own = plan.shards[world.rank :: world.size]
    if len(plan.shards) < world.size:
        log.info("%d shards keep only as many of the %d ranks busy; see --shards", len(plan.shards), world.size)
    with output.disk_errors(settings.output), start_pool(workers, sum(s.stop - s.start for s in own)) as pool:
        return write_shards(own, plan, settings, pool)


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
    with output.disk_errors(settings.output):
        with _rejects_output(plan, settings).replacing():
            rejected = _report(_rejects(plan, settings), _rejects_file(settings))
        _warn_of_ambiguities(plan, settings)
        records: collections.Counter[Path] = collections.Counter()
        for shard in plan.shards:
            records[shard.folder] += len(read_receipt(shard, settings).lengths)
        summary = Summary(plan.listed, dict(records), rejected, plan.class_num, _rejects_file(settings))
        if failure := _failure(summary, settings):
            output.mark_failed(plan, settings, failure)
            raise UserError(failure)
    return summary


def _settle(plan: BuildPlan, settings: BuildSettings) -> tuple[dealing.Deal | None, Catalog]:
    with output.disk_errors(settings.output):
        try:
            return dealing.settle(plan, settings)
        except UserError as error:
            output.mark_failed(plan, settings, str(error))
            raise


def _finish(
    summary: Summary,
    deal: dealing.Deal,
    finished: Sequence[output.FinishedShard],
    catalog: Catalog,
    plan: BuildPlan,
    settings: BuildSettings,
) -> Summary:
    tallies = {}
    with output.disk_errors(settings.output):
        for folder in sorted(plan.folders, key=lambda folder: (folder.name == "test", folder.name == "val")):
            own = catalog.take(dealing.numbers_in([each for each in deal.last if each.folder == folder], plan.scratch))
            tallies[folder] = output.finish(
                folder, [each for each in finished if each.folder == folder], own, plan, settings
            )
        for folder in plan.folders:
            shutil.rmtree(receipts_folder(folder, settings))
    for warning in checks.label_warnings({str(folder): tally for folder, tally in tallies.items()}, plan.class_names):
        log.warning("WARNING: %s", warning)
    records = {folder: tally.records for folder, tally in tallies.items()}
    return dataclasses.replace(summary, records=records, left_out=deal.left_out)


def _failure(summary: Summary, settings: BuildSettings) -> str | None:
    if not all(summary.records.values()):
        return f"{summary}; a set without records is of no use: check --images"
    excess = over_limit(summary.rejected, summary.listed, settings.max_rejects)
    return excess and f"{summary}; {excess}"


def _warn_of_ambiguities(plan: BuildPlan, settings: BuildSettings) -> None:
    counts: collections.Counter[Ambiguity] = collections.Counter()
    for shard in plan.shards:
        counts.update({Ambiguity[name]: count for name, count in read_receipt(shard, settings).doubts.items()})
    warn_of_ambiguities(counts, f"{plan.listed} pictures")


def _rejects(plan: BuildPlan, settings: BuildSettings) -> Iterator[Reject]:
    yield from plan.rejects()
    for shard in plan.shards:
        for file, line, image, reason in sorted(read_receipt(shard, settings).rejects):
            yield Reject(plan.files[file], line, image, reason)


def _report(rejects: Iterator[Reject], path: Path) -> int:
    """Log the first few, write all to `path`, and return their number."""
    first = list(itertools.islice(rejects, _REJECTS_SHOWN))
    for reject in first:
        log.warning("%s", printable(str(reject)))
    counter = itertools.count()
    if first:
        write_table(
            path, Reject._fields, (row for row, _ in zip(itertools.chain(first, rejects), counter, strict=False))
        )
    else:
        path.unlink(missing_ok=True)
    return next(counter)
