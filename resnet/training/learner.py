"""Everything that learns or counts in a run, and one update of it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import AVERAGE, MODEL
from resnet.comm.buckets import scale_for_half
from resnet.comm.collectives import Collectives
from resnet.config.train import TrainConfig
from resnet.inputs.order import Purpose, uniform
from resnet.inputs.pipeline import Batch
from resnet.model.kernels import library
from resnet.model.network import Network
from resnet.objective import class_weights, mixup, schedules
from resnet.objective.class_weights import Streaks
from resnet.training.plan import Plan
from resnet.training.progress import Progress
from resnet.training.step import Step, StepInputs

OPTIMIZER, LOSS = "optimizer/", "loss/"


@dataclass(frozen=True)
class Outcome:
    applied: bool
    cost: float  # the loss without weight decay
    penalty: float  # weight decay's part, if it was asked for
    rate: float
    compute_seconds: float  # this rank's own


def uses_cpu_kernels(config: TrainConfig) -> bool:
    """Whether --cpu_kernels has any effect."""
    return config.precision == "float32" and not config.xla and not tf.config.get_visible_devices("GPU")


class Learner:
    def __init__(self, plan: Plan, tensors: Mapping[str, np.ndarray], progress: Progress, ranks: Collectives) -> None:
        """`tensors` are named as in a checkpoint. A new run has only the model's."""
        config = self._config = plan.config
        self._plan = plan
        self.progress = progress
        weights = {name.removeprefix(MODEL): value for name, value in tensors.items() if name.startswith(MODEL)}
        kernels = library.load(config.cpu_kernels) if uses_cpu_kernels(config) else None
        self.network = Network(plan.spec, weights, config.precision, config.data_format == "NCHW", kernels)
        self._step = Step(config, self.network, ranks, plan.passes)
        groups = {MODEL: self.network.variables, OPTIMIZER: self._step.optimizer.slots, AVERAGE: self._step.averages}
        self._variables = {prefix + name: value for prefix, group in groups.items() for name, value in group.items()}
        for name, variable in self._variables.items():
            if name in tensors and not name.startswith(MODEL):
                variable.assign(tensors[name])
        fresh = Streaks.start(plan.spec.class_num)._asdict()
        self.streaks = Streaks(**{name: tensors.get(LOSS + name, zeros) for name, zeros in fresh.items()})

    def update(self, batches: Sequence[Batch], present: np.ndarray, with_penalty: bool = False) -> Outcome:
        """Collective. `present` marks the classes that occur anywhere in the global batch."""
        config, progress = self._config, self.progress
        streaks, weights = self.streaks, np.ones(len(present), np.float32)
        if config.loss == "mlimages":
            streaks, weights = class_weights.advance(streaks, present, self.draw_negatives())

        began = time.time()
        reduced = self._step.reduce([(batch.images, batch.labels) for batch in batches], self.step_inputs(weights))
        norm, rate = float(reduced.norm), self._plan.schedule.rate(progress.step)
        penalty = float(self._step.penalty()) if with_penalty else 0.0
        outcome = Outcome(math.isfinite(norm), float(reduced.loss), penalty, rate, float(reduced.computed_at) - began)

        progress.position += self._plan.global_batch
        if outcome.applied:
            norm_decay = schedules.norm_decay(progress.step, config.batch_norm_decay)
            average_decay = schedules.average_decay(progress.step, config.ema_decay)
            self._step.apply(reduced, rate, progress.step + 1, norm_decay, average_decay)
            self.streaks = streaks
            progress.count_update(norm, scales_loss=config.precision == "float16")
        else:
            progress.count_skip(scales_loss=config.precision == "float16")
        return outcome

    def step_inputs(self, weights: np.ndarray) -> StepInputs:
        config, progress = self._config, self.progress
        share = mixup.draw_share(config.mixup, config.random_seed, progress.position) if config.mixup else 1
        numbers = (share, progress.loss_scale, scale_for_half(progress.gradient_norm))
        return StepInputs(weights, *(np.array(number, np.float32) for number in numbers))

    def draw_negatives(self) -> np.ndarray:
        position = np.array([self.progress.position])
        draws = uniform(self._config.random_seed, Purpose.NEGATIVES, position, self._plan.spec.class_num)
        return draws[0] < self._config.neg_select

    def network_to_evaluate(self) -> Network:
        return self.network.sharing(self._step.averages) if self._step.averages else self.network

    def snapshot(self) -> dict[str, tf.Tensor | np.ndarray]:
        """The present values. This copies nothing: TensorFlow copies a variable when it next changes."""
        counters = {LOSS + name: value for name, value in self.streaks._asdict().items()}
        return {name: variable.value() for name, variable in self._variables.items()} | counters
