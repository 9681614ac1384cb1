"""Validation during training gives the scores of `resnet evaluate`, and the loss."""

from dataclasses import dataclass, field

import numpy as np

from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.evaluation.cache.features import Features
from resnet.evaluation.run import evaluate
from resnet.inputs.pipeline import Batch
from resnet.records import Dataset
from resnet.training.loss import batch_loss
from resnet.training.state import is_multiple
from resnet.training.stopping import SLOW_SECONDS, TRACING_SECONDS, StopRequests
from resnet.training.trainer import Trainer

_LEAST_BATCH = 16


@dataclass
class Evaluator:
    trainer: Trainer
    dataset: Dataset | None
    world: World
    requests: StopRequests
    watchdog: Watchdog
    features: Features | None = None
    scores: dict[str, float] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # They identify the pictures and labels that were scored.
    interrupted_by: str | None = None  # This says why the latest evaluation was given up.

    def __post_init__(self) -> None:
        self._network = self.trainer.network_to_evaluate()

    def is_time(self, step: int) -> bool:
        settings = self.trainer.settings
        is_wanted = is_multiple(step, settings.test_interval) if step else settings.eval_at_start
        return self.dataset is not None and (is_wanted or self.trainer.run.is_last(step))

    def evaluate(self) -> tuple[dict[str, float] | None, dict[int, str]]:
        """Score on all ranks. Return the scores, or None if a rank gave up to stop, and the unreadable records.

        The loss gives every class a weight of 1 and has no weight decay, so it is comparable over a whole run.
        """
        assert self.dataset is not None
        run, total_loss, stop = self.trainer.run, np.zeros(1), None

        def on_batch(logits: np.ndarray, batch: Batch) -> bool:
            nonlocal stop
            if len(logits):
                total_loss[0] += float(batch_loss(run, logits, batch.labels)) * len(logits)
            self.watchdog.enter("evaluating", SLOW_SECONDS)
            stop = self.requests.reason()
            return stop is not None

        self.watchdog.enter("evaluating", TRACING_SECONDS)
        reading = max(run.batch.batch_size, _LEAST_BATCH), run.settings.mask_thres, run.inputs.num_preprocess_threads
        with self.trainer.using_measured_statistics():
            network = self._network.for_inference()
            result = evaluate(network, self.dataset, self.world, *reading, on_batch, self.features, None, self.digests)
        self.interrupted_by = next(filter(None, self.world.allgather(stop)), None)
        if self.interrupted_by:
            return None, result.bad
        summary, self.digests = result.scores.summary, result.scores.digests
        self.scores = {**summary, "loss": float(self.world.sum(total_loss)[0]) / max(summary["images"], 1)}
        return self.scores, result.bad
