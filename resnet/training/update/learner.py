"""Everything that learns or counts in a run, and one update of it."""

import contextlib
import ctypes
import dataclasses
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import AVERAGE, MEASURED, MODEL
from resnet.comm.collectives import Collectives
from resnet.comm.memory import spare_on_host
from resnet.config.model import ModelSpec
from resnet.config.resolved import UpdateConfig
from resnet.inputs.order import Purpose, uniform
from resnet.inputs.pipeline import Batch
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.structure import structure_of
from resnet.model.variables import trainable_names
from resnet.objective import class_weights, mixup, schedules
from resnet.objective.class_weights import Streaks
from resnet.objective.optimizer import parameter_group
from resnet.parts.losses import LOSSES
from resnet.training.state import TrainState
from resnet.training.update import footprint
from resnet.training.update.background import Job, Jobs
from resnet.training.update.rates import rate_factors
from resnet.training.update.step import (
    UNKNOWN_NORM,
    MicroBatch,
    Scalars,
    Step,
    StepInputs,
    StepResult,
    moving_statistics,
)
from resnet.training.update.tracing import GraphFunction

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


@dataclass(frozen=True)
class Started:
    """An update whose result the host has not looked at yet."""

    job: Job[tuple[StepResult, float, float]]  # with the penalty and this rank's own seconds
    lr: float
    state: TrainState  # as it will be if the update is applied, as will the streaks
    streaks: Streaks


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
        flat_groups = _flat_groups(config, spec) if execution.paths.xla else None
        self.network = Network(spec, weights, Backend.for_training(execution, config.cache_features), flat_groups)
        self.step = Step(config, self.network, collectives)
        # Only Horovod lets the host talk to other ranks during a step. One rank on a CPU would gain nothing.
        is_like_a_gpu = execution.paths.xla or not self.network.is_on_cpu
        self.can_run_in_background = collectives.overlaps and (collectives.size > 1 or is_like_a_gpu)
        self._jobs = Jobs(self.can_run_in_background)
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
        return self.finish(self.start(batches, present, with_penalty))

    def start(
        self, batches: Sequence[Batch], present: np.ndarray, with_penalty: bool = False, after: Started | None = None
    ) -> Started:
        """Collective. It may come `after` an update that is not finished; if that is skipped, this one does nothing."""
        state, streaks = (after.state, after.streaks) if after else (self.state, self.streaks)
        streaks, weights = self._class_weights(present, state, streaks)
        inputs, micro_batches = self.step_inputs(weights, state), list(map(self._micro_batch, batches))

        def launch(computed: Callable[[], None]) -> Callable[[], tuple[StepResult, float, float]]:
            began, penalty = time.time(), self.step.penalty() if with_penalty else None
            self.step.on_computed = computed
            with self._naming_what_fits():
                figures, computed_at = self.step.run(micro_batches, inputs)

            def read() -> tuple[StepResult, float, float]:
                numbers, penalty_now = _to_host((figures, penalty))
                seconds = (time.time() if computed_at is None else float(computed_at)) - began
                return StepResult(*numbers.numpy().tolist()), float(penalty_now) if with_penalty else 0.0, seconds

            return read

        expected = dataclasses.replace(state, position=state.position + self.config.batch.global_batch_size)
        expected.count_update(UNKNOWN_NORM, self.scales_loss)
        return Started(
            self._jobs.start(launch), schedules.learning_rate(self.config.schedule, state.step), expected, streaks
        )

    def finish(self, started: Started) -> UpdateResult:
        result, penalty, seconds = started.job.result()
        self.state.position += self.config.batch.global_batch_size
        if applied := math.isfinite(result.norm):
            self.streaks, self.measured = started.streaks, {}
            self.state.count_update(result.norm, self.scales_loss)
        else:
            self.state.count_skip(self.scales_loss)
        return UpdateResult(applied, result.loss, result.plain_loss, penalty, started.lr, seconds)

    def rehearse(self, batches: Sequence[Batch]) -> None:
        """Compile the programs of an update by running them on this rank alone, in such a way that nothing changes."""
        after_a_skip = dataclasses.replace(self.state, gradient_norm=math.nan)
        inputs = self.step_inputs(np.ones(self.network.spec.class_num, np.float32), after_a_skip)
        with self._naming_what_fits():
            self.step.run(list(map(self._micro_batch, batches)), inputs, rehearses=True)

    def blank_messages(self, present: np.ndarray) -> list[np.ndarray]:
        """Zeros of the sizes and types that ranks would exchange in the next update."""
        columns = self.step.exchange.columns_for(self._class_weights(present, self.state, self.streaks)[1])
        return [bucket.blank(columns) for bucket in self.step.exchange.buckets]

    def step_inputs(self, weights: np.ndarray, state: TrainState | None = None) -> StepInputs:
        config, state = self.config, state or self.state
        norm_decay = schedules.batch_norm_decay(state.step, config.batch_norm_decay, config.batch_norm_decay_warms_up)
        scalars = Scalars(
            mixup_lambda=mixup.draw_lambda(config.mixup, config.random_seed, state.position) if config.mixup else 1,
            loss_scale=state.loss_scale,
            last_norm=state.gradient_norm,
            lr=schedules.learning_rate(config.schedule, state.step),
            number=state.step + 1,
            batch_norm_momentum=1 - norm_decay,
            ema_momentum=1 - schedules.ema_decay(state.step, config.ema_decay),
        )
        columns = self.step.exchange.columns_for(weights) if self._collectives.size > 1 else None
        return StepInputs(weights, np.array(scalars, np.float32), columns)

    def _class_weights(self, present: np.ndarray, state: TrainState, streaks: Streaks) -> tuple[Streaks, np.ndarray]:
        """The streaks after the next update, and its weights."""
        if not LOSSES[self.config.loss.loss.name].mlimages_weights:
            return streaks, np.ones(len(present), np.float32)
        return class_weights.advance(streaks, present, self.draw_negatives(state.position))

    def draw_negatives(self, position: int) -> np.ndarray:
        draws = uniform(self.config.random_seed, Purpose.NEGATIVES, np.array([position]), self.network.spec.class_num)
        return draws[0] < self.config.loss.neg_select

    def _micro_batch(self, batch: Batch) -> MicroBatch:
        return MicroBatch(batch.images, batch.labels, self._dropout_seed(batch), batch.draws)

    @contextlib.contextmanager
    def _naming_what_fits(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            # XLA has freed the variables that it was lent, and freeing them again would abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            memory = math.inf if tf.config.get_visible_devices("GPU") else spare_on_host(1)
            raise footprint.ran_out(self.config, self.network.spec, memory) from error

    def _dropout_seed(self, batch: Batch) -> np.ndarray | None:
        if not self.network.structure.has_dropout:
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


@GraphFunction
def _to_host(tensors: Any) -> Any:
    """A graph waits only for the work that was queued before it. `numpy()` would wait for the next step as well."""
    with tf.device("CPU"):
        return tf.nest.map_structure(lambda each: None if each is None else tf.identity(each), tensors)


def _flat_groups(config: UpdateConfig, spec: ModelSpec) -> Callable[[str], Hashable]:
    """Tensors that an update treats alike share a variable. The classifier's large gradient is spared the copy."""
    trainable = set(trainable_names(spec, config.freeze_stages, config.freeze_bn))
    classifier, moving = f"{structure_of(spec).classifier}/kernel", set(moving_statistics(config, structure_of(spec)))
    factors = rate_factors(config.optimizer, spec)

    def group(name: str) -> Hashable:
        if name not in trainable:
            return "statistics" if name in moving else "frozen"
        return name if name == classifier else (parameter_group(config.optimizer, name), factors[name])

    return group
