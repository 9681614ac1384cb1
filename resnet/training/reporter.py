"""What rank 0 shows and records as a run goes: a bar on a terminal, plain lines in a log."""

import contextlib
import datetime
import logging
import sys
from collections.abc import Mapping

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from resnet.training import system_use
from resnet.training.journal import Journal
from resnet.training.plan import Plan
from resnet.training.progress import Progress

log = logging.getLogger(__name__)


class Reporter:
    """On other ranks than 0 there is no journal, and it does nothing."""

    def __init__(self, plan: Plan, progress: Progress, ranks: int, journal: Journal | None, resumed: bool) -> None:
        self._plan = plan
        self._progress = progress
        self._ranks = ranks
        self._journal = journal
        self._first_step = progress.step + 1
        self._resumed_from = progress.step if resumed else None
        self._steps, self._seconds, self._input_seconds = 0, 0.0, 0.0
        self._closing = contextlib.ExitStack()
        self._bar = None
        if journal and sys.stderr.isatty():
            self._bar = self._closing.enter_context(tqdm(total=plan.last_step, initial=progress.step, unit="step"))
            self._closing.enter_context(logging_redirect_tqdm([logging.getLogger("resnet")]))

    def is_due(self, step: int) -> bool:
        return self._journal is not None and (
            step % self._plan.config.log_interval == 0 or step == self._plan.last_step
        )

    def note_step(self, cost: float, penalty: float, rate: float, seconds: float, input_seconds: float) -> None:
        step = self._progress.step
        self._steps += 1
        self._seconds += seconds
        self._input_seconds += input_seconds
        speed = self._steps * self._plan.global_batch / self._seconds
        if self._bar is not None:
            self._bar.set_postfix_str(f"cost {cost:.4g}, {speed:.1f} images/s", refresh=False)
            self._bar.update()
        if self.is_due(step):
            self._record_step(cost, penalty, rate, speed)
        elif step == self._first_step and self._bar is None:
            log.info("Step %d is done; a line follows every %d steps", step, self._plan.config.log_interval)
        if self.is_due(step) or step == self._first_step:  # the first step includes tracing
            self._steps, self._seconds, self._input_seconds = 0, 0.0, 0.0

    def note_evaluation(self, scores: Mapping[str, float]) -> None:
        if self._journal:
            self._journal.record(self._progress.step, {f"val/{name}": value for name, value in scores.items()})
            shown = ", ".join(
                f"{name} {scores[name]:.4f}" for name in ("mAP", "loss", "top1", "top5") if name in scores
            )
            log.info("step %d  validation on %d images: %s", self._progress.step, scores["images"], shown)

    def close(self) -> None:
        self._closing.close()

    def _record_step(self, cost: float, penalty: float, rate: float, speed: float) -> None:
        assert self._journal is not None
        progress, last = self._progress, self._plan.last_step
        values = {
            "loss": cost + penalty,
            "cost": cost,
            "lr": rate,
            "images_per_second": speed,
            "world_size": self._ranks,
            "epoch": progress.position / self._plan.data.count,
            "input_wait": self._input_seconds / self._seconds,
            "gradient_norm": progress.gradient_norm,
            "skipped_steps": progress.skipped,
            "bad_records": len(progress.bad_records),
        }
        if self._plan.config.precision == "float16":
            values["loss_scale"] = progress.loss_scale
        if self._resumed_from is not None:
            values["resumed_from"], self._resumed_from = self._resumed_from, None
        self._journal.record(progress.step, values | (system_use.measure() if self._plan.config.log_system else {}))
        if self._bar is None:
            left = last and datetime.timedelta(seconds=round((last - progress.step) * self._seconds / self._steps))
            log.info(
                "step %d%s  epoch %.2f  loss %.4f  lr %.3g  %.1f images/s  input wait %.0f%%%s",
                *(progress.step, f"/{last}" if last else "", values["epoch"], values["loss"], rate, speed),
                *(100 * values["input_wait"], f"  {left} left" if last else ""),
            )
