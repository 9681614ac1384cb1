"""The order of a build's entries: which split or fold each goes to, and its place there."""

import array
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resnet.config.build import BuildSettings
from resnet.config.labels import is_present
from resnet.errors import UserError
from resnet.prepare.importers.rows import MISSING, Annotations
from resnet.prepare.splitting import Part, Units, draw, parts_of
from resnet.prepare.spool import ORDER, Spool

log = logging.getLogger(__name__)
_IN_WORDS = {"train": "training", "val": "validation", "test": "test"}


class Span(NamedTuple):
    part: Part
    source: str  # the split of the input that its entries came from
    start: int  # positions in the order
    stop: int


class _Shuffled(NamedTuple):
    source: str
    keys: np.ndarray
    offsets: np.ndarray
    groups: np.ndarray | None  # the key of each entry's group


def write_order(
    spool: Spool, bounds: Sequence[int], splits: Mapping[str, Annotations], settings: BuildSettings, scratch: Path
) -> list[Span]:
    """`bounds` has the entries before each split, and their total. With -idx, each list is a span."""
    sources = ["train"] * len(spool.file_starts) if settings.indexs else list(splits)
    if settings.indexs:
        bounds = [*spool.file_starts, len(spool.keys)]
    shuffled = []
    for source, (start, stop) in zip(sources, itertools.pairwise(bounds), strict=True):
        keys, offsets = spool.shuffled(start, stop, not settings.keep_repeats)
        shuffled.append(_Shuffled(source, keys, offsets, _groups(spool, splits[source], keys, settings.group_column)))
    for one, other in itertools.combinations([] if settings.indexs else shuffled, 2):
        _warn_of_leaks(one, other, splits[one.source].images.resolve() == splits[other.source].images.resolve())
    spans, position = [], 0
    with (scratch / ORDER).open("wb") as order:
        for each in shuffled:
            is_drawn = each.source == "train" and settings.draws
            parts = _drawn(spool, each, bounds[1], settings) if is_drawn else {Part(each.source): each.offsets}
            for part, offsets in parts.items():
                order.write(offsets.data)
                spans.append(Span(part, each.source, position, position := position + len(offsets)))
    return spans


def _groups(spool: Spool, split: Annotations, keys: np.ndarray, heading: str | None) -> np.ndarray | None:
    if not heading:
        return None
    if not split.column:
        raise UserError(f"--group_column needs a table, but this is {split.understood}; put the labels in a CSV file")
    groups: dict[int, int] = {}
    for image, text in split.column(heading, "group_column"):
        if text.strip() and text not in MISSING:
            group = spool.key_of(f"\0{text.strip().casefold().removesuffix('.0')}")
            if groups.setdefault(spool.key_of(image), group) != group:
                raise UserError(f"the rows of {image!r} differ in --group_column={heading}; give each image one group")
    found = np.array([groups.get(key, key) for key in keys.tolist()], np.uint64)
    if alone := int(np.count_nonzero(found == keys)):
        log.warning("WARNING: %d images have nothing in the column %r; each is a group of its own", alone, heading)
    log.info("The column %r puts %d images in %d groups", heading, len(keys), len(np.unique(found)))
    return found


def _warn_of_leaks(one: _Shuffled, other: _Shuffled, have_one_folder: bool) -> None:
    warning = "WARNING: %d %s images %s in the %s set too, which flatters the scores"
    for what, own, theirs in (
        ("are", other.keys if have_one_folder else None, one.keys),
        ("belong to a group that is", other.groups, one.groups),
    ):
        if own is not None and theirs is not None and (shared := int(np.isin(own, theirs).sum())):
            log.warning(warning, shared, _IN_WORDS[other.source], what, _IN_WORDS[one.source])


def _drawn(spool: Spool, entries: _Shuffled, listed: int, settings: BuildSettings) -> dict[Part, np.ndarray]:
    """The offsets of each part's entries. The first `listed` rows of the spool are those of `entries`."""
    keys = entries.keys if entries.groups is None else entries.groups
    unit_keys, unit_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    units = Units(sizes)
    if settings.stratify:
        units = Units(sizes, _classes_by_unit(spool, entries.offsets, unit_of, sizes), spool.classes.count)
    elif entries.groups is None:  # the rows as listed, so that --keep_repeats does not change the split
        rows = np.unique(np.frombuffer(spool.keys, np.uint64)[:listed], return_counts=True)[1]
        units = dataclasses.replace(units, sizes=rows)
    places = draw(units, settings)[unit_of]
    if settings.stratify or settings.group_column:  # else the sizes of the parts tell their members
        spool.content.update(hashlib.sha256(places.data).digest())
    parts = {part: entries.offsets[places == place] for place, part in enumerate(parts_of(settings))}
    if empty := [part for part, offsets in parts.items() if not len(offsets)]:
        kind = "groups" if settings.group_column else "images"
        which = "training" if empty[0] == Part("train") else empty[0]
        raise UserError(f"{settings.draws} leaves none of the {len(unit_keys)} {kind} for {which}; change it")
    return parts


def _classes_by_unit(
    spool: Spool, offsets: np.ndarray, unit_of: np.ndarray, sizes: np.ndarray
) -> Callable[[int], np.ndarray]:
    classes, ends = array.array("i"), array.array("q", [0])
    for offset in offsets[np.argsort(unit_of, kind="stable")].tolist():
        classes.extend(index for index, value in spool.entry_at(offset).labels if is_present(value))
        ends.append(len(classes))
    flat, starts = np.frombuffer(classes, np.intc), np.frombuffer(ends, np.int64)[np.append(0, np.cumsum(sizes))]
    return lambda unit: flat[starts[unit] : starts[unit + 1]]
