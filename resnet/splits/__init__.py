"""Draw a validation set, a test set and folds.

A unit is a picture together with its copies and its group, and no split divides one. A unit's split follows from its
own key, so adding or removing other pictures does not move it.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.config.build import SplitSettings
from resnet.errors import UserError
from resnet.inputs.sampling import Purpose, uniform
from resnet.records.catalog import UNCORRECTED, Catalog
from resnet.splits.copies import places_in

FREE = -1  # It marks a row that had no part in an earlier draw.
_BALANCING_WORK = 500_000  # This limits the number of units times the number of passes.


class Part(NamedTuple):
    split: str
    fold: int | None = None

    def __str__(self) -> str:
        if self.fold is not None:
            return f"fold {self.fold}"
        return {"train": "training", "val": "the validation set", "test": "the test set"}[self.split]


@dataclass(frozen=True)
class Draw:
    val_fraction: float = 0.0
    test_fraction: float = 0.0
    folds: int | None = None
    stratify: bool = False
    seed: int | str = 0

    @property
    def parts(self) -> list[Part]:
        rest = [Part("train", fold) for fold in range(self.folds)] if self.folds else [Part("train")]
        return [Part("val")] * bool(self.val_fraction) + rest + [Part("test")] * bool(self.test_fraction)

    def __str__(self) -> str:
        return SplitSettings(val_fraction=self.val_fraction, test_fraction=self.test_fraction, folds=self.folds).draws


class _Units:
    """The rows of a catalog by unit."""

    def __init__(self, catalog: Catalog) -> None:
        self.keys, self.of_row, self.sizes = np.unique(catalog.rows["unit"], return_inverse=True, return_counts=True)
        by_unit = catalog.take(np.argsort(self.of_row, kind="stable"))
        self.classes, self.class_num = by_unit.classes, int(catalog.classes.max(initial=0)) + 1
        self.labels = np.add.reduceat(by_unit.rows["labels"].astype(np.int64), np.cumsum(self.sizes) - self.sizes)
        self._ends = np.cumsum(self.labels)

    def classes_of(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit's classes, and how many of its rows have each."""
        own = self.classes[self._ends[unit] - self.labels[unit] : self._ends[unit]]
        return (own, np.ones(len(own), int)) if self.sizes[unit] == 1 else np.unique(own, return_counts=True)

    def counts(self, units: np.ndarray) -> np.ndarray:
        """Count each class in these units together."""
        is_chosen = np.zeros(len(self.keys), bool)
        is_chosen[units] = True
        return np.bincount(self.classes[np.repeat(is_chosen, self.labels)], minlength=self.class_num)


def check_enough(how: Draw, units: int, has_groups: bool) -> None:
    if units < len(how.parts):
        kind, cure = ("groups", "--group_column=none") if has_groups else ("different pictures", "--nonear_copies")
        raise UserError(
            f"{how} needs at least {len(how.parts)} {kind}, but there are {units}; change it, or build with {cure}"
        )


def draw(catalog: Catalog, how: Draw, earlier: np.ndarray | None = None) -> np.ndarray:
    """Return each row's index in `how.parts`. A row keeps its `earlier` one, unless that is FREE.

    The test set is drawn first, so that it is the same whatever else is drawn.
    """
    if catalog.about.get(UNCORRECTED) and not catalog.is_added().all():
        return _draw_uncorrected(catalog, how, earlier)
    units, parts = _Units(catalog), how.parts
    check_enough(how, len(units.keys), bool(catalog.rows["group"].any()))
    places, rest = np.full(len(units.keys), FREE), np.arange(len(units.keys))
    if earlier is not None:
        # Where a new row links two splits, training wins, since a model may have seen that side.
        for place in sorted(range(len(parts)), key=lambda place: ("test", "val", "train").index(parts[place].split)):
            places[units.of_row[earlier == place]] = place
    seed = int.from_bytes(hashlib.sha256(str(how.seed).encode()).digest()[:7])
    lots = uniform(seed, Purpose.SPLIT, units.keys, 2)
    for column, share in enumerate((how.test_fraction, how.val_fraction)):
        # A unit of twice a part's share is held out only if no smaller one will do.
        lots[:, column] += units.sizes * (units.sizes > (2 * share or 1) * len(catalog.rows))
    if how.test_fraction:
        rest = np.argsort(lots[:, 0])
        before = np.where(places == FREE, FREE, places != len(parts) - 1)[rest]
        is_test = _divide(units, rest, lots[rest, 0], [how.test_fraction, 1 - how.test_fraction], before, how, 1) == 0
        places[rest[is_test]], rest = len(parts) - 1, rest[~is_test]
    rest = rest[np.argsort(lots[rest, 1])]
    val, folds = how.val_fraction / (1 - how.test_fraction), how.folds or 1
    shares = [val, 1 - val] if val else [1 / folds] * folds
    places[rest] = _divide(units, rest, lots[rest, 1], shares, places[rest], how, how.folds or bool(val))
    if empty := [part for place, part in enumerate(parts) if place not in places]:
        raise UserError(
            f"{how} leaves no picture for {empty[0]}, since every class needs one to train on, "
            "and copies and groups stay together; change it, or add pictures"
        )
    return places[units.of_row]


