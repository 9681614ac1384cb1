"""Reading the labels once, and deciding which image goes where."""

import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.config.build import BuildSettings
from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.errors import UserError
from resnet.images.paths import find_image
from resnet.prepare.importers import read_splits
from resnet.prepare.importers.rows import Annotations
from resnet.prepare.labels import Classes, choose_classes
from resnet.prepare.spool import ENTRIES, ORDER, REJECTS, Reject, SeveralClasses, Spool, read_entries, read_rejects
from resnet.records.dictionary import read_dictionary
from resnet.records.schema import Layout
from resnet.records.text import printable

log = logging.getLogger(__name__)
_TRIED_IMAGES = 256


class PlannedShard(NamedTuple):
    folder: Path
    name: str
    images: str  # the folder that its image paths start from
    start: int  # positions in the shuffled order
    stop: int


@dataclass(frozen=True)
class BuildPlan:
    scratch: Path
    identity: str  # of everything but the image files that decides the shards' bytes
    class_num: int
    class_names: list[str] | None
    layout: Layout
    shards: list[PlannedShard]
    files: list[str]
    listed: int
    values: frozenset[float]  # the confidences in the labels, with 0 for an absent class
    rendering: Rendering = AS_FILES_SAY

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys(shard.folder for shard in self.shards))

    def rejects(self) -> Iterator[Reject]:
        """Rows whose labels were bad."""
        return read_rejects(self.scratch)


def make_plan(settings: BuildSettings, scratch: Path) -> BuildPlan:
    path, offset = settings.dictionary, settings.label_offset or 0
    dictionary = read_dictionary(Path(path), settings.encoding, offset) if path else None
    splits = list(read_splits(settings, dictionary, scratch).values())
    for understood in dict.fromkeys(split.understood for split in splits):
        log.info("%s", printable(understood))
    classes = choose_classes(splits, dictionary, settings)
    try:
        return _plan(splits, classes, settings, scratch)
    except SeveralClasses:
        if settings.wants_single_label:
            raise
    return _plan(splits, dataclasses.replace(classes, layout=Layout.SPARSE), settings, scratch)


def _plan(splits: Sequence[Annotations], classes: Classes, settings: BuildSettings, scratch: Path) -> BuildPlan:
    with (scratch / ENTRIES).open("w+b") as entries, (scratch / REJECTS).open("wb") as rejects:
        spool = Spool(entries, rejects, classes, settings.seed)
        bounds = [0, *(spool.add(split) for split in splits)]
        ranges = _shuffle(spool, bounds, splits, settings, scratch)
    _show(spool)
    classes.check_offset(settings)
    shards = _shards(ranges, splits, settings)
    spans = ranges if len(splits) > 1 else [(0, max(stop for _, stop in ranges))]
    for split, span in zip(splits, spans, strict=True):
        _check_images(split, *span, settings, scratch)
    cuts = [(shard.name, shard.start) for shard in shards]
    names = classes.names
    choices = [classes.count, names, classes.layout.name, cuts, settings.seed, settings.max_side, settings.lossless]
    spool.content.update((json.dumps(choices) + settings.rendering.flags()).encode())
    identity, files, values = spool.content.hexdigest()[:16], list(spool.files), frozenset(spool.values)
    return BuildPlan(scratch, identity, classes.count, names, classes.layout, shards, files, spool.listed, values)


def _show(spool: Spool) -> None:
    kind = "single-label" if spool.classes.layout is Layout.SINGLE else "multi-label"
    log.info("A %s set of %d classes. The first records, as read:", kind, spool.classes.count)
    for text in spool.shown:
        log.info("  %s", text)
    if spool.unlabelled:
        log.info("%d rows have no label, and are kept as images of no class", spool.unlabelled)
    if spool.repeats:
        log.info("Joined %d repeated rows to the first row of their image; see --keep_repeats", spool.repeats)
    if spool.disagreeing:
        log.warning(
            "WARNING: the repeated rows of %d images, such as %r, differ; each gets the labels of all its rows",
            spool.disagreeing,
            spool.first_disagreeing,
        )


def _check_images(split: Annotations, start: int, stop: int, settings: BuildSettings, scratch: Path) -> None:
    """A wrong folder shows at once, and before --overwrite has removed anything."""
    tried = read_entries(scratch, start, min(stop, start + _TRIED_IMAGES))
    is_hopeless = len(tried) == stop - start or settings.max_rejects < 0.9
    if is_hopeless and not any(find_image(split.images, entry.image) for entry in tried):
        raise UserError(
            f"the images are missing: {split.images} has none of the {len(tried)} tried, such as {tried[0].image!r}; "
            + (split.advice or "check --images")
        )


def _shuffle(
    spool: Spool, bounds: list[int], splits: Sequence[Annotations], settings: BuildSettings, scratch: Path
) -> list[tuple[int, int]]:
    """Write the order. Return the positions in it of each split, or with -idx of each list."""
    if settings.indexs:
        bounds = [*spool.file_starts, len(spool.keys)]
    # From the rows as listed, so that --keep_repeats does not change the split.
    last_held_out = _last_held_out(spool, settings.val_fraction) if settings.val_fraction else None
    keys = []
    with (scratch / ORDER).open("wb") as order:
        for start, stop in itertools.pairwise(bounds):
            own_keys, offsets = spool.shuffled(start, stop, not settings.keep_repeats)
            order.write(offsets.data)
            keys.append(own_keys)
    if len(splits) > 1 and splits[0].images.resolve() == splits[1].images.resolve():  # noqa: SIM102
        if shared := int(np.isin(keys[1], keys[0]).sum()):
            log.warning("WARNING: %d validation images are in the training set too, which flatters the scores", shared)
    if last_held_out is None:
        return list(itertools.pairwise([0, *itertools.accumulate(map(len, keys))]))
    count = int(np.searchsorted(keys[0], last_held_out, side="right"))
    if count == len(keys[0]):
        raise UserError(
            f"--val_fraction={settings.val_fraction} leaves none of the {count} images for training; lower it"
        )
    return [(count, len(keys[0])), (0, count)]


def _last_held_out(spool: Spool, fraction: float) -> np.uint64:
    """The images up to this key are for validation. An image listed twice stays on one side."""
    wanted = max(1, round(fraction * len(spool.keys)))
    return np.uint64(np.partition(np.frombuffer(spool.keys, np.uint64), wanted - 1)[wanted - 1])


def _shards(
    ranges: list[tuple[int, int]], splits: Sequence[Annotations], settings: BuildSettings
) -> list[PlannedShard]:
    output, images = Path(settings.output), [str(split.images) for split in splits]
    if settings.indexs:
        return [
            PlannedShard(output, f"{number}.tfrecords", images[0], *span)
            for number, span in enumerate(ranges, settings.start_index)
        ]
    if len(ranges) == 1:
        return _cut(output, images[0], *ranges[0], settings.shards, settings.shard_size)
    train = _cut(output / "train", images[0], *ranges[0], settings.shards, settings.shard_size)
    return train + _cut(output / "val", images[-1], *ranges[1], None, settings.shard_size)


def _cut(folder: Path, images: str, start: int, stop: int, shards: int | None, shard_size: int) -> list[PlannedShard]:
    total = stop - start
    count = min(shards or math.ceil(total / shard_size), total)
    edges = [start + total * shard // count for shard in range(count + 1)]
    return [
        PlannedShard(folder, f"shard-{shard:05}-of-{count:05}.tfrecords", images, edges[shard], edges[shard + 1])
        for shard in range(count)
    ]
