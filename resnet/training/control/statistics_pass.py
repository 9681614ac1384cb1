"""Measure batch norm's statistics with a run's final weights. The moving ones lag behind weights that change fast."""

import logging
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from resnet.comm.collectives import connect
from resnet.comm.flat import flatten, unflatten
from resnet.comm.world import World
from resnet.inputs.augmentation import apply_batched
from resnet.model.layers import BatchStatistics
from resnet.model.structure import MOVING_STATISTICS
from resnet.model.variables import kind_of
from resnet.training.control.activities import Activities
from resnet.training.control.loader import Loader
from resnet.training.update.learner import Learner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StatisticsPass:
    learner: Learner
    loader: Loader
    world: World
    activities: Activities

    def run(self) -> str | None:
        """Collective. Returns why it gave up to stop, if it did.

        It takes the batches that follow the last step. The position stays, so a longer run still trains on them.
        """
        learner, config, network = self.learner, self.learner.config, self.learner.network_to_evaluate()
        shapes = {name: shape for name, shape in network.structure.shapes.items() if kind_of(name) in MOVING_STATISTICS}
        if not config.recompute_bn or not shapes or learner.measured:
            return None
        across = connect(self.world, "mpi4py") if config.execution.sync_bn and self.world.size > 1 else None
        total = np.zeros(sum(size for (size,) in shapes.values()))
        for number in range(config.recompute_bn):
            batch = self.loader.next()
            # A callback asks only for training to end, which it has.
            if (stop := batch.agreement.stop) and stop.reason != "callback":
                log.info("Stopping at step %d: %s", learner.state.step, stop.description)
                return stop.reason
            for micro_batch in batch.micro_batches:
                self.activities.evaluating(is_first_batch=number == 0)
                # Eagerly: so few passes would not repay tracing, let alone compiling.
                statistics = BatchStatistics(across)
                pixels = apply_batched(config.augmentations, micro_batch.images, micro_batch.draws)
                network.apply(network.normalise(pixels), statistics)
                total += flatten(statistics.values, shapes).numpy()
        means = self.world.sum(total) / (config.recompute_bn * config.batch.accumulation_steps * self.world.size)
        if not np.isfinite(means).all():
            log.warning("WARNING: batch norm's new statistics are not finite, so the model keeps its moving ones")
            return None
        measured = unflatten(tf.constant(means, tf.float32), shapes)
        learner.measured = {name: value.numpy() for name, value in measured.items()}
        # An earlier score of this step was of other statistics.
        learner.state.evaluated_step = min(learner.state.evaluated_step, learner.state.step - 1)
        log.info("Measured batch norm's statistics over %d batch(es)", config.recompute_bn)
        return None
