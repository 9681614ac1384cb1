"""One update as one graph: compute gradients, sum them over ranks, and apply them if they are finite."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from resnet.comm.buckets import Columns, scale_for_half
from resnet.comm.collectives import Collectives, SingleRank
from resnet.comm.flat import Tensors
from resnet.config.resolved import UpdateConfig
from resnet.errors import UserError
from resnet.inputs.augmentation import apply_batched
from resnet.model.layers import BatchStatistics
from resnet.model.matmul import tensor_float_32
from resnet.model.network import Network
from resnet.model.structure import MOVING_STATISTICS, Structure
from resnet.model.variables import kind_of, trainable_names
from resnet.objective import mixup
from resnet.objective.loss import batch_loss
from resnet.objective.optimizer import Optimizer
from resnet.training.update.exchange import Exchange
from resnet.training.update.rates import rate_factors
from resnet.training.update.segments import Segments
from resnet.training.update.tracing import GraphFunction

_LOSS, _PLAIN_LOSS = "loss", "plain_loss"
UNKNOWN_NORM = -1.0


class Scalars(NamedTuple):
    mixup_lambda: Any
    loss_scale: Any
    last_norm: Any  # of the last update's gradients; UNKNOWN_NORM if the host does not have it yet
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


class StepResult(NamedTuple):
    loss: float  # the mean over the global batch
    norm: float  # of the gradients; not finite if anything in the step was not, and then nothing has changed
    plain_loss: float  # with every class at a weight of 1, as in validation


class MicroBatch(NamedTuple):
    """What one forward and backward pass takes. Gradients accumulate over those of a step."""

    images: Any
    labels: Any
    dropout_seed: Any = None
    draws: Any = None  # for the augmentations that are left to the step


class Step:
    """With --xla, all arithmetic is in programs that XLA compiles; collectives stay in the graph that calls them.

    A step may be started before the host has the last one's result. If that one was skipped, so is this one.
    """

    def __init__(self, config: UpdateConfig, network: Network, ranks: Collectives) -> None:
        self._config, self._execution, accumulation_steps = config, config.execution, config.batch.accumulation_steps
        self._xla = config.execution.paths.xla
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
        moving = {name: shapes[name] for name in moving_statistics(config, network.structure)}
        if config.freeze_stages and not moving.keys() - network.structure.head:
            network.fold_all_but([*self._trainable, *moving])
        small = {_LOSS: (), _PLAIN_LOSS: (), **moving}
        self.exchange = Exchange(
            config, self._packing, self._trainable, network.structure.classifier, small, ranks.size
        )

        self.last_norm = tf.Variable(0.0)
        # A rank that computes on its CPU calls this once it has its own gradients, and only waits for the others.
        self.on_computed: Callable[[], None] = lambda: None
        self.tells_when_computed = network.is_on_cpu and ranks.size > 1 and ranks.overlaps
        self._accumulate = GraphFunction(self._fused(self._add_gradients))
        self._finish = GraphFunction(functools.partial(self._last_micro_batch, ranks))
        self._rehearse = GraphFunction(functools.partial(self._last_micro_batch, SingleRank()))
        self._alone, self._apply_totals = self._fused(self._alone_in_one), self._fused(self._unpack_and_apply)
        # Without Horovod nothing can overlap, and synchronised batch norm has its own sums in the backward pass.
        is_cut = ranks.overlaps and not self._execution.sync_bn
        self._messages = Segments(self._packed, self._compiled, self._xla) if is_cut else self._fused(self._packed)
        self.penalty = tf.function(self.optimizer.penalty, jit_compile=self._xla, autograph=False)

    def run(self, batches: Sequence[MicroBatch], inputs: StepInputs, rehearses: bool = False) -> tuple[Any, Any]:
        """Returns a StepResult's numbers on the device, and when this rank had its own gradients if there are others.

        A GPU may still be at work then. Only the last micro-batch communicates, and in a rehearsal none does.
        """
        with tensor_float_32(self._execution.paths.tf32):
            sums = None
            for batch in batches[:-1]:
                sums = self._accumulate(batch, sums, inputs)
            return (self._rehearse if rehearses else self._finish)(batches[-1], sums, inputs)

    def gradients(self, weights: Tensors, batch: MicroBatch, inputs: StepInputs) -> Tensors:
        """One micro-batch's share of the loss, the gradients and the batch statistics, packed like the variables."""
        return self._packing.pack(self._by_name(weights, batch, inputs))

    def _by_name(self, weights: Tensors, batch: MicroBatch, inputs: StepInputs) -> Tensors:
        config, scalars = self._config, inputs.scalars
        pixels = apply_batched(config.augmentations, batch.images, batch.draws)
        images, labels = self._network.normalise(pixels), batch.labels
        if config.mixup:
            images, labels = mixup.mix(images, labels, scalars.mixup_lambda)
        across = self._ranks if self._execution.sync_bn and self._ranks.size > 1 else None
        statistics = BatchStatistics(across, self._weight)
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
        moving = statistics.values
        plain_loss = batch_loss(replace(config.loss, positive_weights=()), logits, labels) * self._weight
        return {_LOSS: loss, _PLAIN_LOSS: plain_loss, **dict(zip(self._trainable, gradients, strict=True)), **moving}

    def weights(self) -> Tensors:
        return {name: variable.value() for name, variable in self._network.variables.items()}

    def _add_gradients(self, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs) -> Tensors:
        return _added(sums, self.gradients(self.weights(), batch, inputs))

    def _last_micro_batch(
        self, ranks: Collectives, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        if self._ranks.size == 1:
            return self._alone(batch, sums, inputs), None
        fixed = self.weights(), self.last_norm.value(), inputs._replace(columns=None)
        totals, computed_at = self.exchange.sum(self._messages(fixed, (batch, sums)), inputs.columns, ranks)
        if self.tells_when_computed:
            with tf.control_dependencies([computed_at]):
                tf.numpy_function(lambda: self.on_computed(), [], [])
        return self._apply_totals(totals, inputs._replace(columns=None)), computed_at

    def _alone_in_one(self, batch: MicroBatch, sums: Tensors | None, inputs: StepInputs) -> tf.Tensor:
        means = self._add_gradients(batch, sums, inputs)
        if self._xla:  # which would otherwise take the flat tensors apart again, and start a kernel for each piece
            means = dict(zip(means, xla.optimization_barrier(*means.values()), strict=True))
        return self.apply(means, inputs)

    def _packed(self, fixed: tuple[Tensors, tf.Tensor, StepInputs], data: tuple[MicroBatch, Tensors | None]) -> Any:
        (weights, last_norm, inputs), (batch, sums) = fixed, data
        own = _added(sums and self._packing.unpack(sums), self._by_name(weights, batch, inputs))
        return self.exchange.pack(own, scale_for_half(_known_or(last_norm, inputs)))

    def _unpack_and_apply(self, totals: Sequence[tf.Tensor], inputs: StepInputs) -> tf.Tensor:
        means = self.exchange.unpack(totals, scale_for_half(_known_or(self.last_norm, inputs)))
        return self.apply(self._packing.pack(means), inputs)

    def apply(self, means: Tensors, inputs: StepInputs) -> tf.Tensor:
        """Update if the norm is finite. Deciding that on the device spares a GPU the wait for its host."""
        figures = self.figures(means)
        norm = tf.where(tf.math.is_finite(_known_or(self.last_norm, inputs)), figures[1], np.nan)
        self.last_norm.assign(norm, read_value=False)
        if self._xla:  # in which a branch would stop the card and split its CUDA graph
            changed = [self._network.variables[name] for name in means if name in self._network.variables]
            changed += [each for group in (self.ema, *self.optimizer.slots.values()) for each in group.values()]
            before = [variable.value() for variable in changed]
            self.update(means, norm, inputs)
            for variable, old in zip(changed, before, strict=True):
                variable.assign(tf.where(tf.math.is_finite(norm), variable, old), read_value=False)
        else:
            tf.cond(tf.math.is_finite(norm), lambda: self.update(means, norm, inputs), lambda: None)
        return tf.stack([figures[0], norm, figures[2]])

    def figures(self, means: Tensors) -> tf.Tensor:
        """The loss, the norm and the plain loss."""
        squares = 2 * tf.add_n([tf.nn.l2_loss(means[name]) for name in reversed(self._trainable_groups)])
        others = tf.concat([tf.reshape(means[name], [-1]) for name in means if name not in self._trainable_groups], 0)
        norm = tf.where(tf.math.is_finite(tf.reduce_sum(others)), tf.sqrt(squares), np.nan)
        return tf.stack([means[_LOSS], norm, means[_PLAIN_LOSS]])

    def update(self, means: Tensors, norm: tf.Tensor, inputs: StepInputs) -> None:
        scalars, variables = inputs.scalars, self._network.variables
        gradients = {name: means[name] for name in self._trainable_groups}
        statistics = {name: means[name] for name in means if name in variables and name not in gradients}
        if limit := self._config.optimizer.clip_grad_norm:
            factor = limit / tf.maximum(norm, limit)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        self.optimizer.apply(gradients, scalars.lr, scalars.number)
        _move_towards(variables, statistics, scalars.batch_norm_momentum)
        _move_towards(self.ema, {name: variables[name] for name in self.ema}, scalars.ema_momentum)

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of its own. One that TensorFlow inlined would lose its place in the order."""
        return tf.function(
            function, jit_compile=self._xla, autograph=False, experimental_attributes={"_noinline": True}
        )

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiled by XLA, or else just a part of the calling graph."""
        return self._compiled(function) if self._xla else function


def moving_statistics(config: UpdateConfig, structure: Structure) -> list[str]:
    """Those that a step moves."""
    names = structure.head if config.cache_features else structure.shapes
    return [name for name in names if kind_of(name) in MOVING_STATISTICS and not config.freeze_bn]


def _known_or(on_device: tf.Tensor, inputs: StepInputs) -> tf.Tensor:
    """The last step's norm."""
    return tf.where(inputs.scalars.last_norm == UNKNOWN_NORM, on_device, inputs.scalars.last_norm)


def _added(sums: Tensors | None, own: Tensors) -> Tensors:
    return own if sums is None else {name: sums[name] + own[name] for name in own}


def _move_towards(variables: Mapping[str, tf.Variable], targets: Mapping[str, tf.Tensor], share: tf.Tensor) -> None:
    for name, target in targets.items():
        variable = variables[name]
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=share, delta=variable - target)