def _draw_uncorrected(catalog: Catalog, how: Draw, earlier: np.ndarray | None) -> np.ndarray:
    """Corrections move no picture. One that they add is for training, unless its copy or group is held out."""
    is_given, keys = ~catalog.is_added(), catalog.rows["unit"]
    drawn = draw(catalog.uncorrected(), how, None if earlier is None else earlier[is_given])
    training = np.flatnonzero([part.split == "train" for part in how.parts])
    mates = places_in(keys[is_given], keys)
    return np.where(mates >= 0, drawn[mates], training[keys % np.uint64(len(training))])


def _divide(
    units: _Units,
    chosen: np.ndarray,
    lots: np.ndarray,
    shares: Sequence[float],
    before: np.ndarray,
    how: Draw,
    held_out: int,
) -> np.ndarray:
    """Return each chosen unit's part. Units come sorted by their random `lots`. The first parts are `held_out`."""
    is_free = before == FREE
    borders = lots.searchsorted(np.cumsum(shares[:-1]))
    if is_free.all():
        borders = _within_reason(borders, units.sizes[chosen], shares)
    parts = np.where(is_free, borders.searchsorted(np.arange(len(chosen)), "right"), before)
    if how.stratify and len(shares) > 1:
        _balance(units, chosen, parts, is_free, np.array(shares))
    for part in range(held_out):
        _leave_each_class(units, chosen, parts, is_free, part, len(shares), is_fold=held_out > 1)
    return parts


def _within_reason(borders: np.ndarray, sizes: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """Chance can give a part of a small set nothing, or twice its share. Move the borders no further than needed."""
    filled = np.append(0, np.cumsum(sizes)) / sizes.sum()
    wanted, slack = np.cumsum(shares[:-1]), np.minimum(shares[:-1], shares[1:]) / 2
    borders = np.minimum(np.maximum(borders, filled.searchsorted(wanted - slack)), filled.searchsorted(wanted + slack))
    below = np.arange(1, len(shares))  # Each part keeps at least one unit.
    return np.clip(np.maximum.accumulate(borders - below), 0, max(len(sizes) - len(shares), 0)) + below


def _balance(units: _Units, chosen: np.ndarray, parts: np.ndarray, is_free: np.ndarray, shares: np.ndarray) -> None:
    """Move a unit if another part is further behind in its classes (Sainte-Laguë's rule), rare classes first.

    The size counts as one more class, which every row has.
    """
    size, sizes = units.class_num, units.sizes[chosen]
    held = np.array([[*units.counts(chosen[parts == p]), sizes[parts == p].sum()] for p in range(len(shares))], float)
    totals, free = held.sum(axis=0), np.flatnonzero(is_free)
    rarest = [totals[units.classes_of(unit)[0]].min(initial=totals[size]) for unit in chosen[free]]
    # Sorting by powers of two and then by key means that a corrected label seldom changes the order.
    free = free[np.lexsort((units.keys[chosen[free]], np.log2(rarest).astype(int)))]
    for _ in range(min(max(_BALANCING_WORK // len(chosen), 1), 10)):
        before = parts.copy()
        for place in free:
            classes, counts = units.classes_of(chosen[place])
            classes, counts = np.append(classes, size), np.append(counts, sizes[place])
            held[parts[place], classes] -= counts
            ahead = (held[:, classes] + counts / 2) @ (counts / totals[classes] ** 1.5) / shares
            if ahead.min() < ahead[parts[place]] * (1 - 1e-9):
                parts[place] = ahead.argmin()
            held[parts[place], classes] += counts
        if (parts == before).all():
            return


def _leave_each_class(
    units: _Units, chosen: np.ndarray, parts: np.ndarray, is_free: np.ndarray, part: int, count: int, is_fold: bool
) -> None:
    """Move units on from a held-out part until every class has a picture outside it."""
    inside, outside = units.counts(chosen[parts == part]), units.counts(chosen[parts != part])
    lacks_any = inside[outside == 0].any()
    for place in np.flatnonzero((parts == part) & is_free)[::-1] if lacks_any else ():
        classes, counts = units.classes_of(chosen[place])
        # Every unit lies in some fold, so moving a class's only unit would gain nothing.
        if ((outside[classes] == 0) & ((inside[classes] > counts) | (not is_fold))).any():
            parts[place] = (part + 1) % count
            outside[classes] += counts
            inside[classes] -= counts
    for place in np.flatnonzero(is_free) if part not in parts else ():
        classes, counts = units.classes_of(chosen[place])
        if (outside[classes] > counts).all() and np.count_nonzero(parts == parts[place]) > 1:
            parts[place] = part
            return
