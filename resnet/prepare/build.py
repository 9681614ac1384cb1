"""From images and their labels to shuffled shards."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from resnet.comm.world import World
from resnet.config.build import BuildSettings
from resnet.config.rejects import over_limit
from resnet.errors import UserError
from resnet.images.faults import Doubt
from resnet.images.survey import warn_of_doubts
from resnet.prepare import output
from resnet.prepare.plan import BuildPlan, make_plan
from resnet.prepare.pool import own_cores, start_pool
from resnet.prepare.rendering import choose_rendering
from resnet.prepare.shards import read_receipt, receipts_folder, write_shards
from resnet.prepare.spool import Reject
from resnet.records import checks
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

    def __str__(self) -> str:
        written = sum(self.records.values())
        places = ", ".join(f"{count} in {folder}" for folder, count in self.records.items())
        rejects = f" (see {self.rejects_file})" if self.rejected else ""
        outcome = f"{written} written ({places}), {self.rejected} rejected{rejects}"
        return f"{self.listed} images of {self.class_num} classes: {outcome}"


def build(settings: BuildSettings, world: World | None = None) -> Summary:
    """Collective over `world`, whose ranks must all see the input and the output."""
    world = world or World()
    scratch = Path(settings.output) / f".plan-{settings.start_index}"
    workers = settings.workers or own_cores(world)
    with contextlib.ExitStack() as held:
        world.on_root(lambda: held.enter_context(output.scratch_folder(scratch)))
        plan = world.on_root(lambda: _prepare(settings, scratch))
        reused = sum(world.allgather(world.together(lambda: _write_share(plan, settings, workers, world))))
        if reused:
            log.info("Kept %d of %d shards from an interrupted build", reused, len(plan.shards))
        return world.on_root(lambda: _finish(plan, settings))


def _prepare(settings: BuildSettings, scratch: Path) -> BuildPlan:
    with output.disk_errors(settings.output):
        plan = make_plan(settings, scratch)
        plan = dataclasses.replace(plan, rendering=choose_rendering(plan, settings))
        output.make_room(plan, settings)
    return plan


def _write_share(plan: BuildPlan, settings: BuildSettings, workers: int, world: World) -> int:
    own = plan.shards[world.rank :: world.size]
    if len(plan.shards) < world.size:
        log.info("%d shards keep only as many of the %d ranks busy; see --shards", len(plan.shards), world.size)
    with output.disk_errors(settings.output), start_pool(workers, sum(s.stop - s.start for s in own)) as pool:
        return write_shards(own, plan, settings, pool)


def _finish(plan: BuildPlan, settings: BuildSettings) -> Summary:
    rejects_file = Path(settings.output) / f"rejects{f'-{settings.start_index}' if settings.start_index else ''}.csv"
    with output.disk_errors(settings.output):
        rejected = _report(_rejects(plan, settings), rejects_file)
        _warn_of_doubts(plan, settings)
        tallies = {folder: output.tally(folder, plan, settings) for folder in plan.folders}
        records = {folder: tally.records for folder, tally in tallies.items()}
        summary = Summary(plan.listed, records, rejected, plan.class_num, rejects_file)
        if failure := _failure(summary, settings):
            output.mark_failed(plan, settings, failure)
            raise UserError(failure)
        for folder, tally in tallies.items():
            output.finish(folder, tally, plan, settings)
        for folder in plan.folders:
            shutil.rmtree(receipts_folder(folder, settings))
    for doubt in checks.label_doubts({str(folder): tally for folder, tally in tallies.items()}, plan.class_names):
        log.warning("WARNING: %s", doubt)
    return summary


def _failure(summary: Summary, settings: BuildSettings) -> str | None:
    if not all(summary.records.values()):
        return f"{summary}; a set without records is of no use: check --images"
    excess = over_limit(summary.rejected, summary.listed, settings.max_rejects)
    return excess and f"{summary}; {excess}"


def _warn_of_doubts(plan: BuildPlan, settings: BuildSettings) -> None:
    counts: collections.Counter[Doubt] = collections.Counter()
    for shard in plan.shards:
        counts.update({Doubt[name]: count for name, count in read_receipt(shard, settings).doubts.items()})
    warn_of_doubts(counts, f"{plan.listed} pictures")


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
