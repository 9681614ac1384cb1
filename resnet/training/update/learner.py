"""Everything that learns or counts in a run, and one update of it."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import AVERAGE, MEASURED, MODEL
from resnet.comm.buckets import scale_for_half
from resnet.comm.collectives import Collectives
from resnet.config.model import ModelSpec
from resnet.config.resolved import ExecutionConfig, UpdateConfig
from resnet.inputs.order import Purpose, uniform
from resnet.inputs.pipeline import Batch
from resnet.model.frozen import HeadNetwork
from resnet.model.inventory import inventory_of
from resnet.model.kernels import library
from resnet.model.network import Network
from resnet.model.variables import trainable_names
from resnet.objective import class_weights, mixup, schedules
from resnet.objective.class_weights import Streaks
from resnet.objective.optimizer import parameter_group
from resnet.parts.losses import LOSSES
from resnet.training.state import TrainState
from resnet.training.update.rates import rate_factors
from resnet.training.update.step import MicroBatch, Scalars, Step, StepInputs, moving_statistics

OPTIMIZER, LOSS = "optimizer/", "loss/"


@dataclass(frozen=True)
class UpdateResult:
    applied: bool
    cost: float  # the loss without weight decay
    plain_cost: float  # nor class weights
    penalty: float  # weight decay's part, if it was asked for
    lr: float
    compute_seconds: float  # this rank's own
    seconds: float = 0.0  # of the whole step, which only the caller knows


def uses_cpu_kernels(config: ExecutionConfig) -> bool:
    """Whether --cpu_kernels has any effect."""
    return config.precision == "float32" and not config.xla and not tf.config.get_visible_devices("GPU")


class Learner:
    def __init__(
        self,
        config: UpdateConfig,
        spec: ModelSpec,
        tensors: Mapping[str, np.ndarray],
        state: TrainState,
        collectives: Collectives,
    ) -> None:
        """`tensors` are named as in a checkpoint. A new run has only the model's."""
        self.config, self.state, self._collectives, execution = config, state, collectives, config.execution
        self.scales_loss = execution.precision == "float16"
        weights = {name.removeprefix(MODEL): value for name, value in tensors.items() if name.startswith(MODEL)}
        kernels = library.load(execution.cpu_kernels) if uses_cpu_kernels(execution) else None
        flat_groups = _flat_groups(config, spec) if execution.xla else None
        kind = HeadNetwork if config.cache_features else Network
        self.network = kind(spec, weights, execution.precision, execution.data_format == "NCHW", kernels, flat_groups)
        self.step = Step(config, self.network, collectives)
        # Only Horovod lets the host talk to other ranks during a step. One rank on a CPU would gain nothing.
        self.can_run_in_background = collectives.overlaps and (collectives.size > 1 or not self.network.is_on_cpu)
        slots = {f"{OPTIMIZER}{slot}/": variables for slot, variables in self.step.optimizer.slots.items()}
        self._variables = {MODEL: self.network.variables, AVERAGE: self.step.ema, **slots}
        for prefix, variables in self._variables.items():
            for group, variable in variables.items():
                if prefix != MODEL and prefix + group in tensors:
                    variable.assign(self.network.packing.array_of(group, tensors, prefix))
        fresh = Streaks.start(spec.class_num)._asdict()
        self.streaks = Streaks(**{name: tensors.get(LOSS + name, zeros) for name, zeros in fresh.items()})
        # Batch norm's statistics for the present weights. Training never reads them, so a finished run can go on.
        self.measured = {name.removeprefix(MEASURED): tensors[name] for name in tensors if name.startswith(MEASURED)}

    def update(self, batches: Sequence[Batch], present: np.ndarray, with_penalty: bool = False) -> UpdateResult:
        """Collective. `present` marks the classes that occur anywhere in the global batch."""
        streaks, weights = self._class_weights(present)
        penalty = float(self.step.penalty()) if with_penalty else 0.0
        lr, began = schedules.learning_rate(self.config.schedule, self.state.step), time.time()
        micro_batches = [MicroBatch(batch.images, batch.labels, self._dropout_seed(batch)) for batch in batches]
        result = self.step(micro_batches, self.step_inputs(weights))

        self.state.position += self.config.batch.global_batch_size
        if applied := math.isfinite(result.norm):
            self.streaks, self.measured = streaks, {}
            self.state.count_update(result.norm, self.scales_loss)
        else:
            self.state.count_skip(self.scales_loss)
        return UpdateResult(applied, result.loss, result.plain_loss, penalty, lr, result.computed_at - began)

    def blank_messages(self, present: np.ndarray) -> list[np.ndarray]:
        """Zeros of the sizes and types that ranks would exchange in the next update."""
        columns = self.step.exchange.columns_for(self._class_weights(present)[1])
        return [bucket.blank(columns) for bucket in self.step.exchange.buckets]

    def step_inputs(self, weights: np.ndarray) -> StepInputs:
        config, state = self.config, self.state
        norm_decay = schedules.batch_norm_decay(state.step, config.batch_norm_decay, config.batch_norm_decay_warms_up)
        scalars = Scalars(
            mixup_lambda=mixup.draw_lambda(config.mixup, config.random_seed, state.position) if config.mixup else 1,
            loss_scale=state.loss_scale,
            half_scale=scale_for_half(state.gradient_norm),
            lr=schedules.learning_rate(config.schedule, state.step),
            number=state.step + 1,
            batch_norm_momentum=1 - norm_decay,
            ema_momentum=1 - schedules.ema_decay(state.step, config.ema_decay),
        )
        columns = self.step.exchange.columns_for(weights) if self._collectives.size > 1 else None
        return StepInputs(weights, np.array(scalars, np.float32), columns)

    def _class_weights(self, present: np.ndarray) -> tuple[Streaks, np.ndarray]:
        """The streaks after the next update, and its weights."""
        if not LOSSES[self.config.loss.loss.name].mlimages_weights:
            return self.streaks, np.ones(len(present), np.float32)
        return class_weights.advance(self.streaks, present, self.draw_negatives())

    def draw_negatives(self) -> np.ndarray:
        position = np.array([self.state.position])
        draws = uniform(self.config.random_seed, Purpose.NEGATIVES, position, self.network.spec.class_num)
        return draws[0] < self.config.loss.neg_select

    def _dropout_seed(self, batch: Batch) -> np.ndarray | None:
        if not self.network.inventory.has_dropout:
            return None
        draws = uniform(self.config.random_seed, Purpose.DROPOUT, np.array([batch.position]), 2)
        return (draws[0] * 2**30).astype(np.int32)

    def network_to_evaluate(self) -> Network:
        return self.network.sharing(self.step.ema) if self.step.ema else self.network

    @contextlib.contextmanager
    def using_measured_statistics(self) -> Iterator[None]:
        """Within this, the network to evaluate has them in place of its moving ones, if there are any."""
        variables = self.step.ema or self.network.variables
        moving = {group: variable.numpy() for group, variable in variables.items() if group in self.measured}
        for group in moving:
            variables[group].assign(self.network.packing.array_of(group, self.measured))
        try:
            yield
        finally:
            for group, value in moving.items():
                variables[group].assign(value)

    def snapshot(self) -> dict[str, np.ndarray]:
        """The present values. On a CPU this copies nothing: TensorFlow copies a variable when it next changes."""
        arrays = {LOSS + name: value for name, value in self.streaks._asdict().items()}
        arrays |= {MEASURED + name: value for name, value in self.measured.items()}
        for prefix, variables in self._variables.items():
            for group, variable in variables.items():
                value = variable.value()
                array = np.asarray(memoryview(value)) if self.network.is_on_cpu else value.numpy()
                arrays |= {prefix + name: view for name, view in self.network.packing.views_of(group, array).items()}
        return arrays


def _flat_groups(config: UpdateConfig, spec: ModelSpec) -> Callable[[str], Hashable]:
    """Tensors that an update treats alike share a variable. The classifier's large gradient is spared the copy."""
    trainable = set(trainable_names(spec, config.freeze_stages, config.freeze_bn))
    classifier, moving = f"{inventory_of(spec).classifier}/kernel", set(moving_statistics(config, inventory_of(spec)))
    factors = rate_factors(config.optimizer, spec)

    def group(name: str) -> Hashable:
        if name not in trainable:
            return "statistics" if name in moving else "frozen"
        return name if name == classifier else (parameter_group(config.optimizer, name), factors[name])

    return group
