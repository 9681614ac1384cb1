"""Hold the features and the steps to the budget by their real rate, of which the survey is only a first guess."""

import ctypes
import gc
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from resnet.clock import elapsed
from resnet.comm.world import World
from resnet.config.train import TrainConfig
from resnet.fitting import rules
from resnet.fitting.choices import Choices
from resnet.fitting.survey import Extractor, Survey
from resnet.training.run import train
from resnet.training.stopping import margin_of

log = logging.getLogger(__name__)
REVISE, DEADLINE = "revise", "deadline"
_BATCHES_TO_SETTLE = 2  # The first batches trace and compile.
_LEAST_SECONDS = 10  # Features and steps each get this long, however little of the budget is left.


def _window(budget: float) -> float:
    """Return the seconds over which a rate is taken."""
    return min(max(budget / 30, 2), 60)


@dataclass
class FeaturePace:
    """It keeps the survey at the features' real rate, and stops them for a better extractor or for the deadline."""

    choices: Choices
    given: Mapping[str, Any]
    survey: Survey
    extractors: list[Extractor]
    time_host: Callable[[Survey], Survey]
    is_trial_due: Callable[[], bool] = lambda: False
    cached: dict[Extractor, int] = field(default_factory=dict)
    _timings: list[tuple[float, float, float]] = field(default_factory=list)  # They are of the present extractor.
    _checked: int = 0  # The survey has seen so many of them.
    _batches: int = 0
    _seconds: float = 0

    def best(self) -> Extractor:
        seconds = self.survey.budget - elapsed()
        return rules.best_extractor(self.extractors, self.cached, self.choices, self.given, self.survey, seconds)

    def after_batch(self, done: int, timing: tuple[float, float, float], precision: str = "float32") -> str | None:
        """`timing` has a rank's pictures, the seconds that it waited for them, and all seconds."""
        extractor, (pictures, _, seconds) = Extractor.of(self.choices), timing
        self.cached[extractor], self._batches, self._seconds = done, self._batches + 1, self._seconds + seconds
        pictures, timing = pictures * self.survey.ranks, self.survey.in_float32(timing, precision)
        if self._batches > _BATCHES_TO_SETTLE or timing[2] < pictures * self.survey.pass_seconds(extractor):
            self._timings.append(timing)
        recent = np.sum(self._timings[self._checked :] or [(0, 0, 0)], axis=0)
        if recent[2] < _window(self.survey.budget) and not (recent[0] and self._is_late(done, pictures)):
            return None
        self.survey, self._checked = self.time_host(self.survey.with_timing(extractor, *recent)), len(self._timings)
        if self.best() != extractor or self.is_trial_due():
            return REVISE
        return DEADLINE if self._is_late(done, pictures) else None

    def end_pass(self, done: int, is_complete: bool) -> None:
        """A load in the last moments of a whole pass says little of the time to come, so the better rate counts."""
        extractor = Extractor.of(self.choices)
        self.cached[extractor] = done
        if is_complete and self._timings:
            whole = self.survey.with_timing(extractor, *np.sum(self._timings, axis=0))
            is_better = not self._checked or whole.pass_seconds(extractor) < self.survey.pass_seconds(extractor)
            self.survey = self.time_host(whole if is_better else self.survey)
        self._timings, self._checked, self._batches = [], 0, 0

    def _is_late(self, done: int, pictures: float) -> bool:
        """Return whether there is no time for so many more."""
        extractor, seconds = Extractor.of(self.choices), self.survey.budget - elapsed()
        reach = rules.pictures_in_time(extractor, done, self.choices, self.given, self.survey, seconds)
        return self._seconds >= _LEAST_SECONDS and reach < done + pictures


@dataclass(frozen=True)
class Stage:
    choices: Choices
    closing_seconds: float  # This time follows the last step, besides the scoring.
    scoring_seconds: float = 0  # This is the survey's estimate.
    scoring_steps: float = 0  # This is the same time as a number of steps.
    is_optional: bool = False


class StepPace:
    """A callback that stops a run which would end late, so that its schedule can be shortened and still end low."""

    def __init__(self, stage: Stage, budget: float) -> None:
        self.steps, self.scoring_seconds = stage.choices["max_iter"], stage.scoring_seconds
        self._stage, self._budget = stage, budget
        self._began, self._starting_seconds = elapsed(), 0.0
        self._seen = 0
        self._times: deque[float] = deque()

    def on_step(self, step: int, metrics: Mapping[str, float]) -> bool:
        self._seen, now, times, window = self._seen + 1, elapsed(), self._times, _window(self._budget)
        if self._seen <= _BATCHES_TO_SETTLE:
            self._starting_seconds, self._times = now - self._began, deque([now])
            return False
        times.append(now)
        while now - times[1] >= window:
            times.popleft()
        pace = (now - times[0]) / (len(times) - 1)
        self.scoring_seconds = self._stage.scoring_steps * pace
        left = self._budget - self._stage.closing_seconds - self.scoring_seconds - now
        if step >= self.steps or (self.steps - step) * pace <= left or now - times[0] < window:
            return False
        # In the first half of the time a load may yet pass. And a new schedule must be worth compiling again.
        if left > now - self._began or pace < left < 2 * self._starting_seconds:
            return False
        self.steps = step + max(int(0.85 * (left - self._starting_seconds) / pace), 0)
        return True


def _release_memory() -> None:
    """The last stage's networks lie in reference cycles, and glibc keeps what is freed unless it is asked."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def run_stage(stage: Stage, folder: Path, budget: float, world: World) -> str | None:
    """Every rank must call this. It shortens the schedule to end in time, and returns why it stopped early."""
    choices, closing = stage.choices, stage.closing_seconds
    is_paced = "max_iter" not in choices.given and choices["max_iter"] != 0
    reserve = closing if is_paced else closing + stage.scoring_seconds
    budget = max(budget, world.broadcast(elapsed()) + reserve + _LEAST_SECONDS)
    own_limit = choices.given.get("time_limit") or math.inf
    # The pace ends a run's steps in time. The limit is for a length that the user gave, or a score that can wait.
    has_limit = stage.is_optional if is_paced else choices["max_iter"] != 0
    limit = budget - 2 / 3 * reserve + margin_of(budget) if has_limit else math.inf
    while True:
        pace, time_limit = StepPace(stage, budget), min(limit, own_limit)
        settings = {"time_limit": time_limit if time_limit < math.inf else None, "model_dir": str(folder)}
        _release_memory()
        result = train(TrainConfig(**choices.settings | settings), [pace] if is_paced else [])
        _release_memory()
        is_late = result.stopped_by == "time_limit" and limit < own_limit and result.checkpoint is not None
        if result.stopped_by != "callback" and not (is_late and (is_paced or result.step == choices["max_iter"])):
            return result.stopped_by
        scored_at = elapsed() + pace.scoring_seconds + closing / 2
        steps, is_too_late = world.broadcast(
            (result.step if is_late else max(pace.steps, result.step), scored_at > budget)
        )
        if is_too_late and stage.is_optional:
            return DEADLINE
        if steps == result.step:  # Only the score is missing.
            limit = math.inf
        if steps != choices["max_iter"]:
            choices.choose("what fits in the time at the pace of the steps", max_iter=steps)
            choices.choose("a short run", warmup=rules.warmup_for(steps))
            log.info("The steps are slower than planned, so the run goes only to step %d", steps)
            world.on_root(lambda: choices.save(folder))
