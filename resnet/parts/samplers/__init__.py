"""Samplers, which say how often each picture is drawn. `resnet.inputs.sampling` makes an order of that."""

from collections.abc import Callable

from resnet.parts.registry import F, Part, Registry

SAMPLERS: Registry[Part] = Registry("sampler", __name__, ("rarest", "counts"))
UNIFORM = "uniform"


def register_sampler(name: str) -> Callable[[F], F]:
    """Make `function(rarest, counts)` the sampler `--sampler=name`.

    `rarest` has the number of each picture's rarest class, and `counts` the number of pictures in each class. It
    returns a weight for each picture, in proportion to which that picture is drawn.
    """
    return SAMPLERS.register(name, Part)
