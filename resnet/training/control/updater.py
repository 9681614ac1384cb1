"""Run one update: overlap it with loading the next batch, time it, and give up on a run that has diverged."""

import logging
import time
from dataclasses import dataclass, field, replace

from resnet.comm.world import SharedError
from resnet.training.control.activities import Activities
from resnet.training.control.checkpoint_saver import CheckpointSaver
from resnet.training.control.loader import Loader, StepBatch
from resnet.training.control.stopping import StopRequests
from resnet.training.reporting.profiling import Profiler
from resnet.training.update.background import Background
from resnet.training.update.learner import Learner, UpdateResult

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Updater:
    learner: Learner
    max_skipped_steps: int
    loader: Loader
    saver: CheckpointSaver
    requests: StopRequests
    activities: Activities
    profiler: Profiler
    _background: Background = field(default_factory=Background)
    _shapes: set[tuple[int, ...]] = field(default_factory=set)  # of the images so far

    def update(self, batch: StepBatch, with_penalty: bool) -> UpdateResult:
        """Collective."""
        number = self.learner.state.step + 1
        shape = tuple(batch.micro_batches[0].images.shape)
        has_grown = bool(self._shapes) and shape not in self._shapes
        self._shapes.add(shape)
        if has_grown:
            log.info("From step %d the images have %dx%d px", number, shape[2], shape[1])
            self.activities.is_first_step = True  # the step is traced again

        def compute() -> UpdateResult:
            with self.profiler.step(number):
                return self.learner.update(batch.micro_batches, batch.agreement.present, with_penalty)

        finish = compute
        if self.learner.can_run_in_background:
            self.activities.computing()
            # Taking a batch sets the input threads to work. On a CPU they should fill the wait for other ranks.
            finish = self._background.start(compute, until=self.learner.step.cpu_is_free)
            self.loader.prefetch(self._background)
        self.activities.computing()
        result = finish()
        seconds = time.perf_counter() - self.loader.asked_at
        self.loader.compute_seconds = result.compute_seconds
        if not has_grown:
            self.requests.note_step(seconds)
        if result.applied:
            self.activities.is_first_step = False
        else:
            self._note_skip()
        return replace(result, seconds=seconds)

    def _note_skip(self) -> None:
        state = self.learner.state
        scale = f"; the loss scale is now {state.loss_scale:g}" if self.learner.scales_loss else ""
        log.info("Skipped a batch at step %d: the loss or a gradient is not finite%s", state.step, scale)
        if state.skipped_in_a_row >= self.max_skipped_steps:
            self.saver.writer.wait()
            raise SharedError(
                f"the loss or a gradient was not finite in {state.skipped_in_a_row} steps in a row after step "
                f"{state.step}; none was applied or saved; lower --lr, or add --warmup or --clip_grad_norm"
            )
