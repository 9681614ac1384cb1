"""Choose the fastest arithmetic for the training pictures' features that keeps the score.

Two heads' mAPs on a sample differ by a point through chance, so they could not show a loss of a tenth. The features
themselves can be compared precisely on few pictures, and docs/accuracy.md relates their noise to the score.
"""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np

from resnet.fitting.choices import Choices
from resnet.fitting.survey import Survey, record_counts

log = logging.getLogger(__name__)
PICTURES = 32
MOST_NOISE = 0.08
_LEAST_PICTURES, _LEAST_BUDGET = 300, 60  # With less, trying would take longer than it can save.
_MOST_SHARE = 0.85


def is_open(choices: Choices, survey: Survey) -> bool:
    """With folds, each picture is validated on in turn, and so needs its features in float32 anyway."""
    is_settled = "feature_precision" in choices.settings or choices.settings.get("fold") is not None or survey.has_gpu
    return not is_settled and record_counts(choices, survey)[0] >= _LEAST_PICTURES and survey.budget >= _LEAST_BUDGET


def worth_trying(shares: Mapping[str, float]) -> dict[str, float]:
    """From each precision's time as a share of float32's, keep those that are clearly faster, the fastest first."""
    return {name: share for name, share in sorted(shares.items(), key=lambda item: item[1]) if share <= _MOST_SHARE}


def choose(shares: Mapping[str, float], choices: Choices, survey: Survey) -> Survey:
    """Take the first of the precisions that are left, and return the survey at its pace."""
    precision, share = next(iter(shares.items()), ("float32", 1.0))
    choices.drop("feature_precision")
    if precision != "float32":
        reason = f"{1 / share:.1f} times as fast here; validation pictures still get float32"
        choices.choose(reason, feature_precision=precision)
    return dataclasses.replace(survey, train_time_share=share)


def noise_of(rounded: np.ndarray, exact: np.ndarray) -> float:
    """Return the rounding's variance as a share of that between the pictures, with channels scaled as the head does."""
    deviation = exact.std(axis=0)
    with np.errstate(all="ignore"):
        return float(np.square((rounded - exact) / (deviation + 0.01 * deviation.mean())).mean())


def keeps_score(precision: str, rounded: np.ndarray, exact: np.ndarray) -> bool:
    """Both have the pooled features of the same pictures."""
    noise = noise_of(rounded, exact) if len(exact) > 1 else np.inf
    verdict = "which is little enough" if noise <= MOST_NOISE else "so it is not used"
    log.info(
        "On %d pictures, %s adds %.2g%% to the features' variance, %s", len(exact), precision, 100 * noise, verdict
    )
    return noise <= MOST_NOISE
