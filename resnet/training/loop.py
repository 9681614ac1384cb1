"""The training loop. Every rank runs it, and takes the same branches at the same steps."""

import logging
from dataclasses import dataclass

from resnet.config.resolved import Limits
from resnet.training.callbacks import Callbacks
from resnet.training.control.bad_records import BadRecords
from resnet.training.control.checkpoint_saver import CheckpointSaver
from resnet.training.control.evaluator import Evaluator
from resnet.training.control.loader import Loader
from resnet.training.control.statistics_pass import StatisticsPass
from resnet.training.control.updater import Updater
from resnet.training.reporting.reporter import Reporter
from resnet.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    limits: Limits
    state: TrainState
    loader: Loader
    updater: Updater
    saver: CheckpointSaver
    statistics_pass: StatisticsPass
    evaluator: Evaluator
    bad_records: BadRecords
    reporter: Reporter
    callbacks: Callbacks

    def run(self) -> str | None:
        """Train to the last step and return None, or return why the run stopped. It saves either way."""
        if not self.limits.is_last(self.state.step):
            self._evaluate_if_due()
        while not self.limits.is_last(self.state.step):
            if self.state.has_stalled_for(self.limits.early_stopping):
                log.info(
                    "Ending early at step %d: mAP has not risen since step %d", self.state.step, self.state.best_step
                )
                self.saver.save_and_wait()
                return None
            batch = self.loader.next()
            if stop := batch.agreement.stop:
                log.info("Stopping at step %d: %s", self.state.step, stop.description)
                self.saver.save_and_wait()
                return stop.reason

            pauses = batch.agreement.is_save_due or self._pauses_after(self.state.step + 1)
            update = self.updater.update(batch, self._is_reported, may_go_on=not pauses)
            if not update.applied:
                continue
            self.callbacks.on_step(self.state.step, self.reporter.note_step(update, batch.input_seconds))
            if self.limits.is_last(self.state.step):
                break
            # Saving comes first, so that a failing evaluation costs no training.
            has_saved = self.saver.save_if_due(by_clock=batch.agreement.is_save_due)
            has_evaluated = self._evaluate_if_due()
            if has_saved or has_evaluated or self.callbacks.exist:
                self.loader.agree_again()

        self.saver.save_if_due(by_clock=False)
        stopped_by = self.statistics_pass.run()
        if not stopped_by:
            self._evaluate_if_due()
        self.saver.save_and_wait()
        return stopped_by or self.evaluator.interrupted_by

    def _is_reported(self, step: int) -> bool:
        return self.reporter.is_due(step) or self.callbacks.hear_steps

    def _pauses_after(self, step: int) -> bool:
        """Whether something then needs the weights, or may stop the run."""
        return self.saver.is_snapshot(step) or self.evaluator.is_time(step) or self.callbacks.exist

    def _evaluate_if_due(self) -> bool:
        if not self.evaluator.is_due():
            return False
        scores, unreadable = self.evaluator.evaluate()
        if scores:
            self.reporter.note_evaluation(scores, self.evaluator.digests)
            self.callbacks.on_evaluation(self.state.step, scores)
            self.saver.note_score(scores["mAP"])
        self.bad_records.count("val", unreadable)
        return True
