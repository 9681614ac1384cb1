"""A model's frozen backbones, each with its cached features. A network is built only once a picture needs it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from resnet.comm.world import World
from resnet.config.execution import InferenceSettings
from resnet.config.model import ModelSpec
from resnet.config.pictures import RgbConversion
from resnet.evaluation.cache.keys import backbone_key, entry_keys
from resnet.evaluation.cache.store import Places, Store
from resnet.images.views import MIRRORS
from resnet.model.backend import has_gpu, inference_kernels
from resnet.model.frozen import joined, kept_for, single_backbones
from resnet.model.network import Network
from resnet.model.structure import structure_of

_LEAST_BATCH, _MOST_BATCH, _PIXELS_ON_GPU = 16, 128, 64 * 224 * 224


def batch_size(spec: ModelSpec, has_gpu: bool) -> int:
    """The same on any number of ranks, since the size of a batch can change the last bits of its features."""
    return min(max(has_gpu * _PIXELS_ON_GPU // math.prod(spec.eval_shape), _LEAST_BATCH), _MOST_BATCH)


class Held(NamedTuple):
    """One backbone's features of some pictures. Both arrays begin with the axes [pictures, mirror images]."""

    maps: np.ndarray
    is_missing: np.ndarray


class Backbone:
    """Every rank must make it. Only rank 0 has a store."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        conversion: RgbConversion,
        world: World,
        places: Places,
        speed: InferenceSettings,
    ) -> None:
        self.spec, self._weights, self._speed = spec, weights, speed
        self._network: Network | None = None
        self._shape, self._kind = kept_for(spec)
        self.batch_size = batch_size(spec, all(world.allgather(has_gpu())))
        structure = structure_of(spec)
        in_backbone = structure.shapes.keys() - set(structure.head)
        self.cost = 1 + sum(math.prod(structure.shapes[name]) for name in in_backbone)  # This stands for its time.
        value_bytes = math.prod(self._shape[1:]) * np.dtype(self._kind).itemsize
        kernels = None if speed.precision == "float32" else inference_kernels(speed)
        rounding = f"{speed.precision} on {kernels.instruction_set}" if kernels else ""
        self.store = world.together(
            lambda: (
                Store(backbone_key(spec, weights, conversion, rounding), value_bytes, places) if world.is_root else None
            )
        )

    def build(self) -> Network:
        if not self._network:
            self._network = Network.frozen(
                dataclasses.replace(self.spec, eval_flips="none"), self._weights, self._speed
            )
        return self._network

    def lists(self, digests: list[bytes]) -> np.ndarray:
        """On rank 0, return which pictures seem to have all their entries."""
        assert self.store
        is_listed = self.store.lists(entry_keys(digests, self.spec.eval_flips))
        return np.asarray(is_listed.reshape(-1, self._shape[0]).all(axis=1))

    def look_up(self, digests: list[bytes]) -> Held:
        """On rank 0, return what is cached of these pictures, which must all differ."""
        assert self.store
        held = Held(np.zeros((len(digests), *self._shape), self._kind), np.ones((len(digests), self._shape[0]), bool))
        keys = entry_keys(digests, self.spec.eval_flips)
        places = {key: divmod(number, self._shape[0]) for number, key in enumerate(keys)}
        for key, value in self.store.read(keys):
            held.maps[places[key]] = np.frombuffer(value, self._kind).reshape(self._shape[1:])
            held.is_missing[places[key]] = False
        return held

    def compute(self, pixels: np.ndarray, held: Held) -> np.ndarray:
        """Return the pictures' maps, with the missing ones filled in."""
        maps = held.maps.copy()
        for mirror, axes in enumerate(MIRRORS[self.spec.eval_flips]):
            if len(rows := np.flatnonzero(held.is_missing[:, mirror])):
                batch = np.flip(pixels[rows], tuple(1 + axis for axis in axes))
                # TensorFlow's sums depend on the size of a batch, though not on its other pictures. Ours on neither.
                if not self.build().kernels:
                    batch = np.resize(batch, (self.batch_size, *batch.shape[1:]))
                maps[rows, mirror] = self.build().maps(batch)[: len(rows), 0]
        return maps

    def keep(self, digests: list[bytes], maps: np.ndarray, is_new: np.ndarray) -> None:
        """Numbers that are not finite may come from a failing device, and must not outlive it."""
        if self.store:
            entries = zip(entry_keys(digests, self.spec.eval_flips), maps.reshape(-1, *self._shape[1:]), strict=True)
            for (key, entry), is_wanted in zip(entries, is_new.flat, strict=True):
                if is_wanted and np.isfinite(entry).all():
                    self.store.add(key, entry.tobytes())


class Backbones:
    """Every rank must make it. Closing it saves what is new.

    A lower precision only stands in for float32, which is used unless every rank has our CPU kernels.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Mapping[str, np.ndarray],
        conversion: RgbConversion,
        world: World,
        places: Places | None = None,
        speed: InferenceSettings | None = None,
    ) -> None:
        self.spec, self.conversion = spec, conversion
        places, speed = places or Places(), speed or InferenceSettings()
        if speed.precision != "float32" and not all(world.allgather(bool(inference_kernels(speed)))):
            speed = dataclasses.replace(speed, precision="float32")
        self.precision = speed.precision
        self.each = [Backbone(*own, conversion, world, places, speed) for own in single_backbones(spec, weights)]
        self.stores = [backbone.store for backbone in self.each if backbone.store]

    def join(self, maps: list[np.ndarray]) -> np.ndarray:
        return joined(maps)

    def close(self) -> None:
        for store in self.stores:
            store.save()
