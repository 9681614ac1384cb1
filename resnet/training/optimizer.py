"""The optimiser's state and weight decay. `resnet.parts.optimizers` has the update rules."""

from collections.abc import Hashable, Mapping

import tensorflow as tf

from resnet.config.resolved import Run
from resnet.parts.optimizers import OPTIMIZERS, FusedUpdates, Update


def parameter_group(run: Run, name: str) -> Hashable:
    """Variables with the same answer get the same rule, element by element, and may be updated as one."""
    is_alone = OPTIMIZERS[run.optimizer.name].is_layerwise and name.endswith("/kernel")
    return name if is_alone else _weight_decay(run, name)


def _weight_decay(run: Run, name: str) -> float:
    return run.settings.weight_decay * (run.settings.bn_weight_decay if name.endswith(("/gamma", "/beta")) else 1)


class Optimizer:
    """Every slot exists from the start, on every rank. A parameter group goes by the name of any of its members."""

    def __init__(
        self,
        run: Run,
        variables: Mapping[str, tf.Variable],
        kernels: FusedUpdates | None = None,
        rate_factors: Mapping[str, float] | None = None,
    ) -> None:
        self._kernels = kernels
        self._rate_factors = rate_factors or {}
        self._rule = run.optimizer
        self.variables = variables
        self._decays = {name: _weight_decay(run, name) for name in variables}
        self.slots = {
            slot: {name: tf.Variable(tf.zeros(variable.shape)) for name, variable in variables.items()}
            for slot in OPTIMIZERS[run.optimizer.name].slots
        }

    def apply(self, gradients: Mapping[str, tf.Tensor], lr: tf.Tensor, number: tf.Tensor) -> None:
        """`number` is that of this step, from 1."""
        rule = OPTIMIZERS.bind(self._rule)
        for name, gradient in gradients.items():
            variable, slots = self.variables[name], {slot: each[name] for slot, each in self.slots.items()}
            factor = self._rate_factors.get(name, 1)
            rate = lr if factor == 1 else lr * factor
            rule(Update(name, variable, slots, gradient, self._decays[name], rate, number, self._kernels))

    def penalty(self) -> tf.Tensor:
        """Return the term of the loss whose gradient is weight decay."""
        decays = {} if OPTIMIZERS[self._rule.name].decouples_decay else self._decays
        terms = (decay * tf.nn.l2_loss(self.variables[name]) for name, decay in decays.items() if decay)
        return tf.add_n([tf.zeros([]), *terms])
