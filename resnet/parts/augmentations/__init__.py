"""Augmentations of one image, after its crop and resize. `resnet.inputs.augmentation` gives each its random stream."""

from collections.abc import Callable

from resnet.parts.registry import F, Part, Registry

AUGMENTATIONS: Registry[Part] = Registry("augmentation", __name__, ("image", "random"))


def register_augmentation(name: str) -> Callable[[F], F]:
    """Make `function(image, random)` the augmentation `--augmentations=name`.

    It takes and returns uint8 RGB of [height, width, 3], and may change the image in place. `random` is a
    `numpy.random.RandomState` that depends only on the seed, the name and the sample's place in the stream.
    """
    return AUGMENTATIONS.register(name, Part)
