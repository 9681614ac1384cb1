"""Try the candidate backbones on a sample of the training pictures. Imports TensorFlow."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.errors import UserError
from resnet.evaluation.cache.features import Features
from resnet.evaluation.cache.filling import Timing
from resnet.fitting import arithmetic, backbones, costs
from resnet.fitting.choices import Choices
from resnet.fitting.stages import DEADLINE
from resnet.fitting.survey import SIGLIP, Extractor, Survey, record_counts
from resnet.model.frozen import pooled
from resnet.model.pretrained import hub
from resnet.parts.heads.kernel import KERNEL
from resnet.records import Dataset
from resnet.splits.cataloguing import catalog_of
from resnet.training.setup.features import AfterBatch
from resnet.training.setup.start import Start
from resnet.training.solving import left_out_map
from resnet.training.solving.names import class_texts

log = logging.getLogger(__name__)
_PROTOTYPES = 16_384  # More would hardly change which backbone leads.
_PATIENCE = 2.5  # A pass that takes so many times its estimate shows that the backbone is too slow here.
_SCORING_SECONDS = 3600


class Pass(NamedTuple):
    start: Start
    train: Dataset
    found: dict[str, Features]
    stopped_by: str | None


RunPass = Callable[[Mapping[str, Any], Collection[str], AfterBatch], Pass]


class Results(NamedTuple):
    scores: dict[Extractor, float]  # Each is the mAP to expect.
    survey: Survey  # It has the real rate.
    stopped_by: str | None = None


def is_at_hand(weights: str) -> bool:
    try:
        _download(weights)
    except UserError as error:
        log.warning("WARNING: going on without a backbone that might score better: %s", error)
        return False
    return True


def from_first_at_hand(candidates: list[str]) -> list[str]:
    """Drop the first candidates until one can be had. If none can, the error is that of the first."""
    errors: list[UserError] = []
    for number, weights in enumerate(candidates):
        try:
            _download(weights)
        except UserError as error:
            errors.append(error)
        else:
            for each in errors:
                log.warning("WARNING: taking %s instead: %s", weights, each)
            return candidates[number:]
    raise errors[0]


def _download(weights: str) -> None:
    if weights.startswith("hf:"):
        hub.download(name := weights.removeprefix("hf:"))
        for file in hub.TOKENIZER_FILES if weights == SIGLIP else ():
            hub.download_file(name, file)


@contextlib.contextmanager
def _quiet_trainer() -> Iterator[None]:
    """The trainer's account of each pass would bury the scores."""
    trainer = logging.getLogger("resnet.training")
    level = trainer.level
    trainer.setLevel(logging.WARNING)
    try:
        yield
    finally:
        trainer.setLevel(level)


@_quiet_trainer()
def try_backbones(
    trial: backbones.Trial,
    frozen: Choices,
    survey: Survey,
    run_pass: RunPass,
    world: World,
    watchdog: Watchdog,
) -> Results:
    """Every rank must call this. The features stay in the cache, so the winner's are not computed again."""
    log.info("Trying backbones on %d pictures, each scored by a head that is fitted to the others", trial.pictures)
    scores: dict[Extractor, float] = {}
    count = record_counts(frozen, survey)[0]
    for extractor in trial.extractors:
        timings: list[tuple[float, float, float]] = []
        allowed = _PATIENCE * trial.pictures * survey.pass_seconds(extractor) + 2 * costs.STARTING_SECONDS
        deadline = time.monotonic() + allowed + survey.has_gpu * 2 * costs.PASS_COMPILING_SECONDS
        settings = frozen.settings | extractor.settings | {"max_train_records": trial.pictures}
        tried = run_pass(settings, ["train"], functools.partial(_note, timings, survey, deadline))
        if settled := timings[2:]:  # The first batches trace and compile.
            survey = survey.with_timing(extractor, *np.sum(settled, axis=0))
        if tried.stopped_by:
            return Results(scores, survey, None if tried.stopped_by == DEADLINE else tried.stopped_by)
        watchdog.enter("scoring a backbone", _SCORING_SECONDS)
        units = catalog_of(tried.train, world).rows["unit"]
        names = costs.affordable_names(extractor.weights, survey) if settings["head"] == KERNEL else 0
        scores[extractor] = world.on_root(functools.partial(_score, extractor, tried, units, count, names))
        survey = dataclasses.replace(survey, are_names_cached=survey.are_names_cached or 0 < names == survey.names)
        del tried
    return Results(scores, survey)


@_quiet_trainer()
def try_precision(frozen: Choices, run_pass: RunPass, world: World) -> tuple[bool, str | None]:
    """Every rank must call this. Return whether --feature_precision keeps the score, and why it stopped, if it did."""
    count, both = min(arithmetic.PICTURES, frozen["max_train_records"]), []
    for precision in (frozen["feature_precision"], "float32"):
        sample = {"max_train_records": count, "feature_precision": precision, "eval_flips": "none"}
        _, _, found, stopped_by = run_pass(frozen.settings | sample, ["train"], lambda *_: None)
        if stopped_by:
            return False, stopped_by
        both.append(pooled(found["train"].maps.astype(np.float32))[found["train"].readable(), 0])
    return world.on_root(lambda: arithmetic.keeps_score(frozen["feature_precision"], *both)), None


def _note(
    timings: list[tuple[float, float, float]],
    survey: Survey,
    deadline: float,
    done: int,
    timing: Timing,
    precision: str,
) -> str | None:
    timings.append(survey.in_float32(timing, precision))
    return DEADLINE if time.monotonic() > deadline else None


def _score(extractor: Extractor, tried: Pass, units: np.ndarray, count: int, names: int) -> float:
    """Return the mAP to expect of `count` pictures, with a prior from at most so many class `names`."""
    run, features = tried.start.run, tried.found["train"]
    spec, rows = dataclasses.replace(run.spec, prototypes=_PROTOTYPES), features.readable()
    if not len(rows):
        return 0
    arguments = pooled(features.maps)[rows], features.labels[rows], spec, run.settings.mask_thres, units[rows]
    score = plain = left_out_map(*arguments)
    said = f"{' and '.join(extractor.sources)} at {extractor.size} px: mAP {plain:.4f}"
    words = spec.class_names or (), tried.train.class_descriptions
    if names and (texts := class_texts(extractor.weights, *words, names, features.labels.frequencies())) is not None:
        with_names = left_out_map(*arguments, texts)
        score = backbones.expected_score(plain, with_names, len(rows), count)
        said += f", and {with_names:.4f} with the class names"
    log.info("  %s", said)
    return float(np.nan_to_num(score))
