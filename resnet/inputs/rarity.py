"""Each picture's rarest class. Ranks share one pass over the records for it, and the result is cached."""

import logging
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.labels import PRESENT_FROM
from resnet.errors import UserError
from resnet.progress import ProgressBar
from resnet.records import BadRecord, Dataset, cache

log = logging.getLogger(__name__)
_CHUNK = 4096  # records whose labels are packed into one array


class Rarity(NamedTuple):
    rarest: np.ndarray  # for each record; the commonest class if it has none, or cannot be read
    counts: np.ndarray  # pictures that have each class


def find_rarity(dataset: Dataset, world: World, threshold: float = PRESENT_FROM) -> Rarity | None:
    """Collective. Only rank 0 gets the result."""
    name = cache.key("rarity", dataset.fingerprint, threshold)
    stamp = cache.key(dataset.class_num, dataset.class_names, dataset.schema)
    saved = world.together(lambda: cache.load(name, stamp) if world.is_root else None)
    if world.broadcast(saved is not None):
        return Rarity(saved["rarest"], saved["counts"]) if saved else None
    log.info("Reading the labels of %s records for the sampler; later runs use the cached result", f"{len(dataset):,}")
    found = _scan(dataset, world, threshold)
    world.on_root(lambda: cache.save(name, stamp, **found._asdict()))
    return found if world.is_root else None


def _scan(dataset: Dataset, world: World, threshold: float) -> Rarity:
    own = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)
    chunks, end = world.together(lambda: _read_classes(dataset, own, world.size, threshold)), dataset.class_num
    own_counts = sum((np.bincount(chunk, minlength=end + 1) for chunk in chunks), np.zeros(end + 1, np.int64))
    counts = world.sum(own_counts[:end])
    rare_first = np.argsort(counts, kind="stable")
    places = np.append(np.argsort(rare_first), end - 1)  # the mark between records counts as the commonest class
    rarest = np.zeros(len(dataset), np.int32)
    for first, chunk in zip(own[::_CHUNK], chunks, strict=True):
        starts = np.flatnonzero(chunk == end)
        rarest[first : first + len(starts)] = rare_first[np.minimum.reduceat(places[chunk], starts)]
    return Rarity(world.sum(rarest), counts)


def _read_classes(dataset: Dataset, numbers: range, ranks: int, threshold: float) -> list[np.ndarray]:
    """In each array, a record's classes follow a mark, which is the number of classes."""
    chunks, mark = [], np.array([dataset.class_num])
    with ProgressBar("Reading labels", "records", len(numbers) * ranks) as progress:
        for first in range(0, len(numbers), _CHUNK):
            classes = (_classes(dataset, number, threshold) for number in numbers[first : first + _CHUNK])
            parts = [part for own in classes for part in (mark, own)]
            chunks.append(np.concatenate(parts).astype(np.min_scalar_type(dataset.class_num)))
            progress.advance(len(parts) // 2 * ranks)
    return chunks


def _classes(dataset: Dataset, number: int, threshold: float) -> np.ndarray:
    try:
        record = dataset.read(number)
    except BadRecord:  # training names it when it meets it
        return np.empty(0, np.int64)
    except OSError as error:
        raise UserError(f"cannot read {dataset.locate(number)}: {error.strerror}") from error
    return record.present(threshold)
