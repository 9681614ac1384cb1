"""The trainer holds everything that learns, and `train_step` updates it. `loop.py` decides when."""

import contextlib
import ctypes
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from resnet.checkpoints.file import AVERAGE, MEASURED, MODEL
from resnet.comm.buckets import Columns, Tensors, scale_for_half
from resnet.comm.collectives import Collectives, SingleRank
from resnet.comm.memory import spare_on_host
from resnet.config.resolved import Run
from resnet.errors import UserError
from resnet.inputs.augmentation import apply_batched, mixup, mixup_lambda
from resnet.inputs.pipeline import Batch
from resnet.inputs.sampling import Purpose, uniform
from resnet.model.answers import answer_odds
from resnet.model.layers import BatchStatistics
from resnet.model.matmul import tensor_float_32
from resnet.model.network import Network
from resnet.parts.losses import LOSSES
from resnet.training import schedules
from resnet.training.loss import ClassCounters, batch_loss
from resnet.training.optimizer import Optimizer
from resnet.training.state import TrainState
from resnet.training.update import footprint
from resnet.training.update.allreduce import Allreduce
from resnet.training.update.dispatch import Dispatcher, GraphFunction, Job, to_host
from resnet.training.update.parameters import create_network, lr_factors, moving_statistics, trainable_variables
from resnet.training.update.segments import Segments

OPTIMIZER, COUNTERS = "optimizer/", "loss/"  # A checkpoint's tensors carry these prefixes.
_UNKNOWN_NORM = -1.0


class MicroBatch(NamedTuple):
    """One forward and backward pass takes this. Gradients accumulate over the micro-batches of a step."""

    images: Any
    labels: Any
    dropout_seed: Any = None
    draws: Any = None  # These random numbers drive the augmentations that run on the device.


class Scalars(NamedTuple):
    mixup_lambda: Any
    loss_scale: Any
    last_norm: Any  # This is the last step's gradient norm, or _UNKNOWN_NORM while the host does not have it.
    lr: Any
    number: Any  # Steps count from 1.
    batch_norm_momentum: Any
    ema_momentum: Any


class StepInputs(NamedTuple):
    """These are the same for every micro-batch and rank of a step."""

    class_weights: Any
    scalar_vector: Any  # As one vector, the scalars need only one copy to the device.

    @property
    def scalars(self) -> Scalars:
        return Scalars(*tf.unstack(self.scalar_vector))


@dataclass(frozen=True)
class StepResult:
    cost: float  # This is the mean loss of the global batch, without weight decay.
    gradient_norm: float
    plain_cost: float  # This leaves out class weights too, as validation does.
    penalty: float  # This is weight decay's term of the loss, or 0 if it was not asked for.
    lr: float
    compute_seconds: float  # This rank computed for so long, not counting its wait for the others.

    @property
    def applied(self) -> bool:
        return math.isfinite(self.gradient_norm)


class PendingStep(NamedTuple):
    """A step that has been started, with the state and the counters that follow it unless it is skipped."""

    job: Job[StepResult]
    state: TrainState
    counters: ClassCounters


