"""Hold groups of tensors as one flat tensor each, since the host pays for every tensor that it hands to a device."""

import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np
import tensorflow as tf

from resnet.comm.buckets import Shapes, Tensors, flatten, unflatten_at_once

_TO_STORED, _FROM_STORED = (3, 0, 1, 2), (1, 2, 3, 0)


class Packing:
    """A group goes by the name of its first member. A tensor that is alone in its group keeps its shape.

    Each method takes whole groups, any number of them, and passes other names through.
    """

    def __init__(self, shapes: Shapes, group_key: Callable[[str], Hashable] | None = None) -> None:
        """With groups, a convolution's kernel is held as cuDNN reads it, OHWI, which spares two transposes."""
        self._turned = {
            name for name, shape in shapes.items() if group_key and len(shape) == 4 and name.endswith("/kernel")
        }
        self.shapes = {
            name: tuple(shape[axis] for axis in _TO_STORED) if name in self._turned else shape
            for name, shape in shapes.items()
        }
        groups: dict[Hashable, dict[str, tuple[int, ...]]] = {}
        for name, shape in self.shapes.items():
            groups.setdefault((group_key or str)(name), {})[name] = shape
        self.group_of = {name: next(iter(members)) for members in groups.values() for name in members}
        self._flat = {next(iter(members)): members for members in groups.values() if len(members) > 1}

    def pack(self, tensors: Mapping[str, tf.Tensor]) -> Tensors:
        return {
            name: flatten(tensors, self._flat[name]) if name in self._flat else tensor
            for name, tensor in tensors.items()
            if self.group_of.get(name, name) == name
        }

    def unpack(self, groups: Mapping[str, tf.Tensor]) -> Tensors:
        tensors = dict(groups)
        for name in filter(self._flat.__contains__, groups):
            tensors.update(unflatten_at_once(groups[name], self._flat[name]))
        return tensors

    def for_layers(self, tensors: Mapping[str, tf.Tensor]) -> Tensors:
        """Unpacked tensors, with the kernels as HWIO. Under XLA that moves nothing."""
        return {
            name: tf.transpose(each, _FROM_STORED) if name in self._turned else each for name, each in tensors.items()
        }

    def variables_of(self, arrays: Mapping[str, np.ndarray]) -> dict[str, tf.Variable]:
        """A variable for each group, from arrays as a checkpoint has them."""
        groups = dict.fromkeys(self.group_of.values())
        return {group: tf.Variable(self.array_of(group, arrays), dtype=tf.float32) for group in groups}

    def array_of(self, group: str, arrays: Mapping[str, np.ndarray], prefix: str = "") -> np.ndarray:
        """One group, from arrays as a checkpoint has them, whose names carry `prefix`."""
        members = [
            arrays[prefix + name].transpose(_TO_STORED) if name in self._turned else arrays[prefix + name]
            for name in self._flat.get(group, [group])
        ]
        return np.concatenate([each.ravel() for each in members]) if group in self._flat else members[0]

    def views_of(self, group: str, array: np.ndarray) -> dict[str, np.ndarray]:
        """The members of one group, as a checkpoint has them. Nothing is copied."""
        shapes = self._flat.get(group, {group: array.shape})
        pieces = np.split(array.reshape(-1), np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
        views = {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
        return {name: view.transpose(_FROM_STORED) if name in self._turned else view for name, view in views.items()}
