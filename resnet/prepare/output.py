"""The output folder of a build: making room in it, and finishing it.

Finished records stay whole until the new input has proved good. Until then, the new shards wait in a hidden folder.
"""

import contextlib
import dataclasses
import filecmp
import re
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resnet.checkpoints.lock import FileLock
from resnet.config.build import BuildSettings
from resnet.errors import UserError
from resnet.files import PARTIAL_SUFFIX, write_atomically
from resnet.guard import Outputs
from resnet.prepare.plan import BuildPlan, PlannedShard
from resnet.prepare.shards import read_catalog, receipts_folder
from resnet.prepare.spool import read_entries
from resnet.records import framing
from resnet.records.catalog import CATALOG_NAME, Catalog
from resnet.records.checks import Tally
from resnet.records.manifest import FAILURE_NAME, INDEX_NAME, MANIFEST_NAME, Manifest, Shard, read_manifest, write_index
from resnet.records.schema import Layout
from resnet.records.sources import FOLD_PREFIX, SPLITS, shard_names
from resnet.records.text import printable

_OUR_SHARD = re.compile(rf"({FOLD_PREFIX})?shard-\d{{5,}}-of-\d{{5,}}\.tfrecords")
_PARTIAL = re.compile(rf"\.(.+)\.\w+{PARTIAL_SUFFIX}")
_CURE = "to keep both, choose another --output; to replace the records, add --overwrite"


class FinishedShard(NamedTuple):
    folder: Path
    name: str
    lengths: np.ndarray
    digest: int


