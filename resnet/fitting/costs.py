"""Estimate how long each part of a fit takes, from the rates in the survey."""

import math
from collections.abc import Mapping
from typing import Any

from resnet.fitting.choices import Choices
from resnet.fitting.survey import Extractor, Survey, record_counts, step_precision
from resnet.model.architectures import last_stage
from resnet.parts.heads.kernel import KERNEL, LEAST_PROTOTYPES, WIDTH, usual_prototypes
from resnet.training.solving import CLASSES_AT_A_TIME
from resnet.training.solving.ridge import ROWS_AT_A_TIME

_MOST_TO_INVERT = 12_000
_FEATURE_COST = 1500  # One feature of one picture costs as much as so many multiplications in a matrix product.
SOLVING_SHARE, _INVERSES = 0.08, 3
_SOLVING_MARGIN = 1.3  # The search for a penalty may take more inverses.
HEAD_STEPS, _HEAD_STEP_SECONDS = 2000, 0.01
_NAMING_SHARE, _LEAST_NAMES = 0.15, 64
UNCACHED_FOR_STATISTICS = 300  # The flag for unfamiliar pictures is fitted on so many, unless more are cached.
STARTING_SECONDS, LOADING_SECONDS = 8, 2
_CALIBRATING_SECONDS, _REPORTING_SECONDS = 3e-7, 2e-6  # These are for each picture and class.
_SAVING_SECONDS = 1e-7  # This is for each weight of a solved head, which is written twice and read twice.
# On an H100, XLA compiled a training step in 50 to 95 s. A forward pass is a fraction of that program.
_STEP_COMPILING_SECONDS, PASS_COMPILING_SECONDS = 95, 20
_BFLOAT16_SPEEDUP = 3  # This compares with the features' float32, which goes without tensor cores.


def closing_seconds(survey: Survey, val: int) -> float:
    """Estimate saving, tuning thresholds on `val` pictures and the report. A part waits for storage, not cores."""
    each_class = _REPORTING_SECONDS * val + _SAVING_SECONDS * survey.spec.prototypes
    return 3 + survey.load * (3 + each_class * survey.spec.class_num)


def evaluation_start_seconds(survey: Survey) -> float:
    """After an unfrozen run's steps, the trainer compiles its evaluation for full batches and for the last."""
    return STARTING_SECONDS + survey.has_gpu * 2 * PASS_COMPILING_SECONDS


def scoring_seconds(frozen: Choices, survey: Survey) -> float:
    """After the evaluation has started, the trainer, the thresholds and the report each pass over val/."""
    train, val = record_counts(frozen, survey)
    pictures = 3.3 * val + min(train + val, UNCACHED_FOR_STATISTICS)
    return pictures * survey.pass_seconds(Extractor.of(frozen)) + closing_seconds(survey, val)


def scoring_steps(frozen: Choices, unfrozen: Choices, survey: Survey) -> float:
    """Return the time of scoring in steps, so that their real pace can correct it."""
    extractor = Extractor.of(frozen)._replace(size=unfrozen["image_size"])
    step = step_seconds(extractor, unfrozen.settings, survey) * unfrozen["global_batch_size"]
    return scoring_seconds(frozen, survey) / step


def frozen_seconds(choices: Choices, survey: Survey, extractor: Extractor | None = None) -> float:
    (train, val), extractor = record_counts(choices, survey), extractor or Extractor.of(choices)
    features = (train + val) * survey.feature_seconds(extractor)
    return features + naming_seconds(extractor, survey) + head_seconds(choices, survey) + closing_seconds(survey, val)


def affordable_names(weights: str, survey: Survey) -> int:
    """Return how many class names the text tower has time for."""
    if survey.architecture_of(weights) != "siglip":
        return 0
    return min(survey.names, max(int(_NAMING_SHARE * survey.budget / survey.text_seconds(weights)), _LEAST_NAMES))


def naming_seconds(extractor: Extractor, survey: Survey) -> float:
    names = 0 if survey.are_names_cached else affordable_names(extractor.weights, survey)
    return names and LOADING_SECONDS + names * survey.text_seconds(extractor.weights)


def unfreezing_seconds(survey: Survey) -> float:
    """Estimate what an unfrozen run takes besides its steps and its scoring."""
    return STARTING_SECONDS + survey.has_gpu * _STEP_COMPILING_SECONDS + evaluation_start_seconds(survey)


def head_seconds(choices: Choices, survey: Survey, most: float = math.inf) -> float:
    """Estimate what the features must leave for the head, which learns from at `most` so many pictures."""
    if choices["head"] != KERNEL:
        return min(HEAD_STEPS * _HEAD_STEP_SECONDS * survey.load, 0.3 * survey.budget)
    count, classes = min(record_counts(choices, survey)[0], most), survey.spec.class_num
    wanted = choices.given.get("prototypes") or wanted_prototypes(count, survey)
    affordable = solvable_prototypes(wanted, count, classes, survey.inverse_seconds, 2 * SOLVING_SHARE * survey.budget)
    solving = solving_seconds(affordable, count, classes, survey.inverse_seconds)
    return min(solving, 2 * SOLVING_SHARE * survey.budget) + calibrating_seconds(survey, count)


def wanted_prototypes(count: float, survey: Survey) -> int:
    return usual_prototypes(math.ceil(count), survey.spec.class_num, _MOST_TO_INVERT)


def calibrating_seconds(survey: Survey, count: float) -> float:
    left_out = min(count, max(wanted_prototypes(count, survey), ROWS_AT_A_TIME))
    return survey.load * _CALIBRATING_SECONDS * left_out * survey.spec.class_num


def solving_seconds(prototypes: float, count: float, classes: int, inverse_seconds: float) -> float:
    """The products, in float32, take about a quarter of an inverse's time for matrices of one size."""
    side = min(prototypes, count)
    left_out = 0 if prototypes >= count else min(count, ROWS_AT_A_TIME)
    shared = count * prototypes * (_FEATURE_COST + side / 2) + _INVERSES * left_out * prototypes**2
    # Each penalty is tried on one block of classes. A product with the inverse is in float64, and counts twice.
    solved = classes + _INVERSES * min(classes, CLASSES_AT_A_TIME)
    by_class = classes * count * prototypes + solved * (2 * side**2 + left_out * prototypes)
    return _SOLVING_MARGIN * inverse_seconds * (_INVERSES * side**3 + (shared + by_class) / 4)


def solvable_prototypes(prototypes: int, count: float, classes: int, inverse_seconds: float, seconds: float) -> int:
    while prototypes > LEAST_PROTOTYPES and solving_seconds(prototypes, count, classes, inverse_seconds) > seconds:
        prototypes = max(int(0.97 * prototypes) // WIDTH * WIDTH, LEAST_PROTOTYPES)
    return prototypes


def frozen_stages(survey: Survey) -> int:
    return round(last_stage(survey.spec) * 2 / 3)


def step_seconds(extractor: Extractor, settings: Mapping[str, Any], survey: Survey) -> float:
    """Estimate one picture's share of a step. The backward pass costs two and a half forward ones where it reaches."""
    frozen = settings.get("freeze_stages", frozen_stages(survey))
    passes = 1.1 + 2.5 * (1 - frozen / max(last_stage(survey.spec), 1))
    if survey.has_gpu and step_precision(settings, survey.gpu_architecture) != "float32":
        passes /= _BFLOAT16_SPEEDUP
    return survey.pass_seconds(extractor._replace(flips="none"), passes)
