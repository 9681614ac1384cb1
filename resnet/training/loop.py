"""The training loop. Every rank runs it, and takes the same branches at the same steps."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from resnet.comm.watchdog import WAITING, Watchdog
from resnet.comm.world import SharedError, World
from resnet.config.resolved import ResolvedSettings
from resnet.config.shared import over_limit
from resnet.errors import UserError
from resnet.inputs.pipeline import Batch
from resnet.records import Dataset
from resnet.training.agreement import StepBatch, StragglerWatch, agree
from resnet.training.callbacks import Callbacks
from resnet.training.evaluator import Evaluator
from resnet.training.loss import present_classes
from resnet.training.precise_bn import recompute_statistics
from resnet.training.reporting.profiling import Profiler
from resnet.training.reporting.reporter import Reporter
from resnet.training.saver import CheckpointSaver
from resnet.training.stopping import TRACING_SECONDS, StopRequests
from resnet.training.trainer import PendingStep, StepResult, Trainer
from resnet.training.update.compile_cache import CompileCache
from resnet.training.update.dispatch import Job

log = logging.getLogger(__name__)


@dataclass
class Loop:
    trainer: Trainer
    loader: Iterator[Batch]
    evaluator: Evaluator
    saver: CheckpointSaver
    reporter: Reporter
    callbacks: Callbacks
    profiler: Profiler
    compile_cache: CompileCache | None
    datasets: Mapping[str, Dataset]
    world: World
    requests: StopRequests
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self.state, self.settings = self.trainer.state, self.trainer.settings
        self._next_batch: StepBatch | None = None  # It is loaded while a step runs.
        self._next_step: PendingStep | None = None  # It is started on that batch while a step runs.
        self._shapes: set[tuple[int, ...]] = set()  # A step is traced anew for each shape of images.
        self._least_timeout = TRACING_SECONDS
        self._compute_seconds = 0.0
        self._input_error: Exception | None = None
        self._stragglers = StragglerWatch(self.world)

    def run(self) -> str | None:
        """Train to the last step and return None, or return why the run stopped. It saves either way."""
        state, is_last = self.state, self.trainer.run.is_last
        if not is_last(state.step):
            self._evaluate_if_due()
        while not is_last(state.step):
            if state.has_stalled_for(self.settings.early_stopping):
                log.info("Ending early at step %d: mAP has not risen since step %d", state.step, state.best_step)
                self.saver.save_and_wait()
                return None
            began, batch = time.perf_counter(), self._take_batch()
            if batch.stop:
                log.info("Stopping at step %d: %s", state.step, batch.stop.description)
                self.saver.save_and_wait()
                return batch.stop.reason

            result, seconds = self._step(batch, began)
            if not result.applied:
                self._skip()
                continue
            self.callbacks.on_step(state.step, self.reporter.note_step(result, seconds, batch.input_seconds))
            if is_last(state.step):
                break
            # Saving comes first, so that a failing evaluation costs no training.
            has_saved = self.saver.save_if_due(by_clock=batch.is_save_due)
            has_evaluated = self._evaluate_if_due()
            if self._next_batch and (has_saved or has_evaluated or self.callbacks.exist):
                # A request to stop may have come during the pause.
                self._next_batch = self._agree(self._next_batch.micro_batches, self._next_batch.input_seconds)

        if state.step or not self.settings.cache_features:  # A solved head is scored in a moment, and saved after that.
            self.saver.save_if_due(by_clock=False)
        stopped_by = recompute_statistics(self.trainer, self._take_batch, self.world, self.watchdog)
        if not stopped_by:
            self._evaluate_if_due()
        self.saver.save_and_wait()
        return stopped_by or self.evaluator.interrupted_by

    def _step(self, batch: StepBatch, began: float) -> tuple[StepResult, float]:
        """Run one step, and return its result and its seconds. The next step is prepared while this one runs."""
        trainer, number = self.trainer, self.state.step + 1
        is_new = batch.shape not in self._shapes
        if has_grown := is_new and bool(self._shapes):
            log.info("From step %d the images have %dx%d px", number, batch.shape[2], batch.shape[1])
            self._least_timeout = TRACING_SECONDS
        self._shapes.add(batch.shape)

        self._enter("computing a step")
        with contextlib.ExitStack() as stack:
            if is_new and self.compile_cache:
                stack.enter_context(self.compile_cache.compiling_once(lambda: trainer.compile(batch.micro_batches)))
            stack.enter_context(self.profiler.step(number))
            pending, self._next_step = self._next_step or self._start(batch, number), None
            if trainer.runs_in_background:
                # Taking a batch sets the input threads to work. On a CPU they should fill the wait for other ranks.
                if trainer.allreduce.calls_on_computed(trainer.ranks):
                    pending.job.leaves_cores_free.wait()
                following = self._next_batch = self._load(pending.job)
                if not is_new and not self._pauses_between(batch, following, number):
                    self._next_step = self._start(following, number + 1, after=pending)
            self._enter("computing a step")
            result = trainer.finish(pending)

        seconds, self._compute_seconds = time.perf_counter() - began, result.compute_seconds
        if not has_grown:
            self.requests.note_step(seconds)
        if result.applied:
            self._least_timeout = 0
        return result, seconds

    def _start(self, batch: StepBatch, number: int, after: PendingStep | None = None) -> PendingStep:
        is_reported = self.reporter.is_due(number) or self.callbacks.hear_steps
        return self.trainer.start(batch.micro_batches, batch.present, is_reported, after)

    def _pauses_between(self, batch: StepBatch, following: StepBatch, number: int) -> bool:
        """Return whether the step after this one must wait for it, so that it cannot be started ahead."""
        needs_weights = batch.is_save_due or self.saver.is_snapshot(number) or self.evaluator.is_time(number)
        may_stop = bool(following.stop) or following.has_errors or self.callbacks.exist
        return needs_weights or may_stop or following.shape != batch.shape or self.profiler.is_near(number)

    def _skip(self) -> None:
        """Go on after a step that was not finite, unless the run has diverged."""
        if self._next_step:  # It counted on this step, so the device skips it too, and its batch starts again.
            self._next_step.job.result()
            self._next_step = None
        state = self.state
        scale = f"; the loss scale is now {state.loss_scale:g}" if self.trainer.scales_loss else ""
        log.info("Skipped a batch at step %d: the loss or a gradient is not finite%s", state.step, scale)
        if state.skipped_in_a_row >= self.settings.max_skipped_steps:
            self.saver.wait()
            raise SharedError(
                f"the loss or a gradient was not finite in {state.skipped_in_a_row} steps in a row after step "
                f"{state.step}; none was applied or saved; lower --lr, or add --warmup or --clip_grad_norm"
            )

    def _evaluate_if_due(self) -> bool:
        state = self.state
        if state.evaluated_step == state.step or not self.evaluator.is_time(state.step):
            return False
        scores, unreadable = self.evaluator.evaluate()
        self.count_bad_records("val", unreadable)  # This comes first, since a score that misses too many is void.
        if scores:
            state.count_evaluation(scores["mAP"])
            self.reporter.note_evaluation(scores, self.evaluator.digests)
            self.callbacks.on_evaluation(state.step, scores)
            self.saver.note_score(scores["mAP"])
        return True

    def _take_batch(self) -> StepBatch:
        batch, self._next_batch = self._next_batch or self._load(), None
        self._stragglers.note(batch.seconds_by_rank)
        if batch.has_errors:
            self._handle_errors(batch)
        return batch

    def _load(self, running: Job[Any] | None = None) -> StepBatch:
        """Take a step's micro-batches from the loader. While a job is `running`, waiting for them costs nothing."""
        began, micro_batches = time.perf_counter(), []
        self._enter("waiting for input")
        try:
            micro_batches = list(itertools.islice(self.loader, self.trainer.run.batch.accumulation_steps))
        except (OSError, UserError) as error:  # It is raised once all ranks have saved.
            self._input_error = error
        idle_since = max(began, running.ended_at) if running else began
        return self._agree(micro_batches, max(0, time.perf_counter() - idle_since))

    def _agree(self, micro_batches: Sequence[Batch], input_seconds: float) -> StepBatch:
        present = np.zeros(self.trainer.network.spec.class_num, bool)
        for batch in micro_batches:
            present |= present_classes(batch.labels, self.settings.mask_thres)
        has_errors = bool(self._unreadable(micro_batches) or self.saver.has_failed or self._input_error)
        stop = self.requests.reason() or ("callback" if self.callbacks.want_stop else None)
        seconds = input_seconds, self._compute_seconds
        self._enter(WAITING)
        return agree(self.world, micro_batches, present, stop, has_errors, self.saver.is_due_by_clock(), seconds)

    def _handle_errors(self, batch: StepBatch) -> None:
        """Some rank has a failed save, a failed read or an unreadable record, and all ranks now learn which."""
        if self.world.broadcast(self.saver.has_failed):
            self.saver.wait()
        if any(self.world.allgather(self._input_error is not None)):
            if self.state.step:
                self.saver.save_and_wait()
            if self._input_error:
                raise self._input_error
            self.world.barrier()  # The rank that raised ends the job.
        everyones = self.world.allgather(self._unreadable(batch.micro_batches))
        self.count_bad_records("train", {record: why for own in everyones for record, why in own.items()})

    def _unreadable(self, micro_batches: Sequence[Batch]) -> dict[int, str]:
        return self.state.uncounted("train", {k: why for batch in micro_batches for k, why in batch.bad.items()})

    def count_bad_records(self, split: str, records: Mapping[int, str]) -> None:
        """Name each unreadable record of all ranks once, and stop the run when there are too many."""
        counted, new, dataset = self.state.bad_records, self.state.uncounted(split, records), self.datasets[split]
        for record, why in sorted(new.items()):
            counted.append(f"{split} {record}")
            if self.world.is_root:
                log.warning("WARNING: skipping %s: %s (%d so far)", dataset.locate(record), why, len(counted))
        if new and (problem := _too_many(counted, split, len(dataset), self.settings)):
            del counted[-len(new) :]  # The same command then meets them again, and stops again.
            self.saver.save_and_wait()
            raise SharedError(f"{problem}; step {self.state.step} is saved, and `resnet data verify` lists the records")

    def _enter(self, activity: str) -> None:
        self.watchdog.enter(activity, self._least_timeout)


def _too_many(counted: Sequence[str], split: str, total: int, settings: ResolvedSettings) -> str | None:
    if len(counted) > (limit := settings.max_bad_records):
        return f"{len(counted)} records are unreadable, more than --max_bad_records={limit}: mend them, or raise it"
    own = sum(name.startswith(split) for name in counted)
    excess = over_limit(own, total, settings.max_rejects)
    return excess and f"{own} of the {total} records in {split} are unreadable; {excess}"