class Trainer:
    """`train_step`, `forward_backward` and `update` are a step's graph. The host runs it with `start` and `finish`."""

    def __init__(self, run: Run, tensors: Mapping[str, np.ndarray], state: TrainState, ranks: Collectives) -> None:
        """`tensors` are named as in a checkpoint. A new run has only the model's."""
        self.run, self.settings, self.state, self.ranks = run, run.settings, state, ranks
        self.scales_loss = self.settings.precision == "float16"
        self._xla = run.paths.xla
        self._sync_bn_ranks = ranks if self.settings.sync_bn and ranks.size > 1 else None
        # Weighting the loss, not the gradients, makes their sum a mean without another pass over memory.
        self._share = 1 / (run.batch.accumulation_steps * ranks.size)

        self.network = network = create_network(run, _with_prefix(tensors, MODEL))
        self._trainable = trainable_variables(run)
        variables = {name: network.variables[name] for name in self._trainable if name in network.variables}
        self.optimizer = Optimizer(run, variables, network.kernels, lr_factors(run))
        self.ema = {name: tf.Variable(value) for name, value in network.variables.items() if self.settings.ema_decay}
        self.last_norm = tf.Variable(0.0)
        self.counters = ClassCounters.zeros(run.spec.class_num)._replace(**_with_prefix(tensors, COUNTERS))
        # These statistics of batch norm fit the present weights. Training never reads them, so a run can go on.
        self.measured = _with_prefix(tensors, MEASURED)
        for prefix, group in self._optimizer_state().items():
            for name, variable in group.items():
                if prefix + name in tensors:
                    variable.assign(network.packing.array_of(name, tensors, prefix))

        statistics = {name: network.packing.shapes[name] for name in moving_statistics(run)}
        small = {"loss": (), "plain_loss": (), **statistics}
        classifier = network.structure.classifier
        self.allreduce = Allreduce(run, network.packing, self._trainable, classifier, small, ranks.size)
        # Only Horovod lets the host talk to other ranks during a step. One rank on a CPU would gain nothing.
        self.runs_in_background = ranks.overlaps and (ranks.size > 1 or self._xla or not network.is_on_cpu)
        self._dispatcher = Dispatcher(self.runs_in_background)
        self._build_graphs()

    def train_step(
        self,
        batch: MicroBatch,
        accumulated: Tensors | None,
        inputs: StepInputs,
        columns: Columns | None,
        is_dry: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Run forward, loss and backward on a step's last micro-batch, then allreduce, then update.

        Return the metrics of `update`, and the time at which this rank had its own gradients if there are other ranks.
        `columns` are the classes whose gradients must travel, and a dry run sends nothing.
        """
        if self.ranks.size == 1:  # One rank needs no allreduce.
            gradients = self.forward_backward(self.weights(), batch, inputs)
            means = _add(accumulated, self.network.packing.pack(gradients))
            return self.update(self._kept_flat(means), inputs), None
        # The backward pass is cut into segments, so that one bucket of gradients travels while the next is computed.
        fixed = self.weights(), self.last_norm.value(), inputs
        buckets = self._forward_backward_in_segments(fixed, (batch, accumulated))
        totals, computed_at = self.allreduce.sum(buckets, columns, SingleRank() if is_dry else self.ranks)
        return self._compiled_update(totals, inputs), computed_at

    def forward_backward(self, weights: Tensors, batch: MicroBatch, inputs: StepInputs) -> Tensors:
        """Return one micro-batch's share of the global mean of the loss, the gradients and the batch statistics."""
        run, network, scalars = self.run, self.network, inputs.scalars
        images, labels = network.normalise(apply_batched(run.inputs.batched, batch.images, batch.draws)), batch.labels
        if self.settings.mixup:
            images, labels = mixup(images, labels, scalars.mixup_lambda)

        # Run the forward pass, the loss and the backward pass.
        statistics = BatchStatistics(self._sync_bn_ranks, self._share)
        values = network.packing.unpack(weights)
        _, logits = network.apply(images, None if self.settings.freeze_bn else statistics, values, batch.dropout_seed)
        logits = answer_odds(logits, run.spec)
        loss = batch_loss(run, logits, labels, inputs.class_weights) * self._share
        gradients = self._backward(loss, values, scalars.loss_scale)

        plain_loss = batch_loss(run, logits, labels) * self._share
        return {"loss": loss, "plain_loss": plain_loss, **gradients, **statistics.values}

    def update(self, means: Tensors, inputs: StepInputs) -> tf.Tensor:
        """Apply the global means unless one is not finite. Return the loss, the gradient norm and the plain loss."""
        variables, norm = self.network.variables, self._gradient_norm(means, inputs)

        def apply() -> None:
            gradients, scalars = {name: means[name] for name in self.optimizer.variables}, inputs.scalars
            if limit := self.settings.clip_grad_norm:
                factor = limit / tf.maximum(norm, limit)
                gradients = {name: gradient * factor for name, gradient in gradients.items()}
            self.optimizer.apply(gradients, scalars.lr, scalars.number)
            statistics = {name: means[name] for name in means if name in variables and name not in gradients}
            _move_towards(variables, statistics, scalars.batch_norm_momentum)
            _move_towards(self.ema, {name: variables[name] for name in self.ema}, scalars.ema_momentum)

        self._apply_if_finite(norm, apply, [variables[name] for name in means if name in variables])
        return tf.stack([means["loss"], norm, means["plain_loss"]])

    def _build_graphs(self) -> None:
        """With --xla, all arithmetic is in compiled programs, and the allreduce stays in the graph that calls them."""

        def program(function: Callable[..., Any]) -> Callable[..., Any]:
            # A function that TensorFlow inlined would lose its place in the order.
            attributes = {"_noinline": True}
            return tf.function(function, jit_compile=self._xla, autograph=False, experimental_attributes=attributes)

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            return program(function) if self._xla else function

        # Without Horovod nothing can overlap, and synchronised batch norm has its own sums in the backward pass.
        is_cut = self.ranks.overlaps and not self.settings.sync_bn
        self._forward_backward_in_segments = (
            Segments(self._fill_buckets, program, self._xla) if is_cut else compiled(self._fill_buckets)
        )
        self._compiled_update = compiled(self._update_from_buckets)
        self._accumulate_graph = GraphFunction(compiled(self._accumulate))
        self.penalty = tf.function(self.optimizer.penalty, jit_compile=self._xla, autograph=False)
        # On one rank nothing has to travel, so the whole step is one program.
        self._step_graph = GraphFunction(compiled(self.train_step) if self.ranks.size == 1 else self.train_step)
        self._dry_run_graph = GraphFunction(functools.partial(self.train_step, is_dry=True))

    # The parts of a step, which are traced into its graph.

    def weights(self) -> Tensors:
        return {name: variable.value() for name, variable in self.network.variables.items()}

    def _backward(self, loss: tf.Tensor, values: Tensors, loss_scale: tf.Tensor) -> Tensors:
        found = tf.gradients(loss * loss_scale, [values[name] for name in self._trainable])
        gradients = dict(zip(self._trainable, found, strict=True))
        if all(gradient is None for gradient in found):
            name = self.run.loss.name
            raise UserError(f"the loss {name} has no gradient; use differentiable ops on the logits")
        if unused := [name for name, gradient in gradients.items() if gradient is None]:
            raise UserError(f"no gradient of the loss reaches {unused[0]}; use that layer's output, or remove it")
        dense = {name: tf.convert_to_tensor(each) for name, each in gradients.items()}  # A gather's is sparse.
        return {name: each / loss_scale for name, each in dense.items()} if self.scales_loss else dense

    def _accumulate(self, batch: MicroBatch, accumulated: Tensors | None, inputs: StepInputs) -> Tensors:
        return _add(accumulated, self.network.packing.pack(self.forward_backward(self.weights(), batch, inputs)))

    def _kept_flat(self, tensors: Tensors) -> Tensors:
        """Without a barrier, XLA would take the flat tensors apart again and start a kernel for each piece."""
        return dict(zip(tensors, xla.optimization_barrier(*tensors.values()), strict=True)) if self._xla else tensors

    def _fill_buckets(self, fixed: tuple[Tensors, Any, StepInputs], data: tuple[MicroBatch, Tensors | None]) -> Any:
        (weights, last_norm, inputs), (batch, accumulated) = fixed, data
        earlier = accumulated and self.network.packing.unpack(accumulated)
        gradients = _add(earlier, self.forward_backward(weights, batch, inputs))
        return self.allreduce.pack(gradients, scale_for_half(_last_norm(last_norm, inputs)))

    def _update_from_buckets(self, totals: Sequence[tf.Tensor], inputs: StepInputs) -> tf.Tensor:
        means = self.allreduce.unpack(totals, scale_for_half(_last_norm(self.last_norm, inputs)))
        return self.update(self.network.packing.pack(means), inputs)

    def _gradient_norm(self, means: Tensors, inputs: StepInputs) -> tf.Tensor:
        """It is NaN if anything is not finite, or if this step was started ahead and the one before was skipped."""
        trainable = self.optimizer.variables
        squares = 2 * tf.add_n([tf.nn.l2_loss(means[name]) for name in reversed(list(trainable))])
        others = tf.concat([tf.reshape(means[name], [-1]) for name in means if name not in trainable], 0)
        norm = tf.where(tf.math.is_finite(tf.reduce_sum(others)), tf.sqrt(squares), np.nan)
        norm = tf.where(tf.math.is_finite(_last_norm(self.last_norm, inputs)), norm, np.nan)
        self.last_norm.assign(norm, read_value=False)
        return norm

    def _apply_if_finite(self, norm: tf.Tensor, apply: Callable[[], None], weights: list[tf.Variable]) -> None:
        """The device decides this, so that a GPU need not wait for its host."""
        if not self._xla:
            tf.cond(tf.math.is_finite(norm), apply, lambda: None)
            return
        # Under XLA a branch would stop the card and split its CUDA graph, so the old values are put back instead.
        changed = weights + [each for group in self._optimizer_state().values() for each in group.values()]
        before = [variable.value() for variable in changed]
        apply()
        for variable, old in zip(changed, before, strict=True):
            variable.assign(tf.where(tf.math.is_finite(norm), variable, old), read_value=False)

    # The host's side of a step.

    def start(
        self,
        batches: Sequence[Batch],
        present: np.ndarray,
        with_penalty: bool = False,
        after: PendingStep | None = None,
    ) -> PendingStep:
        """Start a step on all ranks. `present` marks the classes that occur anywhere in the global batch.

        It may come `after` a step that is not finished. If that one is skipped, this one changes nothing either.
        """
        state, counters = (after.state, after.counters) if after else (self.state, self.counters)
        counters, class_weights = self.class_weights(present, state, counters)
        inputs, columns = self.step_inputs(class_weights, state), self._columns(class_weights)
        lr, micro_batches = schedules.learning_rate(self.run, state.step), self._micro_batches(batches)

        def launch(on_computed: Callable[[], None]) -> Callable[[], StepResult]:
            began, penalty = time.time(), self.penalty() if with_penalty else None
            self.allreduce.on_computed = on_computed
            metrics, computed_at = self.enqueue(micro_batches, inputs, columns)

            def read() -> StepResult:
                metrics_on_host, penalty_on_host = to_host((metrics, penalty))
                cost, norm, plain_cost = metrics_on_host.numpy().tolist()
                seconds = (time.time() if computed_at is None else float(computed_at)) - began
                return StepResult(cost, norm, plain_cost, float(penalty_on_host) if with_penalty else 0.0, lr, seconds)

            return read

        expected = replace(state, position=state.position + self.run.batch.global_batch_size)
        expected.count_update(_UNKNOWN_NORM, self.scales_loss)
        return PendingStep(self._dispatcher.submit(launch), expected, counters)

    def finish(self, pending: PendingStep) -> StepResult:
        """Wait for a step's result, and count it as applied or skipped."""
        result = pending.job.result()
        self.state.position += self.run.batch.global_batch_size
        if result.applied:
            self.counters, self.measured = pending.counters, {}
            self.state.count_update(result.gradient_norm, self.scales_loss)
        else:
            self.state.count_skip(self.scales_loss)
        return result

    def enqueue(
        self, batches: Sequence[MicroBatch], inputs: StepInputs, columns: Columns | None, is_dry: bool = False
    ) -> tuple[Any, Any]:
        """Queue a step's micro-batches on the device, and return what `train_step` does without waiting for it."""
        try:
            with tensor_float_32(self.run.paths.tf32):
                accumulated = None
                for batch in batches[:-1]:
                    accumulated = self._accumulate_graph(batch, accumulated, inputs)
                return (self._dry_run_graph if is_dry else self._step_graph)(batches[-1], accumulated, inputs, columns)
        except tf.errors.ResourceExhaustedError as error:
            # XLA has freed the variables that it was lent, and freeing them again would abort the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            memory = spare_on_host(1) if self.network.is_on_cpu else math.inf
            raise footprint.ran_out(self.run, memory) from error

    def compile(self, batches: Sequence[Batch]) -> None:
        """Compile a step of several ranks by running it on this one alone. As after a skipped step, nothing changes."""
        class_weights = np.ones(self.network.spec.class_num, np.float32)
        inputs = self.step_inputs(class_weights, replace(self.state, gradient_norm=math.nan))
        self.enqueue(self._micro_batches(batches), inputs, self._columns(class_weights), is_dry=True)

    def step_inputs(self, class_weights: np.ndarray, state: TrainState | None = None) -> StepInputs:
        settings, state = self.settings, state or self.state
        scalars = Scalars(
            mixup_lambda=mixup_lambda(settings.mixup, settings.random_seed, state.position) if settings.mixup else 1,
            loss_scale=state.loss_scale,
            last_norm=state.gradient_norm,
            lr=schedules.learning_rate(self.run, state.step),
            number=state.step + 1,
            batch_norm_momentum=1 - schedules.batch_norm_decay(state.step, settings.batch_norm_decay),
            ema_momentum=1 - schedules.ema_decay(state.step, settings.ema_decay),
        )
        return StepInputs(class_weights, np.array(scalars, np.float32))

    def class_weights(
        self, present: np.ndarray, state: TrainState, counters: ClassCounters
    ) -> tuple[ClassCounters, np.ndarray]:
        """Return the counters after the next step, and each class's weight in it."""
        if not LOSSES[self.run.loss.name].mlimages_weights:
            return counters, np.ones(len(present), np.float32)
        [draws] = uniform(self.settings.random_seed, Purpose.NEGATIVES, np.array([state.position]), len(present))
        return counters.advance(present, draws < self.settings.neg_select)

    def _columns(self, class_weights: np.ndarray) -> Columns | None:
        return self.allreduce.columns_for(class_weights) if self.ranks.size > 1 else None

    def _micro_batches(self, batches: Sequence[Batch]) -> list[MicroBatch]:
        return [MicroBatch(batch.images, batch.labels, self._dropout_seed(batch), batch.draws) for batch in batches]

    def _dropout_seed(self, batch: Batch) -> np.ndarray | None:
        if not self.network.structure.has_dropout:
            return None
        [draws] = uniform(self.settings.random_seed, Purpose.DROPOUT, np.array([batch.position]), 2)
        return np.asarray(draws * 2**30).astype(np.int32)

    # What evaluation and checkpoints read.

    def network_to_evaluate(self) -> Network:
        return self.network.sharing(self.ema) if self.ema else self.network

    @contextlib.contextmanager
    def using_measured_statistics(self) -> Iterator[None]:
        """Within this, the network to evaluate has any measured statistics in place of its moving ones."""
        variables = self.ema or self.network.variables
        moving = {name: variable.numpy() for name, variable in variables.items() if name in self.measured}
        for name in moving:
            variables[name].assign(self.network.packing.array_of(name, self.measured))
        try:
            yield
        finally:
            for name, value in moving.items():
                variables[name].assign(value)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return a checkpoint's tensors. On a CPU nothing is copied until TensorFlow next changes a variable."""
        arrays = {COUNTERS + name: value for name, value in self.counters._asdict().items()}
        arrays |= {MEASURED + name: value for name, value in self.measured.items()}
        for prefix, variables in {MODEL: self.network.variables, **self._optimizer_state()}.items():
            for group, variable in variables.items():
                value = variable.value()
                array = np.asarray(memoryview(value)) if self.network.is_on_cpu else value.numpy()
                arrays |= {prefix + name: view for name, view in self.network.packing.views_of(group, array).items()}
        return arrays

    def _optimizer_state(self) -> dict[str, dict[str, tf.Variable]]:
        """Return the averaged weights and the optimiser's slots, by their prefixes in a checkpoint."""
        return {AVERAGE: self.ema} | {f"{OPTIMIZER}{slot}/": each for slot, each in self.optimizer.slots.items()}


def _with_prefix(tensors: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _last_norm(on_device: tf.Tensor, inputs: StepInputs) -> tf.Tensor:
    return tf.where(inputs.scalars.last_norm == _UNKNOWN_NORM, on_device, inputs.scalars.last_norm)


def _add(accumulated: Tensors | None, own: Tensors) -> Tensors:
    return own if accumulated is None else {name: accumulated[name] + own[name] for name in own}


def _move_towards(variables: Mapping[str, tf.Variable], targets: Mapping[str, tf.Tensor], share: tf.Tensor) -> None:
    for name, target in targets.items():
        variable = variables[name]
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=share, delta=variable - target)
