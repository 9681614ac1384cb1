"""Layouts of a mosaic: where its pictures lie. `resnet.inputs.augmentation` fills them and unites their labels."""

from collections.abc import Callable

from resnet.parts.registry import F, Part, Registry

MOSAICS: Registry[Part] = Registry("mosaic", __name__, ("height", "width"))


def register_mosaic(name: str) -> Callable[[F], F]:
    """Make `function(height, width)` the layout `--mosaic_layout=name`.

    For an input of that size, it returns a tile for each picture: its top, left, bottom and right, in pixels.
    """
    return MOSAICS.register(name, Part)
