"""Evaluation during training: the scores of `resnet evaluate`, with the loss added."""

from collections.abc import Callable

import numpy as np

from resnet.comm.world import World
from resnet.config.train import TrainConfig
from resnet.evaluation.run import evaluate
from resnet.inputs.pipeline import Batch
from resnet.model.network import Network
from resnet.objective.losses import batch_loss
from resnet.records import Dataset

_LEAST_BATCH = 16


def validate(
    network: Network, dataset: Dataset, config: TrainConfig, world: World, should_stop: Callable[[], bool]
) -> tuple[dict[str, float] | None, dict[int, str]]:
    """Collective. Returns the scores, or None if any rank gave up to stop, and the unreadable records.

    The loss gives every class a weight of 1 and has no weight decay, so it is comparable over a whole run.
    """
    totals = np.zeros(2)  # the loss, and ranks that gave up

    def on_batch(logits: np.ndarray, batch: Batch) -> bool:
        if len(logits):
            totals[0] += float(batch_loss(config, logits, batch.labels)) * len(logits)
        totals[1] = should_stop()
        return bool(totals[1])

    batch_size = max(config.batch_size, _LEAST_BATCH)
    result = evaluate(network, dataset, world, batch_size, config.mask_thres, config.num_preprocess_threads, on_batch)
    loss, gave_up = world.sum(totals)
    summary = result.scores.summary
    return None if gave_up else {**summary, "loss": float(loss) / max(summary["images"], 1)}, result.bad
