"""One run of the trainer, held to a deadline."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from resnet.comm.world import World
from resnet.config.train import TrainConfig
from resnet.fit.choices import Choices
from resnet.fit.rules import LEAST_RECORDS
from resnet.training.control.stopping import margin_of
from resnet.training.run import TrainResult, train

log = logging.getLogger(__name__)
_STEPS_TO_SETTLE, _STEPS_TO_MEASURE = 2, 8


def elapsed() -> float:
    """Seconds since this process began, from which the budget counts as --time_limit does."""
    return time.time() - psutil.Process().create_time()


class Pace:
    """A callback that stops a run which would end late, so that its schedule can be shortened and still end low."""

    def __init__(self, steps: int, deadline: float) -> None:
        self.steps, self._deadline = steps, deadline
        self._seen = 0
        self._began = 0.0

    def on_step(self, step: int, metrics: Mapping[str, float]) -> bool:
        self._seen += 1
        if self._seen <= _STEPS_TO_SETTLE:
            self._began = elapsed()
        if self._seen < _STEPS_TO_SETTLE + _STEPS_TO_MEASURE:
            return False
        pace = (elapsed() - self._began) / (self._seen - _STEPS_TO_SETTLE)
        left = (self._deadline - elapsed()) / pace
        if step + max(left, 1) >= self.steps:
            return False
        self.steps = step + max(1, int(0.85 * left))  # going on takes time too
        return True


def run_stage(choices: Choices, folder: Path, deadline: float, grace: float, world: World) -> TrainResult:
    """Collective. It changes `choices` where that is the way to have a model in time.

    Features and steps end by `deadline`, and the evaluation may take `grace` seconds more.
    """
    own_limit = choices.given.get("time_limit") or math.inf
    limit = max(deadline + grace + margin_of(deadline + grace), 1)
    while True:
        is_paced = "max_iter" not in choices.given and choices["max_iter"] != 0
        pace, time_limit = Pace(choices["max_iter"], deadline), min(limit, own_limit)
        settings = {"time_limit": time_limit if time_limit < math.inf else None, "model_dir": str(folder)}
        result = train(TrainConfig(**choices.settings | settings), [pace] if is_paced else [])
        is_late = result.stopped_by == "time_limit" and limit < own_limit
        if result.stopped_by == "callback":
            choices.choose("what fits in the time at the pace of the steps", max_iter=world.broadcast(pace.steps))
            log.info("The steps are slower than planned, so the run goes on only to step %d", choices["max_iter"])
        elif is_late and result.cached and not result.checkpoint and _keep_to(result.cached, choices):
            log.info("The machine is slower than it was, so the run goes on with the features that it has")
            limit = math.inf
        elif is_late and result.checkpoint and result.step == choices["max_iter"]:  # only the score is missing
            limit = math.inf
        else:
            return result
        world.on_root(lambda: choices.save(folder))


def _keep_to(cached: Mapping[str, int], choices: Choices) -> bool:
    if "max_train_records" in choices.given:
        return False
    reason = "all that there was time for"
    for split in ("train", "val"):
        flag = f"max_{split}_records"
        choices.choose(reason, **{flag: min(choices[flag], max(cached.get(split, 0), LEAST_RECORDS))})
    if choices.settings.get("prototypes", 0) > choices["max_train_records"]:
        choices.choose(reason, prototypes=choices["max_train_records"])
    return True
