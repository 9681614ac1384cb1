"""Update rules, on TensorFlow's in-place kernels. `resnet.training.optimizer` holds their state and calls them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from resnet.parts.layers import Tensor
from resnet.parts.lazy import tf
from resnet.parts.registry import F, Part, Registry


class FusedUpdates(Protocol):
    """Our CPU kernels, which give the bits of a rule's two ops in one pass."""

    @property
    def apply_momentum(self) -> Callable[..., None]: ...

    @property
    def apply_adamw(self) -> Callable[..., None]: ...


class Update(NamedTuple):
    """One variable's part in a step."""

    name: str
    variable: Any
    slots: Mapping[str, Any]
    gradient: Tensor
    weight_decay: float
    lr: Tensor
    number: Tensor  # of this step, from 1
    kernels: FusedUpdates | None

    def decayed_gradient(self) -> Tensor:
        return self.weight_decay * self.variable + self.gradient if self.weight_decay else self.gradient

    def apply_momentum(self, gradient: Tensor, lr: Tensor, momentum: float) -> None:
        """v = momentum * v + gradient; w -= lr * v."""
        velocity = self.slots["momentum"].handle
        tf.raw_ops.ResourceApplyMomentum(
            var=self.variable.handle, accum=velocity, lr=lr, grad=gradient, momentum=momentum
        )


@dataclass(frozen=True)
class UpdateRule(Part):
    default_lr: float
    slots: tuple[str, ...]
    decouples_decay: bool
    is_layerwise: bool


OPTIMIZERS: Registry[UpdateRule] = Registry("optimizer", __name__, ("update",))


def register_optimizer(
    name: str,
    *,
    default_lr: float,
    slots: tuple[str, ...] = (),
    decouples_decay: bool = False,
    is_layerwise: bool = False,
) -> Callable[[F], F]:
    """Make `function(update)` the rule `--optimizer=name`. Each of its `slots` starts at zero and is checkpointed.

    A rule that `decouples_decay` adds no penalty to the loss. Unless it `is_layerwise`, it must work element by
    element, since under XLA many tensors share one variable.
    """
    return OPTIMIZERS.register(
        name, lambda function: UpdateRule(function, default_lr, slots, decouples_decay, is_layerwise)
    )
