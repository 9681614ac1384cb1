"""Finding copies among millions of pictures, and joining copies and groups into units that no split divides."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from resnet.comm.pool import own_cores, start_pool
from resnet.comm.world import World
from resnet.images.perceptual import CLOSE_SIDE, COMPARED_SIDE, Thumbnail, agree_close_up, are_copies, word_orders
from resnet.progress import ProgressBar

# It takes a picture's number and a side, and gives None if the picture is gone.
Look = Callable[[int, int], Thumbnail | None]
NEAR = 30  # Similar hashes differ in at most this many of their 256 bits.
_TABLES, _CHUNK, _KEPT_THUMBNAILS = 16, 1 << 16, 2048
_PAIRS_A_ROUND = 32
_SMALL_SET_WORK = 200_000  # A small set can afford a wider search.


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    bits: np.ndarray  # The two hashes differ in this many bits.


def near_pairs(hashes: np.ndarray, side: np.ndarray | None = None) -> Pairs:
    """Return pairs of similar hashes, the closest first. With `side`, a pair must have one hash from each side.

    Each table sorts the hashes by other bits and compares neighbours, so the work grows with n log n.
    """
    numbers = np.flatnonzero(hashes.any(axis=1))
    window, most = min(max(_SMALL_SET_WORK // (len(numbers) + 1), 2), 64), max(4 * len(numbers), _SMALL_SET_WORK)
    codes, bits = np.empty(0, np.int64), np.empty(0, np.int64)
    for table in range(_TABLES):
        found = [(codes, bits)]
        for one, other, apart in _neighbours(hashes, numbers, 2 * table, window):
            is_wanted = slice(None) if side is None else side[one] != side[other]
            found.append(((np.minimum(one, other) * len(hashes) + np.maximum(one, other))[is_wanted], apart[is_wanted]))
        codes, bits = map(np.concatenate, zip(*found, strict=True))
        closest = np.lexsort((codes, bits))
        kept = closest[np.sort(np.unique(codes[closest], return_index=True)[1])[:most]]
        codes, bits = codes[kept], bits[kept]
    return Pairs(*np.divmod(codes, max(len(hashes), 1)), bits)


def _neighbours(
    hashes: np.ndarray, numbers: np.ndarray, shift: int, window: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The sort key is a hash's least word, which mirroring and turning do not change."""
    keys, starts = np.empty(len(numbers), np.uint32), np.empty(len(numbers), np.uint8)
    for start in range(0, len(numbers), _CHUNK):
        words = hashes[numbers[start : start + _CHUNK]]
        words = words << np.uint32(shift) | words >> np.uint32(-shift % 32)
        starts[start : start + _CHUNK] = least = words.argmin(axis=1)
        keys[start : start + _CHUNK] = words[np.arange(len(words)), least]
    order = np.argsort(keys.astype(np.uint64) << np.uint64(32) | np.arange(len(keys), dtype=np.uint64))
    for start in range(0, len(order), _CHUNK):
        places = order[start : start + _CHUNK + window]
        own = numbers[places]
        aligned = np.take_along_axis(hashes[own], word_orders()[starts[places]], axis=1).view(np.uint64).T.copy()
        for step in range(1, min(window + 1, len(own))):
            apart = np.bitwise_count(aligned[:, step:] ^ aligned[:, :-step]).sum(axis=0, dtype=np.int16)
            near = np.flatnonzero(apart <= NEAR)
            yield own[near], own[near + step], apart[near]


