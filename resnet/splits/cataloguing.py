"""The catalog of any data set: the builder's, or else one made by decoding every record once."""

import contextlib
import itertools
import logging

import numpy as np

from resnet.comm.world import World
from resnet.errors import UserError
from resnet.images import BadImage, perceptual
from resnet.inputs.selection import Subset
from resnet.records import BadRecord, Dataset, Record, cache
from resnet.records.catalog import CATALOG_NAME, Catalog, Described
from resnet.records.dataset import visit
from resnet.records.manifest import read_manifest
from resnet.splits.copies import Look, originals

log = logging.getLogger(__name__)
_CHUNK, _WORTH_TELLING = 256, 5000


def catalog_of(dataset: Dataset, world: World) -> Catalog:
    """Return the catalog on rank 0, and an empty one on the other ranks. All ranks call it."""
    stored = world.together(lambda: stored_catalog(dataset) if world.is_root else None)
    if world.broadcast(stored is not None):
        return stored or Catalog()
    if isinstance(dataset, Subset):
        whole = catalog_of(dataset.whole, world)
        return whole.take(dataset.numbers) if world.is_root else whole
    if len(dataset) >= _WORTH_TELLING:
        log.info("Looking for copies among the %d records of %s; the result is cached", len(dataset), dataset.source)
    catalog = Catalog.joined(world.gather(_own_share(dataset, world)))

    def link() -> None:
        catalog.rows["unit"] = catalog.rows["file"][originals(catalog.rows, look_in(dataset))]
        cache.save(*_cache_key(dataset), rows=catalog.rows, classes=catalog.classes)

    world.on_root(link)
    return catalog


def stored_catalog(dataset: Dataset) -> Catalog | None:
    if isinstance(dataset, Subset):
        whole = stored_catalog(dataset.whole)
        return whole and whole.take(dataset.numbers)
    folder, shards = dataset.source.folder, dataset.reader.index.digests
    if built := Catalog.read(folder / CATALOG_NAME):
        digests, counts = zip(*built.about["shards"], strict=True)
        spans = dict(zip(digests, itertools.pairwise([0, *itertools.accumulate(counts)]), strict=True))
        if list(digests) == shards:
            return built
        if spans.keys() >= set(shards):
            return built.take(np.concatenate([np.arange(*spans[digest]) for digest in shards]))
    if (manifest := read_manifest(folder)) and manifest.grouped_by:
        raise UserError(
            f"{folder / CATALOG_NAME} is missing or does not fit the shards, so the groups of {manifest.grouped_by} "
            "are not known; copy or build the records again"
        )
    saved = cache.load(*_cache_key(dataset))
    return Catalog(saved["rows"], saved["classes"]) if saved else None


def look_in(dataset: Dataset) -> Look:
    def look(number: int, side: int) -> perceptual.Thumbnail | None:
        with contextlib.suppress(BadRecord, BadImage, OSError):
            return perceptual.thumbnail(dataset.read(number).image, side, dataset.pending_conversion)
        return None

    return look


def _cache_key(dataset: Dataset) -> tuple[str, str]:
    return cache.key("catalog", dataset.fingerprint), cache.key(dataset.schema, dataset.pending_conversion)


def _own_share(dataset: Dataset, world: World) -> Catalog:
    def describe(record: Record) -> Described:
        pixels, classes = None, record.present().tolist()
        with contextlib.suppress(BadImage):  # The picture is reported where it is used.
            pixels = perceptual.thumbnail(record.image, perceptual.HASHED_SIDE, dataset.pending_conversion).pixels
        return Described.of(record.name, record.image, pixels, classes)

    described = (
        Described(f"{dataset.fingerprint} {number}") if isinstance(each, BadRecord) else each
        for number, each in visit(dataset, describe, world)
    )
    chunks = iter(lambda: list(itertools.islice(described, _CHUNK)), [])
    return world.together(lambda: Catalog.joined(map(Catalog.of, chunks)))
