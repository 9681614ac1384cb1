"""Losses. `resnet.training.loss` smooths the labels, masks the ignored ones and reduces."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from resnet.errors import UserError
from resnet.parts.registry import F, Part, Registry

MASK = "mask"  # a parameter of this name gets 1 where the label is known, and 0 where it is ignored
_NAMES_OF_LABELS = ("label", "labels", "target", "targets", "y_true")


@dataclass(frozen=True)
class Loss(Part):
    activation: str
    mlimages_weights: bool


LOSSES: Registry[Loss] = Registry("loss", __name__, ("logits", "labels"))


def register_loss(name: str, *, activation: str = "sigmoid", mlimages_weights: bool = False) -> Callable[[F], F]:
    """Make `function(logits, labels)` the loss `--loss=name`. It returns a cost for each image and class.

    `activation` turns the trained model's logits into scores. With `mlimages_weights`, each class's cost is
    weighted as in the ML-Images loss.
    """
    if activation not in ("sigmoid", "softmax"):
        raise UserError(f"the loss {name} has activation={activation!r}; use 'sigmoid' or 'softmax'")

    def describe(function: Callable[..., Any]) -> Loss:
        if (first := next(iter(inspect.signature(function).parameters))) in _NAMES_OF_LABELS:
            raise UserError(f"the loss {name} takes {first} first, as Keras does; take (logits, labels) instead")
        return Loss(function, activation, mlimages_weights)

    return LOSSES.register(name, describe)
