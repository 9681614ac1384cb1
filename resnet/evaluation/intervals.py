"""95% intervals: of mAP and AP by a jackknife over groups of pictures, and of precision and recall by Wilson's method.

docs/metrics.md explains the method. Its constants were fitted by simulation; benchmarks/intervals.py checks them.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
    drawn_from: str = ""  # This digest of the groups tells whether two jackknives have the same resamples.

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

    def summary(self) -> dict[str, Any]:
        """Return what `paired_interval` needs, as JSON values."""
        occurs = self.groups > 0
        return {
            "drawn_from": self.drawn_from,
            "AP": self.average_precision[occurs].tolist(),
            "is_resampled": (self.groups[occurs] > 1).tolist(),
            "deviations": (self.deviations[occurs].sum(axis=0) / max(occurs.sum(), 1)).tolist(),
        }


def paired_interval(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[float, float, float] | None:
    """Return the second mAP minus the first, and its interval. None unless the two had the same resamples."""
    shapes = [(each["drawn_from"], len(each["AP"]), len(each["deviations"])) for each in (first, second)]
    if shapes[0] != shapes[1] or not first["AP"] or len(first["deviations"]) < 2:
        return None
    gains, deviations = (np.subtract(second[key], first[key]) for key in ("AP", "deviations"))
    # Resampling cannot move a class whose positives are one group, so its whole difference counts as noise.
    variance = deviations @ deviations + np.square(gains[~np.array(first["is_resampled"])] / len(gains)).sum()
    reach, gain = _student_quantile(len(deviations) - 1) * math.sqrt(variance), float(gains.mean())
    return gain, gain - reach, gain + reach


def class_intervals(table: ScoreTable, found: Jackknife, cuts: np.ndarray | None) -> np.ndarray:
    """Return the ends for AP, precision and recall, as [classes, 6]. Without `cuts`, the best class is predicted."""
    ends = np.full((table.scores.shape[1], 6), np.nan)
    best = table.scores.argmax(axis=1) if cuts is None else np.empty(0)
    for column in table.columns():
        index, groups = column.index, column.records if table.groups is None else table.groups[column.records]
        is_predicted = best[column.records] == index if cuts is None else column.scores >= cuts[index]
        ends[index, 2:4] = _wilson_interval(column.is_present[is_predicted], groups[is_predicted])
        if column.is_present.any():
            ends[index, :2] = found.interval([index])
            ends[index, 4:] = _wilson_interval(is_predicted[column.is_present], groups[column.is_present])
    return ends


def independent_share(groups: np.ndarray) -> float:
    """Pictures of one group may all fare alike. Return how much each then counts, by Kish's effective size."""
    return len(groups) / float(np.square(np.unique(groups, return_counts=True)[1]).sum())


def _wilson_interval(successes: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    if not len(successes):
        return math.nan, math.nan
    share, added = successes.mean(), 1.96**2 / (len(groups) * independent_share(groups))
    centre = (share + added / 2) / (1 + added)
    reach = math.sqrt(added * (share * (1 - share) + added / 4)) / (1 + added)
    return max(min(centre - reach, share), 0.0), min(max(centre + reach, share), 1.0)


def jackknife(table: ScoreTable, resamples: int = USUAL_RESAMPLES) -> Jackknife:
    """Groups are dealt into at most `resamples` parts, and each resample leaves out one part."""
    rows, class_num = table.readable(), table.scores.shape[1]
    group_of = np.zeros(len(table.scores), np.int64)
    distinct, group_of[rows] = np.unique(rows if table.groups is None else table.groups[rows], return_inverse=True)
    resamples = min(resamples, len(distinct), _MOST_RESAMPLES)
    part_of = np.random.default_rng(0).permutation(len(distinct))[group_of] % resamples
    precisions, deviations = np.full(class_num, np.nan), np.zeros((class_num, resamples))
    biases, group_counts, positive_counts = np.zeros((3, class_num))
    drawn_from = hashlib.sha256(distinct.tobytes()).hexdigest()[:16]
    found = Jackknife(precisions, biases, deviations, group_counts, positive_counts, drawn_from)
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
