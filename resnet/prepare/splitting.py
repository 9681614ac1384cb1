"""Draw validation, test and folds from one set of images. A unit, which is an image or a group, is never divided."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resnet.config.build import SplitSettings


class Part(NamedTuple):
    split: str
    fold: int | None = None

    def __str__(self) -> str:
        return f"the {self.split} set" if self.fold is None else f"fold {self.fold}"


@dataclass(frozen=True)
class Units:
    """In the seed's order."""

    sizes: np.ndarray  # rows of each
    classes_of: Callable[[int], np.ndarray] | None = None  # a class once for each row that has it; only to stratify
    class_num: int = 0


def parts_of(settings: SplitSettings) -> list[Part]:
    rest = [Part("train", fold) for fold in range(settings.folds)] if settings.folds else [Part("train")]
    return [Part("val")] * bool(settings.val_fraction) + rest + [Part("test")] * bool(settings.test_fraction)


def draw(units: Units, settings: SplitSettings) -> np.ndarray:
    """Each unit's place in `parts_of`. The test set comes first, so that it is the same whatever else is drawn."""
    divide, total = _stratified if units.classes_of else _cut, int(units.sizes.sum())
    parts, rest = np.full(len(units.sizes), len(parts_of(settings)) - 1, np.int16), np.arange(len(units.sizes))
    if settings.test_fraction:
        test = max(1, round(settings.test_fraction * total))
        rest = rest[divide(units, rest, [total - test, test]) == 0]
    left, folds = int(units.sizes[rest].sum()), settings.folds or 1
    val = max(1, round(settings.val_fraction * total))
    parts[rest] = divide(units, rest, [val, left - val] if settings.val_fraction else [left / folds] * folds)
    return parts


def _cut(units: Units, chosen: np.ndarray, wanted: Sequence[float]) -> np.ndarray:
    """One part after the other. A unit that lies across a border goes to the earlier."""
    sizes = units.sizes[chosen]
    return np.searchsorted(np.cumsum(wanted[:-1]), np.cumsum(sizes) - sizes, side="right")


def _stratified(units: Units, chosen: np.ndarray, wanted: Sequence[float]) -> np.ndarray:
    """Units with the rarest classes first, each to the part that is furthest behind in them (Sainte-Laguë's rule).

    The size counts as one more class, which every row has.
    """
    classes_of, size = units.classes_of, units.class_num
    assert classes_of is not None
    totals = np.zeros(size + 1)
    for unit in chosen:
        np.add.at(totals, classes_of(unit), 1)
    totals[size] = units.sizes[chosen].sum()
    rarest = [totals[classes_of(unit)].min(initial=totals[size]) for unit in chosen]
    shares = np.maximum(wanted, 1e-9)[:, None] / sum(wanted)
    held, parts = np.zeros((len(wanted), size + 1)), np.empty(len(chosen), np.int16)
    for place in np.lexsort((-units.sizes[chosen], rarest)):
        classes, counts = np.unique(classes_of(chosen[place]), return_counts=True)
        classes, counts = np.append(classes, size), np.append(counts, units.sizes[chosen[place]])
        parts[place] = part = (((held[:, classes] + counts / 2) / shares) @ (counts / totals[classes])).argmin()
        held[part, classes] += counts
    return parts
