"""Reading the labels once, and shuffling the images into the shards that are written first."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resnet.config.build import BuildSettings
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.errors import UserError
from resnet.images.paths import find_image
from resnet.prepare.corrections import Corrections, match_corrections, no_labels
from resnet.prepare.earlier import choose_draw
from resnet.prepare.groups import Groups, find_groups
from resnet.prepare.importers import read_splits
from resnet.prepare.importers.splits import Annotations
from resnet.prepare.labels import Classes, choose_classes
from resnet.prepare.spool import (
    ENTRIES,
    ORDER,
    REJECTS,
    SeveralClasses,
    Shuffled,
    Spool,
    read_entries,
)
from resnet.records.catalog import CORRECTIONS, UNCORRECTED
from resnet.records.dictionary import read_dictionary
from resnet.records.schema import Layout
from resnet.records.sources import fold_prefix
from resnet.records.text import printable
from resnet.splits import Draw, Part, check_enough

log = logging.getLogger(__name__)
GROUPS = "groups.npy"  # This file has each entry's group, in the shuffled order.
_TRIED_IMAGES = 256


class PlannedShard(NamedTuple):
    folder: Path
    name: str
    source: str  # The shard comes from this split of the input.
    images: str  # Its image paths start from this folder.
    start: int  # These are positions in the shuffled order.
    stop: int

    @property
    def path(self) -> Path:
        return self.folder / self.name


@dataclass(frozen=True)
class BuildPlan:
    scratch: Path
    output: Path
    labels: str  # This hashes all that decides the first shards' bytes, apart from the image files.
    identity: str  # This also hashes all that decides the splits.
    draw: Draw
    groups: Groups  # Their keys are left out, and are in the file GROUPS.
    class_num: int
    class_names: list[str] | None
    class_descriptions: list[str] | None
    layout: Layout
    shards: list[PlannedShard]
    files: list[str]
    listed: int
    values: frozenset[float]  # The labels have these confidences, with 0 for an absent class.
    advice: dict[str, str]  # For each split of the input, it says where else the images may be.
    corrected: dict[str, Any]  # what the training set's catalog keeps of the corrections
    conversion: RgbConversion = AS_FILES_SAY

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys([*(shard.folder for shard in self.shards), *map(self.folder_of, self.draw.parts)]))

    def folder_of(self, part: Part) -> Path:
        return self.shards[0].folder if part.split == "train" else self.output / part.split


def make_plan(settings: BuildSettings, scratch: Path) -> BuildPlan:
    path, offset = settings.dictionary, settings.label_offset or 0
    dictionary = read_dictionary(Path(path), settings.encoding, offset) if path else None
    splits = read_splits(settings, dictionary, scratch) if settings.has_label_files else {"train": no_labels()}
    for understood in dict.fromkeys(split.understood for split in splits.values()):
        log.info("%s", printable(understood))
    classes = choose_classes(list(splits.values()), dictionary, settings)
    try:
        return _plan(splits, classes, settings, scratch)
    except SeveralClasses:
        if settings.wants_single_label:
            raise
    return _plan(splits, dataclasses.replace(classes, layout=Layout.SPARSE, is_guessed=False), settings, scratch)


def _plan(splits: Mapping[str, Annotations], classes: Classes, settings: BuildSettings, scratch: Path) -> BuildPlan:
    how, output = choose_draw(settings), Path(settings.output)
    if both := [part.split for part in how.parts if part.split != "train" and part.split in splits]:
        raise UserError(f"--splits_from draws a {both[0]} set, but you give one of your own; drop one")
    with (scratch / ENTRIES).open("w+b") as entries, (scratch / REJECTS).open("wb") as rejects:
        spool = Spool(entries, rejects, classes, settings.seed)
        path = settings.corrections
        corrections = match_corrections(Path(path), splits, classes, settings.encoding) if path else None
        sources = _shuffle(spool, splits, settings, corrections)
        _show(spool)
        # Groups are detected on the labels as they were given, so that no correction moves a picture.
        groups = find_groups(spool, sources, splits, settings, corrections.added if corrections else ())
        corrected: dict[str, Any] = {}
        if corrections:
            corrected = {UNCORRECTED: corrections.apply(spool, sources), CORRECTIONS: list(corrections.lines)}
    with (scratch / ORDER).open("wb") as order:
        order.writelines(each.offsets.data for each in sources)
    np.save(scratch / GROUPS, keys := np.concatenate(groups.keys))
    if not all(split.class_num for split in splits.values()):  # Labels that are vectors have no offset.
        classes.check_offset(settings)
    if len(how.parts) > 1:
        units = np.where(groups.keys[0], groups.keys[0], sources[0].keys)
        check_enough(how, len(np.unique(units)), bool(groups.source))
    shards = list(_first_shards(sources, splits, settings, len(splits) + len(how.parts) > 2))
    cuts, names = [(shard.name, shard.start) for shard in shards], classes.names
    choices = [classes.count, names, classes.layout.name, cuts, settings.seed, settings.max_side, settings.lossless]
    if descriptions := classes.dictionary.descriptions if classes.dictionary else None:
        choices.append(descriptions)
    spool.content.update((json.dumps(choices) + settings.conversion.flags()).encode())
    labels = spool.content.hexdigest()[:16]
    identity = hashlib.sha256(
        f"{labels} {how!r} {settings.keep_copies} {settings.near_copies}".encode() + keys.data
    ).hexdigest()[:16]
    advice = {source: split.advice for source, split in splits.items()}
    named = classes.count, names, descriptions
    about = *named, classes.layout, shards, list(spool.files), spool.listed, frozenset(spool.values)
    return BuildPlan(scratch, output, labels, identity, how, groups._replace(keys=[]), *about, advice, corrected)


def _shuffle(
    spool: Spool, splits: Mapping[str, Annotations], settings: BuildSettings, corrections: Corrections | None
) -> list[Shuffled]:
    """Shuffle each split of the input on its own, or with -idx each list."""
    names, bounds = list(splits), [0]
    for name, split in splits.items():
        bounds.append(spool.add(split) if settings.has_label_files else 0)
        if corrections and name == "train":
            bounds[-1] = spool.add_entries(corrections.new_entries(spool), str(corrections.path))
    if not bounds[-1]:
        raise UserError(f"{settings.corrections} adds no picture; give --list, or accept some pictures in review.html")
    if settings.indexs:
        names, bounds = ["train"] * len(spool.file_starts), [*spool.file_starts, len(spool.keys)]
    spans = zip(names, itertools.pairwise(bounds), strict=True)
    return [Shuffled(name, *spool.shuffled(start, stop, not settings.keep_repeats)) for name, (start, stop) in spans]


def _first_shards(
    sources: Sequence[Shuffled], splits: Mapping[str, Annotations], settings: BuildSettings, has_parts: bool
) -> Iterator[PlannedShard]:
    output, stop = Path(settings.output), 0
    for number, each in enumerate(sources, settings.start_index):
        start, stop, images = stop, stop + len(each.keys), str(splits[each.source].images)
        if settings.indexs:
            yield PlannedShard(output, f"{number}.tfrecords", each.source, images, start, stop)
            continue
        shards = cut_shards(Part(each.source), start, stop, output / each.source if has_parts else output, settings)
        yield from (shard._replace(images=images) for shard in shards)


def cut_shards(part: Part, start: int, stop: int, folder: Path, settings: BuildSettings) -> list[PlannedShard]:
    asked = math.ceil((settings.shards or 0) / (1 if part.fold is None else settings.folds or 1))
    total = stop - start
    count = min(asked * (part.split == "train") or math.ceil(total / settings.shard_size), total)
    edges = itertools.pairwise(start + total * shard // count for shard in range(count + 1))
    name = f"{fold_prefix(part.fold)}shard-{{:05}}-of-{count:05}.tfrecords"
    return [PlannedShard(folder, name.format(shard), part.split, "", *span) for shard, span in enumerate(edges)]


def _show(spool: Spool) -> None:
    kind = "single-label" if spool.classes.layout is Layout.SINGLE else "multi-label"
    log.info("A %s set of %d classes. The first records, as read:", kind, spool.classes.count)
    for text in spool.shown:
        log.info("  %s", text)
    if spool.unlabelled:
        log.info("%d row(s) have no label, and are kept as images of no class", spool.unlabelled)
    if spool.repeats:
        log.info("Joined %d repeated rows to the first row of their image; see --keep_repeats", spool.repeats)
    if spool.disagreeing:
        log.warning(
            "WARNING: the repeated rows of %d images, such as %r, differ; each gets the labels of all its rows",
            spool.disagreeing,
            spool.first_disagreeing,
        )


def check_images(plan: BuildPlan, settings: BuildSettings) -> None:
    """Try some images, so that a wrong folder is noticed before any picture is converted."""
    for source, advice in plan.advice.items():
        own = [shard for shard in plan.shards if shard.source == source]
        start, stop, images = own[0].start, own[-1].stop, own[0].images
        tried = read_entries(plan.scratch, start, min(stop, start + _TRIED_IMAGES))
        is_hopeless = len(tried) == stop - start or settings.max_rejects < 0.9
        if is_hopeless and not any(find_image(images, entry.image) for entry in tried):
            raise UserError(
                f"the images are missing: {images} has none of the {len(tried)} tried, such as {tried[0].image!r}; "
                + (advice or "check --images")
            )
