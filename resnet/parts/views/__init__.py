"""Views, which fit a picture of any shape to the network's input. `resnet.images.views` turns one into pixels."""

from collections.abc import Callable

from resnet.parts.registry import F, Part, Registry

VIEWS: Registry[Part] = Registry("view", __name__, ("ops", "sides", "shape"))


def register_view(name: str) -> Callable[[F], F]:
    """Make `function(ops, sides, shape)` the view `--view=name`.

    `sides` is the picture's height and width, and `shape` the input's. It returns two more such pairs: the centre to
    cut from the picture, and what to resize that to. The rest of the input is grey. `sides` may be a tensor of
    TensorFlow or ONNX, so use only + - * / and `ops.minimum`, `maximum`, `reduce_min` and `reduce_max` on it.
    """
    return VIEWS.register(name, Part)
