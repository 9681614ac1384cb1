"""Show and record a run as it goes, with a bar on a terminal or plain lines in a log."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from resnet.checkpoints.history import SCORED_SINCE
from resnet.config.resolved import Run
from resnet.training.reporting import RunLogger, profiling
from resnet.training.state import TrainState
from resnet.training.trainer import StepResult

log = logging.getLogger(__name__)
_FIRST_LINES = (2, 5, 10, 20, 50)  # A line is shown so many steps after the start.
_LONGEST_SILENCE = 300  # This counts seconds.


class Reporter:
    """On other ranks than 0 there is no logger, and it shows nothing."""

    def __init__(self, run: Run, state: TrainState, ranks: int, logger: RunLogger | None, resumed: bool) -> None:
        self._settings, self._state, self._ranks, self._logger = run.settings, state, ranks, logger
        self._global_batch_size, self._record_count = run.batch.global_batch_size, run.data.count
        self._scales_loss = run.settings.precision == "float16"
        self._last_step = None if run.settings.max_iter < 0 else run.settings.max_iter
        self._first_step = state.step + 1
        self._resumed_from = state.step if resumed else None
        self._steps, self._seconds, self._input_seconds = 0, 0.0, 0.0
        self._costs, self._cost_sum = 0, 0.0  # These count from the last line of metrics.
        self._shown_at = time.monotonic()
        self._closing = contextlib.ExitStack()
        self._bar = None
        if logger and sys.stderr.isatty():
            self._bar = self._closing.enter_context(tqdm(total=self._last_step, initial=state.step, unit="step"))
            self._closing.enter_context(logging_redirect_tqdm([logging.getLogger("resnet")]))

    def is_due(self, step: int) -> bool:
        return self._logger is not None and (step % self._settings.log_interval == 0 or step == self._last_step)

    def note_step(self, update: StepResult, seconds: float, input_seconds: float) -> dict[str, float]:
        """Return the step's metrics, whether they are logged or not."""
        step = self._state.step
        self._steps += 1
        self._seconds += seconds
        self._input_seconds += input_seconds
        self._costs, self._cost_sum = self._costs + 1, self._cost_sum + update.plain_cost
        metrics = self._metrics(update)
        if self._bar is not None:
            speed = metrics["images_per_second"]
            self._bar.set_postfix_str(f"mean loss {metrics['mean_loss']:.4g}, {speed:.1f} images/s", refresh=False)
            self._bar.update()
        if self.is_due(step):
            self._record_step(metrics)
            self._costs, self._cost_sum = 0, 0.0
        is_early, silence = step - self._first_step + 1 in _FIRST_LINES, time.monotonic() - self._shown_at
        if self._bar is None and self._logger and (self.is_due(step) or is_early or silence > _LONGEST_SILENCE):
            self._show_step(metrics)
        elif step == self._first_step and self._bar is None:
            log.info("Step %d is done", step)
        if self.is_due(step) or step == self._first_step:  # The first step includes tracing.
            self._steps, self._seconds, self._input_seconds = 0, 0.0, 0.0
        return metrics

    def note_evaluation(self, scores: Mapping[str, float], digests: Mapping[str, str]) -> None:
        if self._logger:
            since = {SCORED_SINCE: self._state.scored_since} if self._state.scored_since else {}
            self._logger.record(
                self._state.step, {f"val/{name}": value for name, value in scores.items()} | since, **digests
            )
            shown = ", ".join(
                f"{name} {scores[name]:.4f}" for name in ("mAP", "loss", "top1", "top5") if name in scores
            )
            state = self._state
            best = "the best so far" if state.best_step == state.step else f"the best is step {state.best_step}"
            log.info("step %d  validation on %d images: %s; %s", state.step, scores["images"], shown, best)

    def close(self) -> None:
        self._closing.close()

    def _metrics(self, update: StepResult) -> dict[str, float]:
        state = self._state
        return {
            "loss": update.cost + update.penalty,
            "cost": update.cost,
            "mean_loss": self._cost_sum / self._costs,
            "lr": update.lr,
            "images_per_second": self._steps * self._global_batch_size / self._seconds,
            "world_size": self._ranks,
            "epoch": state.position / self._record_count,
            "input_wait": self._input_seconds / self._seconds,
            "gradient_norm": state.gradient_norm,
            "skipped_steps": state.skipped,
            "bad_records": len(state.bad_records),
            **({"loss_scale": state.loss_scale} if self._scales_loss else {}),
        }

    def _record_step(self, metrics: Mapping[str, float]) -> None:
        assert self._logger is not None
        step, line = self._state.step, dict(metrics)
        if self._resumed_from is not None:
            line["resumed_from"], self._resumed_from = self._resumed_from, None
        self._logger.record(step, line | (profiling.system_use() if self._settings.log_system else {}))

    def _show_step(self, line: Mapping[str, float]) -> None:
        step, last, self._shown_at = self._state.step, self._last_step, time.monotonic()
        left = last and datetime.timedelta(seconds=round((last - step) * self._seconds / self._steps))
        log.info(
            "step %d%s  epoch %.2f  mean loss %.4f  lr %.3g  %.1f images/s  input wait %.0f%%%s",
            *(step, f"/{last}" if last else "", line["epoch"], line["mean_loss"], line["lr"]),
            *(line["images_per_second"], 100 * line["input_wait"], f"  {left} left" if last else ""),
        )
