"""What earlier fits chose. A fit of the same pictures takes the same choice, and so finds its features in the cache."""

import contextlib
import json
from collections.abc import Callable, Collection
from typing import NamedTuple

from resnet.config.execution import FEATURE_PRECISIONS
from resnet.evaluation.cache.store import shared_folder
from resnet.files import StorageError, read_json, write_atomically
from resnet.fitting.survey import Extractor

_FILE, _MOST_KEPT = "fits.json", 100
_ALIKE = 1.25  # A budget or a set that differs by more than this deserves a new choice.
_CACHED_SHARE = 0.9


class EarlierFit(NamedTuple):
    extractor: Extractor
    pictures: int
    budget: float  # This is in seconds times ranks.
    seconds: float  # Its features were ready after this time.
    picture_seconds: float  # One rank took this long for a picture, in float32.
    precision: str  # This was its --feature_precision.


def remember(fit: EarlierFit) -> None:
    """This only saves time, so it may fail, or lose the entry of a fit that ends at the same moment."""
    with contextlib.suppress(OSError, StorageError, RuntimeError):
        if shared_folder().is_dir():
            write_atomically(shared_folder() / _FILE, json.dumps([fit, *_recent()][:_MOST_KEPT]))


def find(
    allowed: Collection[Extractor], pictures: int, budget: float, count_cached: Callable[[EarlierFit], int]
) -> EarlierFit | None:
    """Return the newest fit that had a set of this size and as much time, if nearly all of its features serve."""
    alike: dict[tuple[Extractor, str], EarlierFit] = {}
    for fit in _recent():
        if fit.extractor in allowed and 1 / _ALIKE < pictures / fit.pictures < _ALIKE and budget < _ALIKE * fit.budget:
            alike.setdefault((fit.extractor, fit.precision), fit)
    return next((fit for fit in alike.values() if count_cached(fit) >= _CACHED_SHARE * pictures), None)


def _recent() -> list[EarlierFit]:
    try:
        return [
            EarlierFit(
                Extractor(*extractor), max(int(pictures), 1), float(budget), float(ready), float(each), precision
            )
            for extractor, pictures, budget, ready, each, precision in read_json(shared_folder() / _FILE)
            if precision in FEATURE_PRECISIONS
        ]
    except (OSError, StorageError, RuntimeError, ValueError, TypeError):
        return []
