"""One update as one graph: compute gradients, sum them over ranks, and apply them if they are finite."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from resnet.comm.buckets import Columns, Wire
from resnet.comm.collectives import Collectives
from resnet.comm.flat import Tensors
from resnet.config.resolved import UpdateConfig
from resnet.errors import UserError
from resnet.model.inventory import MOVING_STATISTICS, Inventory
from resnet.model.layers import BatchStatistics
from resnet.model.network import Network
from resnet.model.variables import kind_of, trainable_names
from resnet.objective import mixup
from resnet.objective.loss import batch_loss
from resnet.objective.optimizer import Optimizer
from resnet.training.update.exchange import Exchange
from resnet.training.update.rates import rate_factors
from resnet.training.update.segments import in_segments
from resnet.training.update.tracing import GraphFunction

_LOSS, _PLAIN_LOSS = "loss", "plain_loss"


class Scalars(NamedTuple):
    mixup_lambda: Any
    loss_scale: Any
    half_scale: Any
    lr: Any
    number: Any  # of this step, from 1
    batch_norm_momentum: Any  # the share of the batch's statistics in the moving ones
    ema_momentum: Any


class StepInputs(NamedTuple):
    """What is the same for every micro-batch and rank of a step."""

    class_weights: Any
    scalar_vector: Any  # one copy to the device serves all
    columns: Columns | None  # of the head

    @property
    def scalars(self) -> Scalars:
        return Scalars(*tf.unstack(self.scalar_vector))

    @property
    def wire(self) -> Wire:
        return Wire(self.scalars.half_scale, self.columns)


class StepResult(NamedTuple):
    loss: float  # the mean over the global batch
    norm: float  # of the gradients; not finite if anything in the step was not, and then nothing has changed
    plain_loss: float  # with every class at a weight of 1, as in validation
    computed_at: float  # when this rank had its own gradients, before waiting for any other


class MicroBatch(NamedTuple):
    """What one forward and backward pass takes. Gradients accumulate over those of a step."""

    images: Any
    labels: Any
    dropout_seed: Any = None


class Step:
    """With --xla, all arithmetic is in functions that XLA compiles; collectives stay in the graph that calls them."""

    def __init__(self, config: UpdateConfig, network: Network, ranks: Collectives) -> None:
        self._config, self._execution, accumulation_steps = config, config.execution, config.batch.accumulation_steps
        self._network = network
        self._packing = network.packing
        self._ranks = ranks
        self._weight = 1 / (accumulation_steps * ranks.size)  # of one micro-batch in the global mean
        shapes = self._packing.shapes
        self._trainable = trainable_names(network.spec, config.freeze_stages, config.freeze_bn)
        self._trainable_groups = {
            name: network.variables[name] for name in self._trainable if name in network.variables
        }
        self.optimizer = Optimizer(
            config.optimizer,
            self._trainable_groups,
            network.kernels,
            rate_factors(config.optimizer, network.spec),
        )
        self.ema = {name: tf.Variable(value) for name, value in network.variables.items() if config.ema_decay}
        moving = {name: shapes[name] for name in moving_statistics(config, network.inventory)}
        if config.freeze_stages and not moving.keys() - network.inventory.head:
            network.fold_all_but([*self._trainable, *moving])
        small = {_LOSS: (), _PLAIN_LOSS: (), **moving}
        self.exchange = Exchange(config, self._packing, self._trainable, network.inventory.classifier, small, ranks)

        # Set when a rank that computes on its CPU has its own gradients, and only waits for the others.
        self.cpu_is_free = threading.Event() if network.is_on_cpu and ranks.size > 1 and ranks.overlaps else None
        self._accumulation_step = GraphFunction(self._accumulate)
        self._gradients = self._compiled(self.gradients) if accumulation_steps > 1 else self._fused(self.gradients)
        self._whole_update = GraphFunction(self._last_micro_batch)
        self.penalty = tf.function(self.optimizer.penalty, jit_compile=self._execution.xla, autograph=False)

    def __call__(self, batches: Sequence[MicroBatch], inputs: StepInputs) -> StepResult:
        """Only the last micro-batch communicates. On a GPU, this returns while the weights are still being updated."""
        return StepResult(*self.run(batches, inputs).numpy().tolist())

    def run(self, batches: Sequence[MicroBatch], inputs: StepInputs) -> tf.Tensor:
        sums = None
        for batch in batches[:-1]:
            sums = self._accumulation_step(batch, sums, inputs)
        return self._whole_update(batches[-1], sums, inputs)

    def gradients(self, weights: Tensors, batch: MicroBatch, inputs: StepInputs) -> Tensors:
        """One micro-batch's share of the loss, the gradients and the batch statistics, packed like the variables."""
        return self._packing.pack(self._by_name(weights, batch, inputs))

    def _by_name(self, weights: Tensors, batch: MicroBatch, inputs: StepInputs) -> Tensors:
        config, scalars = self._config, inputs.scalars
        images, labels = self._network.normalise(batch.images), batch.labels
        if config.mixup:
            images, labels = mixup.mix(images, labels, scalars.mixup_lambda)
        statistics = BatchStatistics(self._ranks if self._execution.sync_bn and self._ranks.size > 1 else None)
        values = self._packing.unpack(weights)
        _, logits = self._network.apply(images, None if config.freeze_bn else statistics, values, batch.dropout_seed)
        loss = batch_loss(config.loss, logits, labels, inputs.class_weights) * self._weight
        # Scaling the loss, not the gradients, makes their sum the mean without another pass over memory.
        gradients = tf.gradients(loss * scalars.loss_scale, [values[name] for name in self._trainable])
        if all(gradient is None for gradient in gradients):
            raise UserError(f"the loss {config.loss.loss.name} has no gradient; use differentiable ops on the logits")
        if unused := [name for name, gradient in zip(self._trainable, gradients, strict=True) if gradient is None]:
            raise UserError(f"no gradient of the loss reaches {unused[0]}; use that layer's output, or remove it")
        gradients = list(map(tf.convert_to_tensor, gradients))  # that of a gather is sparse
        if self._execution.precision == "float16":
            gradients = [gradient / scalars.loss_scale for gradient in gradients]
        moving = {
            name: value if self._weight == 1 else value * self._weight for name, value in statistics.values.items()
        }
        plain_loss = batch_loss(replace(config.loss, positive_weights=()), logits, labels) * self._weight
        return {_LOSS: loss, _PLAIN_LOSS: plain_loss, **dict(zip(self._trainable, gradients, strict=True)), **moving}

    def weights(self) -> Tensors:
        return {name: variable.value() for name, variable in self._network.variables.items()}

    def _accumulate(self, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs) -> Tensors:
        return _added(sums, self._gradients(self.weights(), batch, inputs))

    def _last_micro_batch(self, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs) -> tf.Tensor:
        if self._ranks.size > 1:
            totals, computed_at = self.exchange.sum(self._messages(batch, sums, inputs), inputs.wire)
            if self.cpu_is_free:
                with tf.control_dependencies([computed_at]):
                    tf.numpy_function(self.cpu_is_free.set, [], [])
            means, figures = self._fused(self._unpack)(totals, inputs)
        else:
            means = self._accumulate(batch, sums, inputs)
            figures = self._fused(self.figures)(means)
        with tf.device("CPU"):
            on_host = tf.identity(figures)
            if self._ranks.size == 1:
                with tf.control_dependencies([on_host]):
                    computed_at = tf.timestamp()
            is_finite = tf.math.is_finite(on_host[1])
            result = tf.concat([tf.cast(on_host, tf.float64), [computed_at]], 0)
        # Deciding here, not in Python, lets a GPU go straight on to the update.
        tf.cond(is_finite, lambda: self._fused(self.update)(means, figures, inputs), lambda: None)
        return result

    def _messages(self, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs) -> Iterable[tf.Tensor]:
        def compute(fixed: tuple[Tensors, StepInputs], data: tuple[MicroBatch, Tensors | None]) -> list[tf.Tensor]:
            (weights, inputs), (batch, sums) = fixed, data
            own = self._by_name(weights, batch, inputs)
            return self.exchange.pack(_added(sums and self._packing.unpack(sums), own), inputs.wire)

        fixed = self.weights(), inputs._replace(columns=None)
        # Without Horovod nothing can overlap, and synchronised batch norm has its own sums in the backward pass.
        if self._ranks.overlaps and not self._execution.sync_bn:
            return in_segments(compute, fixed, (batch, sums), self._compiled)
        return self._fused(compute)(fixed, (batch, sums))

    def _unpack(self, totals: Sequence[tf.Tensor], inputs: StepInputs) -> tuple[Tensors, tf.Tensor]:
        means = self._packing.pack(self.exchange.unpack(totals, inputs.wire))
        return means, self.figures(means)

    def figures(self, means: Tensors) -> tf.Tensor:
        """The loss, the norm and the plain loss."""
        squares = 2 * tf.add_n([tf.nn.l2_loss(means[name]) for name in reversed(self._trainable_groups)])
        others = tf.concat([tf.reshape(means[name], [-1]) for name in means if name not in self._trainable_groups], 0)
        norm = tf.where(tf.math.is_finite(tf.reduce_sum(others)), tf.sqrt(squares), np.nan)
        return tf.stack([means[_LOSS], norm, means[_PLAIN_LOSS]])

    def update(self, means: Tensors, figures: tf.Tensor, inputs: StepInputs) -> None:
        scalars, variables = inputs.scalars, self._network.variables
        gradients = {name: means[name] for name in self._trainable_groups}
        statistics = {name: means[name] for name in means if name in variables and name not in gradients}
        if limit := self._config.optimizer.clip_grad_norm:
            factor = limit / tf.maximum(figures[1], limit)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        self.optimizer.apply(gradients, scalars.lr, scalars.number)
        _move_towards(variables, statistics, scalars.batch_norm_momentum)
        _move_towards(self.ema, {name: variables[name] for name in self.ema}, scalars.ema_momentum)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of its own. One that TensorFlow inlined would lose its place in the order."""
        xla = self._execution.xla
        return tf.function(function, jit_compile=xla, autograph=False, experimental_attributes={"_noinline": True})

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiled by XLA, or else just a part of the calling graph."""
        return self._compiled(function) if self._execution.xla else function


def moving_statistics(config: UpdateConfig, inventory: Inventory) -> list[str]:
    """Those that a step moves."""
    names = inventory.head if config.cache_features else inventory.shapes
    return [name for name in names if kind_of(name) in MOVING_STATISTICS and not config.freeze_bn]


def _added(sums: Tensors | None, own: Tensors) -> Tensors:
    return own if sums is None else {name: sums[name] + own[name] for name in own}


def _move_towards(variables: Mapping[str, tf.Variable], targets: Mapping[str, tf.Tensor], share: tf.Tensor) -> None:
    for name, target in targets.items():
        variable = variables[name]
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=share, delta=variable - target)
