"""The 95% interval of the population's mAP, by a jackknife over groups of pictures.

docs/metrics.md explains the method. Its constants were fitted by simulation; benchmarks/intervals.py checks them.
"""

import math
from dataclasses import dataclass

import numpy as np

from resnet.evaluation.table import Column, ScoreTable

USUAL_RESAMPLES, _MOST_RESAMPLES = 200, 1000
_MOST_CELLS = 1 << 21  # This limits the resamples times the thresholds of one class.
_UNSEEN_BIAS = 0.3  # The bias falls more slowly than 1 / positives, so the jackknife misses this share of 1 - mAP.
_BIAS_ERROR = 0.35  # This share of the bias depends on the scores' distribution, which few positives cannot show.
_BIAS_NOISE = 2.2  # Correcting a class adds a variance of this many times its squared bias.
_RARE_VARIANCE = 0.5  # In a class with one positive, resampling misses this share of AP (1 - AP).
_UNSEEN_MISSES = 1.5  # Assuming this many missed groups keeps the interval open when all positives rank first.


@dataclass(frozen=True)
class Jackknife:
    """A row for each class, and a column for each resample. Two models on one set get the same resamples."""

    average_precision: np.ndarray  # It is NaN for a class without positives.
    bias: np.ndarray
    deviations: np.ndarray  # Their squares add up to the variance.
    groups: np.ndarray  # This many groups hold a positive.
    positives: np.ndarray  # Copies count once.

    def interval(self, classes: slice | list[int] = slice(None)) -> tuple[float, float]:
        """Return the interval of the mean AP over the `classes` that have a positive."""
        rows = np.arange(len(self.groups))[classes]
        rows = rows[self.groups[rows] > 0]
        count, resamples = len(rows), self.deviations.shape[1]
        if not count or resamples < 2:
            return 0.0, 1.0
        score = self.average_precision[rows].mean()
        bias = (1 + _UNSEEN_BIAS * (1 - score)) * self.bias[rows].mean()
        centre = np.clip(score - bias, 0, 1)
        variance = np.square(self.deviations[rows].mean(axis=0)).sum() + (_BIAS_ERROR * bias) ** 2
        variance += _BIAS_NOISE * np.square(self.bias[rows] / count).sum()
        # From here on, mAP is taken for a share of successes in as many trials as would give it this variance.
        level = (score + centre) / 2
        rarity = (1 / (self.groups[rows] * self.positives[rows])).sum() / count**2
        per_trial = variance / max(level * (1 - level), 1e-6) + _RARE_VARIANCE * rarity
        low, high = _arcsine_interval(centre, _student_quantile(resamples - 1) ** 2 * per_trial / 4)
        unseen = _UNSEEN_MISSES * (1 / self.groups[rows]).sum() / count**2
        return float(max(0, min(low, centre * (1 - unseen)))), high


def jackknife(table: ScoreTable, resamples: int = USUAL_RESAMPLES) -> Jackknife:
    """Groups are dealt into at most `resamples` parts, and each resample leaves out one part."""
    rows, class_num = table.readable(), table.scores.shape[1]
    group_of = np.zeros(len(table.scores), np.int64)
    distinct, group_of[rows] = np.unique(rows if table.groups is None else table.groups[rows], return_inverse=True)
    resamples = min(resamples, len(distinct), _MOST_RESAMPLES)
    part_of = np.random.default_rng(0).permutation(len(distinct))[group_of] % resamples
    found = Jackknife(
        np.full(class_num, np.nan), np.zeros(class_num), np.zeros((class_num, resamples)), *np.zeros((2, class_num))
    )
    for column in table.columns():
        if not column.is_present.any():
            continue
        cuts, index = np.unique(column.scores[column.is_present]), column.index
        precision, positives = _without_each_part(column, cuts, part_of[column.records], resamples)
        kept = positives[1:] / positives[0]
        changes = np.where(kept > 0, precision[1:] - precision[0], 0)
        found.average_precision[index], found.bias[index] = precision[0], changes.mean() * (resamples - 1)
        found.groups[index] = groups = len(np.unique(group_of[column.records[column.is_present]]))
        found.positives[index] = max(groups, len(cuts))
        if kept.all():  # Otherwise only the class's bias and rarity give its variance.
            found.deviations[index] = changes * np.sqrt(np.where(kept < 1, kept, 1 - 1 / resamples))
    return found


def _without_each_part(
    column: Column, cuts: np.ndarray, parts: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """AP and the number of positives: of all pictures, and then without each part. `cuts` are in rising order."""
    cuts = cuts[:: math.ceil(len(cuts) * count / _MOST_CELLS)]
    cells = (parts + 1) * (len(cuts) + 1) + len(cuts) - cuts.searchsorted(column.scores, "right")

    def at_each_cut(chosen: np.ndarray) -> np.ndarray:
        left_out = np.bincount(chosen, minlength=(count + 1) * (len(cuts) + 1)).reshape(count + 1, -1)[:, :-1]
        return left_out.sum(axis=0) - left_out

    hits, predicted = at_each_cut(cells[column.is_present]), at_each_cut(cells).cumsum(axis=1)
    positives = hits.sum(axis=1)
    return (hits * hits.cumsum(axis=1) / np.maximum(predicted, 1)).sum(axis=1) / np.maximum(positives, 1), positives


def _arcsine_interval(share: float, squared_reach: float) -> tuple[float, float]:
    """Each end first adds a few trials that went its way, as the exact binomial interval does."""
    low, high = np.arcsin(np.sqrt(np.array([share, share + squared_reach]) / (1 + squared_reach)))
    reach = math.sqrt(squared_reach)
    return math.sin(max(low - reach, 0)) ** 2, math.sin(min(high + reach, math.pi / 2)) ** 2


def _student_quantile(freedom: int) -> float:
    """The 97.5th percentile of Student's t, by its series in 1 / degrees of freedom."""
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3 + 3 / freedom**4
