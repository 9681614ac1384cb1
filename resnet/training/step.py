"""The graphs of one update: compute gradients, sum them over ranks, and apply them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from resnet.comm.buckets import sum_in_buckets
from resnet.comm.collectives import Collectives
from resnet.config.train import TrainConfig
from resnet.model.architectures import stage_of
from resnet.model.layers import BatchStatistics
from resnet.model.network import Network
from resnet.model.variables import MOVING_STATISTICS, NORM_VARIABLES, kind_of
from resnet.objective import losses, mixup
from resnet.objective.optimizers import Optimizer

Tensors = dict[str, tf.Tensor]
_LOSS, _SOUNDNESS = "loss", "soundness"


class StepInputs(NamedTuple):
    """What is the same for every pass and rank of a step."""

    class_weights: np.ndarray
    mixup_share: np.ndarray
    loss_scale: np.ndarray
    half_scale: np.ndarray


class Reduced(NamedTuple):
    """Means over the global batch, the same on every rank."""

    gradients: Tensors
    statistics: Tensors
    loss: tf.Tensor
    norm: tf.Tensor  # of the gradients; not finite if anything in the step was not
    computed_at: tf.Tensor  # when this rank had its own gradients, before waiting for any other


def trainable_names(config: TrainConfig, names: Sequence[str]) -> list[str]:
    fixed_kinds = NORM_VARIABLES if config.freeze_bn else MOVING_STATISTICS
    first_stage = config.freeze_stages + 1 if config.freeze_stages else 0
    return [name for name in names if kind_of(name) not in fixed_kinds and stage_of(name) >= first_stage]


class Step:
    """`reduce` changes nothing, so its caller can look at the result before calling `apply`."""

    def __init__(self, config: TrainConfig, network: Network, ranks: Collectives, passes: int = 1) -> None:
        self._config = config
        self._network = network
        self._ranks = ranks
        self._share = 1 / (passes * ranks.size)
        self._trainable = {name: network.variables[name] for name in trainable_names(config, list(network.variables))}
        self.optimizer = Optimizer(config, self._trainable, network.kernels.push if network.kernels else None)
        self.averages = {name: tf.Variable(value) for name, value in network.variables.items() if config.ema_decay}

        # XLA compiles the computation only; collectives stay outside, in the function that calls it.
        compute = tf.function(self.compute, jit_compile=bool(config.xla), autograph=False)
        self._first_pass = compute
        self._pass = compute if config.xla or passes > 1 else self.compute
        self._next_pass = tf.function(self._accumulate, autograph=False)
        self._last_pass = tf.function(self._accumulate_and_reduce, autograph=False)
        self._apply = tf.function(self._update, jit_compile=bool(config.xla), autograph=False)
        self.penalty = tf.function(self.optimizer.penalty, autograph=False)

    def reduce(self, batches: Sequence[tuple[tf.Tensor, np.ndarray]], inputs: StepInputs) -> Reduced:
        """Only the last pass communicates."""
        sums = None
        for batch in batches[:-1]:
            sums = self._first_pass(*batch, inputs) if sums is None else self._next_pass(sums, *batch, inputs)
        return self._last_pass(sums, *batches[-1], inputs)

    def apply(self, reduced: Reduced, rate: float, count: int, norm_decay: float, average_decay: float) -> None:
        numbers = np.array([rate, count, 1 - norm_decay, 1 - average_decay], np.float32)
        self._apply(reduced.gradients, reduced.statistics, reduced.norm, numbers)

    def compute(self, images: tf.Tensor, labels: tf.Tensor, inputs: StepInputs) -> Tensors:
        """This pass's share of the loss, of every gradient and of every batch statistic, by variable name."""
        config = self._config
        images = self._network.normalise(images)
        if config.mixup:
            images, labels = mixup.mix(images, labels, inputs.mixup_share)
        statistics = BatchStatistics(self._ranks if config.sync_bn and self._ranks.size > 1 else None)
        values = {name: variable.value() for name, variable in self._network.variables.items()}
        _, logits = self._network.apply(images, None if config.freeze_bn else statistics, values)
        loss = losses.batch_loss(config, logits, labels, inputs.class_weights) * self._share
        # Scaling the loss, not the gradients, makes their sum the mean without another pass over memory.
        gradients = tf.gradients(loss * inputs.loss_scale, [values[name] for name in self._trainable])
        moving = {name: value if self._share == 1 else value * self._share for name, value in statistics.values.items()}
        return {_LOSS: loss, **dict(zip(self._trainable, gradients, strict=True)), **moving}

    def _accumulate(self, sums: Tensors | None, images: tf.Tensor, labels: tf.Tensor, inputs: StepInputs) -> Tensors:
        own = self._pass(images, labels, inputs)
        return own if sums is None else {name: sums[name] + own[name] for name in sorted(own)}

    def _accumulate_and_reduce(
        self, sums: Tensors | None, images: tf.Tensor, labels: tf.Tensor, inputs: StepInputs
    ) -> Reduced:
        sums = self._accumulate(sums, images, labels, inputs)
        gradients = {name: sums[name] for name in reversed(self._trainable)}
        small = {name: sums[name] for name in sorted(sums) if name not in gradients}
        if self._config.precision == "float16":
            gradients = {name: gradient / inputs.loss_scale for name, gradient in gradients.items()}
        with tf.control_dependencies(list(gradients.values())), tf.device("CPU"):
            computed_at = tf.timestamp()

        half_scale = inputs.half_scale if self._config.compression == "fp16" and self._ranks.size > 1 else None
        if half_scale is not None:  # compression clips, which would hide an infinity
            small[_SOUNDNESS] = _squares(gradients)
        with tf.control_dependencies([] if self._ranks.overlaps else [computed_at]):
            gradients = sum_in_buckets(self._ranks, gradients, "gradients", half_scale)
            small = sum_in_buckets(self._ranks, small, "statistics")
        everything_else = tf.reduce_sum(tf.concat([tf.reshape(tensor, [-1]) for tensor in small.values()], 0))
        norm = tf.where(tf.math.is_finite(everything_else), tf.sqrt(_squares(gradients)), np.nan)
        statistics = {name: value for name, value in small.items() if name in self._network.variables}
        return Reduced(gradients, statistics, small[_LOSS], norm, computed_at)

    def _update(self, gradients: Tensors, statistics: Tensors, norm: tf.Tensor, numbers: tf.Tensor) -> None:
        rate, count, norm_pace, average_pace = tf.unstack(numbers)
        if limit := self._config.clip_grad_norm:
            factor = limit / tf.maximum(norm, limit)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        self.optimizer.apply(gradients, rate, count)
        _move_towards(self._network.variables, statistics, norm_pace)
        _move_towards(self.averages, {name: self._network.variables[name] for name in self.averages}, average_pace)


def _squares(tensors: Tensors) -> tf.Tensor:
    return 2 * tf.add_n([tf.nn.l2_loss(tensor) for tensor in tensors.values()])


def _move_towards(variables: Mapping[str, tf.Variable], targets: Mapping[str, tf.Tensor], pace: tf.Tensor) -> None:
    for name, target in targets.items():
        variable = variables[name]
        tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=pace, delta=variable - target)
