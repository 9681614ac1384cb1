"""The Python API for a trained model."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.config.inference import WeightsSettings
from resnet.config.model import ModelSpec
from resnet.config.plugins import parse_names
from resnet.errors import UserError
from resnet.evaluation.activation import probabilities
from resnet.inference.selection import Label, Selector
from resnet.inference.weights import class_names, classifier, read_model
from resnet.model.inventory import inventory_of
from resnet.model.pretrained import Pretrained

__all__ = ["Label", "Model", "Picture", "load_model"]

# An image file's path, its bytes, or RGB pixels as uint8 [height, width, 3].
Picture = str | os.PathLike[str] | bytes | np.ndarray
Pictures = Picture | Iterable[Picture]
_Path = str | os.PathLike[str]


class Model:
    """Made by `load_model`. Each method takes one picture or many, and gives one entry for each.

    A picture that cannot be read raises UserError.
    """

    def __init__(self, pretrained: Pretrained) -> None:
        threads = start_tensorflow().threads
        from resnet.inference.engine import Engine

        self.spec: ModelSpec = pretrained.spec
        self.class_names: tuple[str, ...] = class_names(self.spec)
        self._engine = Engine(pretrained, threads)
        self._feature_count = inventory_of(self.spec).feature_count
        self._description = dataclasses.replace(pretrained, weights={})

    def predict(
        self,
        pictures: Pictures,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        thresholds: str | os.PathLike[str] | None = None,
        batch_size: int = 32,
    ) -> list[list[Label]]:
        """Each picture's labels, best first. The options are the flags of `resnet predict`."""
        classifier(self._description)
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k is {top_k}; use at least 1")
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"threshold is {threshold}; use a number from 0 to 1")
        selector = Selector(self._description, top_k, threshold, thresholds)
        return [labels for _, logits in self._run(pictures, batch_size) for labels in selector.labels(logits)]

    def scores(self, pictures: Pictures, *, batch_size: int = 32) -> np.ndarray:
        """Sigmoid or softmax scores, as the model was trained: [pictures, classes]."""
        classifier(self._description)
        parts = [probabilities(logits, self.spec.activation) for _, logits in self._run(pictures, batch_size)]
        return np.concatenate([np.empty((0, self.spec.class_num)), *parts], dtype=np.float32)

    def features(self, pictures: Pictures, *, batch_size: int = 32) -> np.ndarray:
        """The backbone's feature map, averaged: [pictures, channels]."""
        parts = [features for features, _ in self._run(pictures, batch_size)]
        return np.concatenate([np.empty((0, self._feature_count), np.float32), *parts])

    def _run(self, pictures: Pictures, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        def refuse(item: tuple[int, object], reason: str) -> None:
            name = item[1] if isinstance(item[1], str | os.PathLike) else f"picture {item[0]}"
            raise UserError(f"cannot read {name}: {reason}")

        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}; use at least 1")
        for _, features, logits in self._engine.run(
            enumerate(_each(pictures)), lambda item: item[1], batch_size, refuse
        ):
            yield features, logits


def load_model(
    path: str | os.PathLike[str],
    *,
    dictionary: str | os.PathLike[str] | None = None,
    plugins: _Path | Sequence[_Path] = (),
) -> Model:
    """Load a model folder, a checkpoint (ours or the original's), timm's safetensors, or "hf:NAME".

    `plugins` are files or modules to import first, for a model whose backbone or head is your own.
    """
    names = os.fspath(dictionary) if dictionary else None
    return Model(read_model(WeightsSettings(model_dir=os.fspath(path), dictionary=names, plugins=parse_names(plugins))))


def _each(pictures: Pictures) -> Iterable[object]:
    if isinstance(pictures, np.ndarray):
        return pictures if pictures.ndim == 4 or pictures.dtype.kind in "OU" else [pictures]
    return [pictures] if isinstance(pictures, str | bytes) or not isinstance(pictures, Iterable) else pictures
