"""Reading the labels once, and deciding which image goes where."""

import dataclasses
import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from resnet.config.build import BuildSettings
from resnet.config.pictures import AS_FILES_SAY, Rendering
from resnet.errors import UserError
from resnet.images.paths import find_image
from resnet.prepare.importers import read_splits
from resnet.prepare.importers.rows import Annotations
from resnet.prepare.labels import Classes, choose_classes
from resnet.prepare.ordering import Span, write_order
from resnet.prepare.spool import ENTRIES, REJECTS, Reject, SeveralClasses, Spool, read_entries, read_rejects
from resnet.records import folds
from resnet.records.dictionary import read_dictionary
from resnet.records.schema import Layout
from resnet.records.sources import SPLITS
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
    splits = read_splits(settings, dictionary, scratch)
    for understood in dict.fromkeys(split.understood for split in splits.values()):
        log.info("%s", printable(understood))
    classes = choose_classes(list(splits.values()), dictionary, settings)
    try:
        return _plan(splits, classes, settings, scratch)
    except SeveralClasses:
        if settings.wants_single_label:
            raise
    return _plan(splits, dataclasses.replace(classes, layout=Layout.SPARSE), settings, scratch)


def _plan(splits: Mapping[str, Annotations], classes: Classes, settings: BuildSettings, scratch: Path) -> BuildPlan:
    with (scratch / ENTRIES).open("w+b") as entries, (scratch / REJECTS).open("wb") as rejects:
        spool = Spool(entries, rejects, classes, settings.seed)
        bounds = [0, *(spool.add(split) for split in splits.values())]
        spans = write_order(spool, bounds, splits, settings, scratch)
    _show(spool)
    if not all(split.class_num for split in splits.values()):  # a vector has no offset
        classes.check_offset(settings)
    shards = _shards(spans, splits, settings)
    for source, split in splits.items():
        own = [span for span in spans if span.source == source]
        _check_images(split, own[0].start, own[-1].stop, settings, scratch)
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


def _shards(spans: Sequence[Span], splits: Mapping[str, Annotations], settings: BuildSettings) -> list[PlannedShard]:
    output = Path(settings.output)
    if settings.indexs:
        return [
            PlannedShard(output, f"{number}.tfrecords", str(splits["train"].images), span.start, span.stop)
            for number, span in enumerate(spans, settings.start_index)
        ]
    shards = []
    for span in sorted(spans, key=lambda span: SPLITS.index(span.part.split)):
        folder, total = output / span.part.split if len(spans) > 1 else output, span.stop - span.start
        asked = math.ceil((settings.shards or 0) / (settings.folds or 1)) if span.part.split == "train" else 0
        count = min(asked or math.ceil(total / settings.shard_size), total)
        edges = [span.start + total * shard // count for shard in range(count + 1)]
        for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
            name = f"{folds.prefix_of(span.part.fold)}shard-{shard:05}-of-{count:05}.tfrecords"
            shards.append(PlannedShard(folder, name, str(splits[span.source].images), start, stop))
    return shards