def _compare(
    pairs: Pairs, look: Look, pictures: int, is_open: Callable[[int, int], bool]
) -> Iterator[tuple[int, int, int, bool | None]]:
    """Yield the pairs that `is_open` accepts, and whether their pixels agree. That is None if a picture is gone.

    It gives up on a picture that many others merely look like, so that the work stays linear.
    """
    misses, most_misses = collections.Counter[int](), min(max(_SMALL_SET_WORK // (10 * pictures + 1), 2), 16)
    glance, look_closely = (
        functools.lru_cache(_KEPT_THUMBNAILS)(look),
        functools.lru_cache(_KEPT_THUMBNAILS // 16)(look),
    )
    similar = np.bincount(np.concatenate([pairs.first, pairs.second]))

    def agree(pair: list[int]) -> bool | None:
        one, other, _ = pair
        if not ((first := glance(one, COMPARED_SIDE)) and (second := glance(other, COMPARED_SIDE))):
            return None
        are_same, side = are_copies(first, second), min(first.size[0], CLOSE_SIDE)
        # The closer look costs ten times as much, and matters only where many pictures are alike.
        if are_same and first.size == second.size and side > COMPARED_SIDE and similar[[one, other]].max() > 2:
            first, second = look_closely(one, side), look_closely(other, side)
            return bool(first and second and agree_close_up(first, second))
        return are_same

    with start_pool(own_cores(World())) as pool, ProgressBar("Comparing pictures", "pairs", len(pairs.bits)) as bar:
        # Working in rounds keeps the result independent of which thread ends first.
        for start in range(0, len(pairs.bits), _PAIRS_A_ROUND):
            some = np.stack([each[start : start + _PAIRS_A_ROUND] for each in pairs], axis=1).tolist()
            bar.advance(len(some))
            some = [pair for pair in some if min(misses[pair[0]], misses[pair[1]]) < most_misses and is_open(*pair[:2])]
            for (one, other, bits), verdict in zip(some, pool.map(agree, some), strict=True):
                misses.update((one, other) if verdict is False else ())
                yield one, other, bits, verdict


def originals(rows: np.ndarray, look: Look) -> np.ndarray:
    """For each row of a catalog, return the number of the row that stands for all its copies.

    That is the largest file, so that adding a smaller copy to a set changes nothing.
    """
    _, distinct, file_of = np.unique(rows["file"], return_index=True, return_inverse=True)
    pairs, sets = near_pairs(rows["hash"][distinct]), _Sets(len(distinct))
    sizes = rows["bytes"][distinct]

    def are_apart(one: int, other: int) -> bool:
        return sets.find(one) != sets.find(other)

    for one, other, _, agree in _compare(pairs, lambda n, side: look(int(distinct[n]), side), len(distinct), are_apart):
        if agree:
            largest, smaller = sorted(map(sets.find, (one, other)), key=lambda root: (-int(sizes[root]), root))
            sets.parents[smaller] = largest
    return distinct[sets.roots()[file_of]]


def matches(own: np.ndarray, theirs: np.ndarray, look: Look, their_look: Look, radius: int = -1) -> np.ndarray:
    """For each of our rows, the number of one of theirs that it is a copy of, or -1.

    Where their picture cannot be had, hashes within `radius` count as copies.
    """
    found = places_in(theirs["file"], own["file"])
    rest, count = np.flatnonzero(found < 0), len(theirs)
    hashes = np.concatenate([theirs["hash"], own["hash"][rest]])
    pairs = near_pairs(hashes, np.arange(len(hashes)) < count)

    def either(number: int, side: int) -> Thumbnail | None:
        return their_look(number, side) if number < count else look(int(rest[number - count]), side)

    for one, other, bits, agree in _compare(pairs, either, len(rest), lambda _, other: found[rest[other - count]] < 0):
        if found[rest[other - count]] < 0 and (agree or (agree is None and bits <= radius)):
            found[rest[other - count]] = one
    return found


def places_in(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the index of each wanted key in `keys`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    places = order[np.minimum(keys.searchsorted(wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[places] == wanted, places, -1)


def unit_keys(groups: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Give one key to all rows that are linked by a group or by a picture's key. A group of 0 means none."""
    known, group_of = np.unique(groups[groups != 0], return_inverse=True)
    if not len(known):
        return pictures
    order = np.argsort(pictures[groups != 0], kind="stable")
    grouped, group_of, sets = pictures[groups != 0][order], group_of[order], _Sets(len(known))
    for place in np.flatnonzero((grouped[1:] == grouped[:-1]) & (group_of[1:] != group_of[:-1])).tolist():
        lower, higher = sorted(sets.find(group) for group in group_of[place : place + 2])
        sets.parents[higher] = lower
    places = places_in(grouped, pictures)
    return np.where(places >= 0, known[sets.roots()[group_of[places]]], pictures)


class _Sets:
    """A union-find structure over the numbers below `count`."""

    def __init__(self, count: int) -> None:
        self.parents = np.arange(count)

    def find(self, number: int) -> int:
        while (parent := self.parents[number]) != number:
            self.parents[number], number = self.parents[parent], parent
        return int(number)

    def roots(self) -> np.ndarray:
        while ((above := self.parents[self.parents]) != self.parents).any():
            self.parents = above
        return self.parents
