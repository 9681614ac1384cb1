"""Measure batch norm's statistics with a run's final weights. The moving ones lag behind weights that change fast."""

import logging
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from resnet.comm.buckets import flatten, unflatten
from resnet.comm.collectives import connect
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.inputs.augmentation import apply_batched
from resnet.model.layers import BatchStatistics
from resnet.training.agreement import StepBatch
from resnet.training.stopping import SLOW_SECONDS, TRACING_SECONDS
from resnet.training.trainer import Trainer
from resnet.training.update.parameters import moving_statistics

log = logging.getLogger(__name__)


def recompute_statistics(
    trainer: Trainer, take_batch: Callable[[], StepBatch], world: World, watchdog: Watchdog
) -> str | None:
    """Set `trainer.measured` on all ranks, or return why the run stops first.

    It takes the batches that follow the last step. The position stays, so a longer run still trains on them.
    """
    run, state, network = trainer.run, trainer.state, trainer.network_to_evaluate()
    shapes = {name: network.packing.shapes[name] for name in moving_statistics(run)}
    if not run.recompute_bn or not shapes or trainer.measured:
        return None
    sync_bn_ranks = connect(world, "mpi4py") if run.settings.sync_bn and world.size > 1 else None
    total = np.zeros(sum(size for (size,) in shapes.values()))
    for number in range(run.recompute_bn):
        batch = take_batch()
        if batch.stop and batch.stop.reason != "callback":  # A callback asks only for training to end, which it has.
            log.info("Stopping at step %d: %s", state.step, batch.stop.description)
            return batch.stop.reason
        for micro_batch in batch.micro_batches:
            watchdog.enter("evaluating", SLOW_SECONDS if number else TRACING_SECONDS)
            # This runs eagerly, since so few passes would not repay tracing.
            statistics = BatchStatistics(sync_bn_ranks)
            pixels = apply_batched(run.inputs.batched, micro_batch.images, micro_batch.draws)
            network.apply(network.normalise(pixels), statistics)
            total += flatten(statistics.values, shapes).numpy()
    means = world.sum(total) / (run.recompute_bn * run.batch.accumulation_steps * world.size)
    if not np.isfinite(means).all():
        log.warning("WARNING: batch norm's new statistics are not finite, so the model keeps its moving ones")
        return None
    trainer.measured = {name: each.numpy() for name, each in unflatten(tf.constant(means, tf.float32), shapes).items()}
    state.evaluated_step = min(state.evaluated_step, state.step - 1)  # An earlier score was of other statistics.
    log.info("Measured batch norm's statistics over %d batch(es)", run.recompute_bn)
    return None
