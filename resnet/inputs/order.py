"""The order of samples and their random numbers are pure functions of seed and position.

Training reads one endless stream: position p is place p % N of epoch p // N. Nothing here has state, so
any rank can start anywhere, and nothing depends on NumPy's generators, which may change between releases.
"""

from enum import IntEnum

import numpy as np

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
