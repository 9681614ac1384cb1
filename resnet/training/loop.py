"""The training loop. Every rank runs it, and takes the same branches at the same steps."""

import itertools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from resnet.comm.watchdog import WAITING, Watchdog
from resnet.comm.world import SharedError, World
from resnet.errors import UserError
from resnet.inputs.pipeline import Batch
from resnet.objective.class_weights import presence
from resnet.records import Dataset
from resnet.training import control
from resnet.training.learner import Learner
from resnet.training.plan import Plan
from resnet.training.profiling import Profiler
from resnet.training.reporter import Reporter
from resnet.training.saving import Saver
from resnet.training.stopping import StopRequests
from resnet.training.stragglers import StragglerWatch
from resnet.training.validation import validate

log = logging.getLogger(__name__)
TRACING_SECONDS = 900  # the least time that the watchdog gives to work that builds a graph
SAVING_SECONDS = 120
_STOP_WORDS = {"signal": "a signal reached", "stop_file": "the STOP file was seen by", "time_limit": "time runs out on"}


@dataclass
class Loop:
    plan: Plan
    world: World
    learner: Learner
    batches: Iterator[Batch]
    datasets: Mapping[str, Dataset]  # "train", and "val" if there is one
    saver: Saver
    reporter: Reporter
    requests: StopRequests
    watchdog: Watchdog
    profiler: Profiler
    saved_at: tuple[int, int] | None  # position and evaluated step of the newest checkpoint
    scores: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._progress = self.learner.progress
        self._config = self.plan.config
        self._stragglers = StragglerWatch(self.world)
        self._network_to_evaluate = self.learner.network_to_evaluate()
        self._compute_seconds = 0.0
        self._input_error: Exception | None = None
        self._patience: float = TRACING_SECONDS

    def run(self) -> str | None:
        """Train to the last step and return None, or return why the run stopped. It saves either way."""
        self._evaluate_if_due()
        while not self._is_finished():
            began = time.perf_counter()
            batches = self._next_batches()
            input_seconds = time.perf_counter() - began
            agreement = self._agree(batches, input_seconds)
            if agreement.stop:
                reason, rank = agreement.stop
                log.info(
                    "Stopping at step %d: %s %s", self._progress.step, _STOP_WORDS[reason], self.world.describe(rank)
                )
                self._save_and_wait()
                return reason
            if self._update(batches, agreement.present, began, input_seconds):
                # Saving comes first, so that a failing evaluation costs no training.
                if self._is_multiple_of(self.plan.snapshot_every) or self._is_finished():
                    self._save()
                self._evaluate_if_due()
        self._save_and_wait()
        if self._is_evaluation_due():  # the last one was given up
            return next(filter(None, self.world.allgather(self.requests.reason())))
        return None

    def _is_finished(self) -> bool:
        return self.plan.last_step is not None and self._progress.step >= self.plan.last_step

    def _is_multiple_of(self, interval: int) -> bool:
        return interval > 0 and self._progress.step % interval == 0

    def _next_batches(self) -> list[Batch]:
        self.watchdog.enter("waiting for input", self._patience)
        try:
            return list(itertools.islice(self.batches, self.plan.passes))
        except (OSError, UserError) as error:  # raised once all ranks have saved
            self._input_error = error
            return []

    def _agree(self, batches: Sequence[Batch], input_seconds: float) -> control.Agreement:
        present = np.zeros(self.plan.spec.class_num, bool)
        for batch in batches:
            present |= presence(batch.labels, self._config.mask_thres)
        bad = self._unheard_of("train", {record: why for batch in batches for record, why in batch.bad.items()})
        has_news = bool(bad) or self.saver.has_failed or self._input_error is not None
        stop = self.requests.reason()
        self.watchdog.enter(WAITING, self._patience)
        agreement = control.agree(self.world, present, stop, has_news, (input_seconds, self._compute_seconds))
        self._stragglers.note(agreement.seconds)
        if agreement.has_news:
            self._hear_news(bad)
        return agreement

    def _hear_news(self, own_bad: Mapping[int, str]) -> None:
        if self.world.broadcast(self.saver.has_failed):
            self.saver.wait()
        if any(self.world.allgather(self._input_error is not None)):
            if self._progress.step:
                self._save_and_wait()
            if self._input_error:
                raise self._input_error
            self.world.barrier()  # until the rank that raised ends the job
        self._count_bad_records("train", {k: why for bad in self.world.allgather(own_bad) for k, why in bad.items()})

    def _update(self, batches: Sequence[Batch], present: np.ndarray, began: float, input_seconds: float) -> bool:
        progress = self._progress
        self.watchdog.enter("computing a step", self._patience)
        with self.profiler.step(progress.step + 1):
            outcome = self.learner.update(batches, present, with_penalty=self.reporter.is_due(progress.step + 1))
        seconds = time.perf_counter() - began
        self._compute_seconds = outcome.compute_seconds
        self.requests.note_step(seconds)
        if outcome.applied:
            self._patience = 0
            self.reporter.note_step(outcome.cost, outcome.penalty, outcome.rate, seconds, input_seconds)
            return True
        scale = f"; the loss scale is now {progress.loss_scale:g}" if self._config.precision == "float16" else ""
        log.info("Skipped a batch at step %d: the loss or a gradient is not finite%s", progress.step, scale)
        if progress.skipped_in_a_row >= self._config.max_skipped_steps:
            self.saver.wait()
            raise SharedError(
                f"the loss or a gradient was not finite in {progress.skipped_in_a_row} steps in a row after step "
                f"{progress.step}; none was applied or saved; lower --lr, or add --warmup or --clip_grad_norm"
            )
        return False

    def _is_evaluation_due(self) -> bool:
        step = self._progress.step
        is_time = self._is_multiple_of(self.plan.evaluate_every) if step else self._config.eval_at_start
        return "val" in self.datasets and self._progress.evaluated_step != step and (is_time or self._is_finished())

    def _evaluate_if_due(self) -> None:
        if not self._is_evaluation_due():
            return

        def should_stop() -> bool:
            self.watchdog.enter("evaluating", SAVING_SECONDS)
            return self.requests.reason() is not None

        self.watchdog.enter("evaluating", TRACING_SECONDS)
        scores, bad = validate(self._network_to_evaluate, self.datasets["val"], self._config, self.world, should_stop)
        if scores:
            self.scores = scores
            self._progress.evaluated_step = self._progress.step
            self.reporter.note_evaluation(scores)
        self._count_bad_records("val", self._unheard_of("val", bad))
        if scores and self._config.keep_top_k:
            self._save()

    def _unheard_of(self, split: str, bad: Mapping[int, str]) -> dict[int, str]:
        return {record: why for record, why in bad.items() if f"{split} {record}" not in self._progress.bad_records}

    def _count_bad_records(self, split: str, bad: Mapping[int, str]) -> None:
        known = self._progress.bad_records
        for record, why in sorted(bad.items()):
            known.append(f"{split} {record}")
            if self.world.is_root:
                log.warning(
                    "WARNING: skipping %s: %s (%d so far)", self.datasets[split].locate(record), why, len(known)
                )
        if bad and len(known) > self._config.max_bad_records:
            del known[-len(bad) :]  # so that the same command meets them again, and stops again
            self._save_and_wait()
            raise SharedError(
                f"{len(known) + len(bad)} records are unreadable, more than "
                f"--max_bad_records={self._config.max_bad_records}; step {self._progress.step} is saved; "
                "see `resnet data verify`, or raise the limit to go on"
            )

    def _save(self) -> None:
        progress = self._progress
        if self.saved_at == (progress.position, progress.evaluated_step):
            return
        self.watchdog.enter("saving" if self.world.is_root else WAITING, SAVING_SECONDS)
        score = self.scores.get("mAP") if progress.evaluated_step == progress.step else None
        self.saver.save(self.learner.snapshot(), progress, score)
        self.saved_at = (progress.position, progress.evaluated_step)
        self.requests.save_seconds = self.saver.last_seconds or self.requests.save_seconds

    def _save_and_wait(self) -> None:
        self._save()
        self.watchdog.enter("saving" if self.world.is_root else WAITING, SAVING_SECONDS)
        self.saver.wait()
