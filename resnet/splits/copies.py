"""Finding copies among millions of pictures, and joining copies and groups into units that no split divides."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from resnet.images.perceptual import CLOSE_SIDE, COMPARED_SIDE, Thumbnail, agree_close_up, are_copies, word_orders
from resnet.progress import ProgressBar

Look = Callable[[int, int], Thumbnail | None]  # by a picture's number and a side; None if it cannot be had
NEAR = 30  # of 256 bits
_TABLES, _CHUNK, _KEPT_THUMBNAILS = 16, 1 << 16, 2048
_SMALL_SET_WORK = 200_000  # a small set can afford a wider search


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    bits: np.ndarray  # in which their hashes differ


def near_pairs(hashes: np.ndarray, side: np.ndarray | None = None) -> Pairs:
    """Pairs of similar hashes, the closest first. With `side`, only those whose sides differ.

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


class Comparer:
    """Compares pixels. It gives up on a picture that many others merely look like, so that the work stays linear."""

    def __init__(self, look: Look, pictures: int, pairs: Pairs) -> None:
        self._look = functools.lru_cache(_KEPT_THUMBNAILS)(lambda number: look(number, COMPARED_SIDE))
        self._look_closely = functools.lru_cache(_KEPT_THUMBNAILS // 16)(look)
        self._similar = np.bincount(np.concatenate([pairs.first, pairs.second]))
        self._misses: collections.Counter[int] = collections.Counter()
        self._most_misses = min(max(_SMALL_SET_WORK // (10 * pictures + 1), 2), 16)

    def are_copies(self, one: int, other: int) -> bool | None:
        """None if either picture cannot be had."""
        if min(self._misses[one], self._misses[other]) >= self._most_misses:
            return False
        if not ((first := self._look(one)) and (second := self._look(other))):
            return None
        are_same, side = are_copies(first, second), min(first.size[0], CLOSE_SIDE)
        # The closer look costs ten times as much, and matters only where many pictures are alike.
        if are_same and first.size == second.size and side > COMPARED_SIDE and self._similar[[one, other]].max() > 2:
            first, second = self._look_closely(one, side), self._look_closely(other, side)
            are_same = bool(first and second and agree_close_up(first, second))
        if not are_same:
            self._misses.update((one, other))
        return are_same


def originals(rows: np.ndarray, look: Look) -> np.ndarray:
    """For each row of a catalog, the number of the one that stands for all its copies.

    That is the largest file, so that adding a smaller copy to a set changes nothing.
    """
    _, distinct, file_of = np.unique(rows["file"], return_index=True, return_inverse=True)
    pairs, sets = near_pairs(rows["hash"][distinct]), _Sets(len(distinct))
    comparer = Comparer(lambda place, side: look(int(distinct[place]), side), len(distinct), pairs)
    sizes = rows["bytes"][distinct]
    with ProgressBar("Comparing similar pictures", "pairs", len(pairs.bits)) as progress:
        for one, other in zip(map(int, pairs.first), map(int, pairs.second), strict=True):
            progress.advance()
            roots = sorted({sets.find(one), sets.find(other)}, key=lambda root: (-int(sizes[root]), root))
            if len(roots) > 1 and comparer.are_copies(one, other):
                sets.parents[roots[1]] = roots[0]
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

    comparer = Comparer(either, len(rest), pairs)
    for one, other, bits in zip(*pairs, strict=True):
        if found[rest[other - count]] < 0:
            verdict = comparer.are_copies(int(one), int(other))
            found[rest[other - count]] = one if verdict or (verdict is None and bits <= radius) else -1
    return found


def places_in(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted key stands among `keys`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    places = order[np.minimum(keys.searchsorted(wanted, sorter=order), len(keys) - 1)]
    return np.where(keys[places] == wanted, places, -1)


def unit_keys(groups: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """One key for all rows that a group or a picture's key links. A group of 0 is none."""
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
    """Disjoint sets of numbers, as trees."""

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