@contextlib.contextmanager
def disk_errors(output: str | Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UserError(f"a temporary database failed ({error}); point TMPDIR at a folder with room") from None
    except OSError as error:
        raise UserError(
            f"{error.filename or output}: {error.strerror}; put that right and run the same command again"
        ) from None


@contextlib.contextmanager
def scratch_folder(scratch: Path) -> Iterator[None]:
    """Lock the plan's folder, so that no second build shares it. A killed build releases the lock."""
    output = scratch.parent
    with disk_errors(output):
        is_new = not output.exists()
        refusal = f"another build is writing to {output} ({{holder}}); wait for it, or choose another --output"
        lock = FileLock(scratch / "lock", refusal)
    try:
        yield
    finally:
        lock.release()  # NFS cannot remove the folder of an open file.
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new:
            with contextlib.suppress(OSError):
                output.rmdir()  # This fails unless the folder is empty.


def in_the_way(plan: BuildPlan, settings: BuildSettings) -> list[Path]:
    """Return what an earlier build left that would mix with this one. Refuse if that may not be removed."""
    return [path for folder in _folders(plan) for path in _in_the_way(folder, plan, settings)]


def make_room(plan: BuildPlan, settings: BuildSettings) -> None:
    """Mark the folders as unfinished, and remove what is in the way."""
    folders, stale = _folders(plan), in_the_way(plan, settings)
    for folder in plan.folders:
        receipts_folder(folder, settings).mkdir(parents=True, exist_ok=True)
        (receipts_folder(folder, settings) / FAILURE_NAME).unlink(missing_ok=True)
    for path in stale:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    for folder in folders[1:]:
        with contextlib.suppress(OSError):
            folder.rmdir()  # An empty train/ would hide the shards beside it.


def _folders(plan: BuildPlan) -> list[Path]:
    output = plan.output
    # A test set that another command built may stay: nothing trains or validates on it.
    has_own_test = output / "test" in plan.folders or _is_built_with(output / "test", output / "train")
    splits = [output / split for split in SPLITS if split != "test" or has_own_test]
    return [folder for folder in (output, *splits) if folder.is_dir()]


def _is_built_with(folder: Path, other: Path) -> bool:
    one, two = (read_manifest(each) if each.is_dir() else None for each in (folder, other))
    return bool(one and two and one.build == two.build)


def _in_the_way(folder: Path, plan: BuildPlan, settings: BuildSettings) -> list[Path]:
    planned = {shard.name for shard in plan.shards if shard.folder == folder}
    present = set(shard_names(folder))
    manifest = read_manifest(folder)
    built = {shard.name for shard in manifest.shards} if manifest else set()
    partials = [
        path
        for path in folder.glob(f".*{PARTIAL_SUFFIX}")
        if (found := _PARTIAL.fullmatch(path.name)) and (found[1] in planned or _OUR_SHARD.fullmatch(found[1]))
    ]
    described = [folder / MANIFEST_NAME, folder / INDEX_NAME, folder / CATALOG_NAME] if manifest else []
    if manifest is None and folder in plan.folders and (folder / MANIFEST_NAME).exists():
        raise UserError(f"{folder / MANIFEST_NAME} belongs to another program; choose another --output")
    if folder in plan.folders and not (manifest or present or receipts_folder(folder, settings).exists()):
        Outputs("data build", [folder / INDEX_NAME, folder / CATALOG_NAME], overwrite=settings.overwrite).guard()
    ours = set(filter(_OUR_SHARD.fullmatch, present))
    if settings.indexs and not ours:  # With the original's flags, each run adds numbered shards to the folder.
        return described + partials if planned else []
    if foreign := present - ours - built:
        raise UserError(f"{folder / min(foreign)} was not built here and would mix with the new shards; move it away")
    is_other = manifest.build != plan.identity if manifest else bool(ours - planned)
    if is_other and not settings.overwrite and not receipts_folder(folder, settings).exists():
        if manifest and manifest.is_before_catalogs and settings.draws:
            raise UserError(
                f"an earlier release built {folder}, and drew its splits another way; use it as it is, "
                f"or build it anew with the same splits by adding --overwrite --splits_from={settings.output}"
            )
        raise UserError(
            f"{folder} holds a data set built from other input; choose another --output, or add --overwrite"
        )
    abandoned = [] if folder in plan.folders else [receipts_folder(folder, settings)]
    return described + partials + abandoned + [folder / name for name in present - planned]


def mark_failed(plan: BuildPlan, settings: BuildSettings, reason: str) -> None:
    """Readers refuse the shards with this reason. They stay, so that a second try converts only what has changed."""
    for folder in plan.folders:
        write_atomically(receipts_folder(folder, settings) / FAILURE_NAME, printable(reason))


def finish(
    folder: Path, finished: Sequence[FinishedShard], catalog: Catalog, plan: BuildPlan, settings: BuildSettings
) -> Tally:
    """Write the catalog, the index and the manifest."""
    labels = Tally(len(catalog.rows), np.bincount(catalog.classes, minlength=plan.class_num), values=plan.values)
    if len(shard_names(folder)) != len(finished) or settings.start_index:  # Other runs write here too.
        return labels
    about: dict[str, Any] = {"build": plan.identity}
    about |= {"draw": dataclasses.asdict(plan.draw), "grouped_by": plan.groups.source}
    about |= {"keeps_copies": settings.keep_copies, "shards": [(each.digest, len(each.lengths)) for each in finished]}
    about["names_groups"] = plan.groups.is_named
    about |= plan.corrected if folder == plan.folders[0] else {}
    dataclasses.replace(catalog, about=about).write(folder / CATALOG_NAME)
    index = write_index(folder, (each.lengths for each in finished))
    shards = [
        Shard(name, len(lengths), int(lengths.sum()) + framing.OVERHEAD * len(lengths), f"{digest:016x}")
        for _, name, lengths, digest in finished
    ]
    described = plan.class_num, plan.class_names, plan.layout is Layout.SINGLE, labels.positives.tolist(), shards, index
    manifest = Manifest(*described, plan.identity, labels=plan.labels, grouped_by=plan.groups.source)
    dataclasses.replace(manifest, class_descriptions=plan.class_descriptions).write(folder)
    return labels


def stage_folder(settings: BuildSettings) -> Path:
    return Path(settings.output, f".rebuild-{settings.start_index}")


def staged(plan: BuildPlan, settings: BuildSettings) -> BuildPlan:
    """Return the plan, moved to a hidden folder of the output if it would otherwise replace finished records."""
    replaced = [path for path in in_the_way(plan, settings) if not path.name.startswith(".")]
    replaced += [shard.path for shard in plan.shards if shard.path.exists()]
    if all(receipts_folder(path.parent, settings).exists() for path in replaced):
        return plan
    stage = stage_folder(settings)
    return dataclasses.replace(plan, output=stage, shards=moved(plan.shards, plan.output, stage))


def moved(shards: Iterable[PlannedShard], source: Path, target: Path) -> list[PlannedShard]:
    return [shard._replace(folder=target / shard.folder.relative_to(source)) for shard in shards]


def check_same_pictures(stage: BuildPlan, plan: BuildPlan, settings: BuildSettings) -> None:
    """Refuse unless every picture of the finished records is among the new ones, with the same bytes.

    After a disk is unmounted or pictures are edited, the records may be the only copy, and a run may need them.
    """
    if not (recorded := _recorded(plan, settings)):
        return
    old, new = recorded.rows, np.concatenate([read_catalog(shard, settings).rows for shard in stage.shards])
    if len(lost := old[~np.isin(old["name"] + old["file"], new["name"] + new["file"])]):
        position = int(np.argmax(new["name"] == lost["name"][0]))
        [entry] = read_entries(plan.scratch, position, position + 1)
        shutil.rmtree(stage_folder(settings), ignore_errors=True)
        raise UserError(
            f"{len(lost)} of the {len(old)} pictures in {plan.output} are now missing or changed, "
            f"such as {entry.image!r}; restore them (is a disk unmounted?), or else: {_CURE}"
        )


def put_in_place(stage: BuildPlan, plan: BuildPlan, settings: BuildSettings) -> None:
    """Remove the old records, and move the first shards and their receipts from the hidden folder to the output."""
    shards = {new.path: old.path for new, old in zip(stage.shards, plan.shards, strict=True)}
    if not settings.overwrite and _recorded(plan, settings) is None:  # Without a catalog, the shards are compared.
        for new, old in shards.items():
            if old.exists() and not filecmp.cmp(new, old, shallow=False):
                raise UserError(f"{old} was built from other labels or pictures than are there now; {_CURE}")
    make_room(plan, settings)
    for new, old in shards.items():
        shutil.move(new, old)
    for new, old in zip(stage.folders, plan.folders, strict=True):
        for receipt in list(receipts_folder(new, settings).iterdir()):
            shutil.move(receipt, receipts_folder(old, settings) / receipt.name)


def _recorded(plan: BuildPlan, settings: BuildSettings) -> Catalog | None:
    """Return the catalog of the finished records, if this same plan made them and --overwrite is not given."""
    built = [each for each in plan.folders if (manifest := read_manifest(each)) and manifest.build == plan.identity]
    catalogs = [catalog for folder in built if (catalog := Catalog.read(folder / CATALOG_NAME))]
    return Catalog.joined(catalogs) if built and len(catalogs) == len(built) and not settings.overwrite else None
