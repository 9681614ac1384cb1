"""The order of samples and their random numbers are pure functions of seed and position.

Training reads one endless stream: position p is place p % N of epoch p // N. Nothing here has state, so
any rank can start anywhere, and nothing depends on NumPy's generators, which may change between releases.
A sampler other than the uniform one weighs each picture by its rarest class.
"""

import functools
import logging
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.inputs import InputConfig
from resnet.config.labels import PRESENT_FROM
from resnet.errors import UserError
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice
from resnet.parts.samplers import SAMPLERS, UNIFORM
from resnet.progress import ProgressBar
from resnet.records import BadRecord, Dataset, cache

log = logging.getLogger(__name__)
Order = Callable[[np.ndarray], np.ndarray]  # It maps positions in the stream to the numbers of records.
_LARGEST_WEIGHT = 1 << 24
_CHUNK = 4096  # The labels of this many records are packed into one array.
_ROUNDS = 8


class Purpose(IntEnum):
    """Separates the random streams. The numbers are part of what a checkpoint's position means."""

    ORDER = 1
    AUGMENT = 2
    NEGATIVES = 3
    SUBSTITUTE = 4
    DROPOUT = 5
    SAMPLER = 6
    MOSAIC = 7
    SPLIT = 8


def records_at(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each epoch is a permutation of range(count): a Feistel network, repeated until it lands in range."""
    epochs, places = np.divmod(np.asarray(positions, np.uint64), np.uint64(count))
    keys = _keys(seed, Purpose.ORDER, epochs)
    half_bits = max(2, ((count - 1).bit_length() + 1) // 2)
    pending = np.arange(len(places))
    while pending.size:
        places[pending] = _feistel(places[pending], keys[pending], half_bits)
        pending = pending[places[pending] >= count]
    return places.astype(np.int64)


def weighted_records_at(positions: np.ndarray, ends: np.ndarray, seed: int) -> np.ndarray:
    """`ends` is the running sum of the records' weights.

    An epoch draws at even distances along that sum, from a random offset, and shuffles the draws. So it has each
    record as often as its weight says, rounded up or down.
    """
    count, total = len(ends), ends[-1]
    offsets = uniform(seed, Purpose.SAMPLER, np.asarray(positions) // count, 1)[:, 0]
    draws = ((records_at(positions, count, seed) + offsets) * (total / count)).astype(np.int64)
    return ends.searchsorted(np.minimum(draws, total - 1), side="right")


def uniform(seed: int, purpose: Purpose, positions: np.ndarray, count: int) -> np.ndarray:
    """Draw `count` numbers in [0, 1) for each position."""
    keys = _keys(seed, purpose, np.asarray(positions, np.uint64))
    bits = _mix(keys[:, None] ^ _mix(np.arange(count, dtype=np.uint64)))
    return (bits >> np.uint64(11)) * 2.0**-53


def _keys(seed: int, purpose: Purpose, counters: np.ndarray) -> np.ndarray:
    return _mix(_mix(_mix(np.array([seed], np.uint64)) ^ np.uint64(purpose)) ^ counters)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_number in range(_ROUNDS):
        left, right = right, left ^ (_mix(keys ^ right ^ np.uint64(round_number << 56)) & mask)
    return (left << shift) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """This is SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Rarity(NamedTuple):
    rarest: np.ndarray  # A record that has no class, or cannot be read, gets the commonest one.
    counts: np.ndarray  # This many pictures have each class.


def sample_order(dataset: Dataset, config: InputConfig, world: World) -> Order:
    """Every rank must call this."""
    if config.sampler.name == UNIFORM:
        return functools.partial(records_at, count=len(dataset), seed=config.random_seed)
    rarity = find_rarity(dataset, world, config.counted_from)
    weights = world.together(
        lambda: integer_weights(config.sampler, rarity) if rarity else np.empty(len(dataset), np.int64)
    )
    world.broadcast_array(weights)
    least, most = np.array([weights.min(), weights.max()]) / weights.mean()
    log.info("The sampler %s draws a picture %.3g to %.3g times in an epoch", config.sampler.name, least, most)
    return functools.partial(weighted_records_at, ends=np.cumsum(weights, out=weights), seed=config.random_seed)


def integer_weights(sampler: Choice, rarity: Rarity) -> np.ndarray:
    """Round the sampler's weights to whole numbers, so that a machine's rounding does not move the order."""
    try:
        weights = np.asarray(SAMPLERS.bind(sampler)(*rarity), np.float64)
    except Exception as error:
        raise UserError(f"the sampler {sampler.name} fails with {describe_failure(error)}; mend it") from error
    if weights.shape != rarity.rarest.shape:
        raise UserError(
            f"the sampler {sampler.name} returns the shape {list(weights.shape)} for {len(rarity.rarest)} pictures; "
            "return a weight for each picture"
        )
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise UserError(
            f"the sampler {sampler.name} returns weights from {weights.min():g} to {weights.max():g}; "
            "return finite ones of at least 0, and not all 0"
        )
    return np.maximum(np.rint(weights / weights.max() * _LARGEST_WEIGHT).astype(np.int64), weights > 0)


def check_sampler(sampler: Choice, count: int, class_num: int) -> None:
    """Try it on made-up labels, before the long pass over the real ones."""
    rarest = np.resize(np.arange(class_num, dtype=np.int32), count)
    rarity = Rarity(rarest, np.maximum(np.bincount(rarest, minlength=class_num), 1))
    if not np.array_equal(integer_weights(sampler, rarity), integer_weights(sampler, rarity)):
        raise UserError(
            f"the sampler {sampler.name} gave two results for the same labels, so a run could not resume exactly; "
            "use no random numbers in it"
        )


def find_rarity(dataset: Dataset, world: World, threshold: float = PRESENT_FROM) -> Rarity | None:
    """Every rank must call this, but only rank 0 gets the result."""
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
    places = np.append(np.argsort(rare_first), end - 1)  # The mark between records counts as the commonest class.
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
    except BadRecord:  # Training names it when it meets it.
        return np.empty(0, np.int64)
    except OSError as error:
        raise UserError(f"cannot read {dataset.locate(number)}: {error.strerror}") from error
    return record.present(threshold)
