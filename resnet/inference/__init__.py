"""The Python API for a trained model. The other modules hold what the commands that use a model share."""

import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, cast

import numpy as np
from PIL import Image, ImageOps

from resnet.comm.runtime import start_tensorflow
from resnet.config.execution import InferenceSettings
from resnet.config.inference import WeightsSettings
from resnet.config.model import ModelSpec
from resnet.config.shared import parse_names
from resnet.errors import UserError
from resnet.evaluation.activation import probabilities
from resnet.images import BadImage
from resnet.images.channels import ends_of
from resnet.inference.listing import in_folder, whole_picture
from resnet.inference.selection import ExplainedSelector, Label, Selector
from resnet.inference.weights import class_names, classifier, read_model
from resnet.model.pretrained import Pretrained
from resnet.model.structure import structure_of

__all__ = ["Explanation", "Label", "Model", "Picture", "list_images", "load_model"]

# An image file's path, its bytes, a Pillow image, or RGB pixels as uint8 [height, width, 3].
Picture = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Pictures = Picture | Iterable[Picture]
_Path = str | os.PathLike[str]
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclasses.dataclass(frozen=True)
class Explanation(Label):
    heat: np.ndarray = dataclasses.field(compare=False, repr=False)  # float32 [height, width], from 0 to 1


class Model:
    """Made by `load_model`. Each method takes one picture or many, and gives one entry for each.

    A folder stands for the pictures of `list_images`. A picture that cannot be read raises UserError.
    """

    def __init__(self, pretrained: Pretrained, settings: InferenceSettings | None = None) -> None:
        threads = start_tensorflow().threads
        from resnet.inference.engine import Engine

        self.spec: ModelSpec = pretrained.spec
        self.class_names: tuple[str, ...] = class_names(self.spec)
        self._engine = Engine(pretrained, threads, settings=settings)
        self._feature_count = structure_of(self.spec).feature_count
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
        self._check(top_k, threshold)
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

    def explain(
        self,
        pictures: Pictures,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        thresholds: str | os.PathLike[str] | None = None,
        classes: str | Sequence[str | int] | None = None,
    ) -> list[list[Explanation]]:
        """Each picture's predicted labels, with a heat map of its size. The options are those of `resnet explain`."""
        self._check(top_k, threshold)
        selector, explained = ExplainedSelector(self._description, top_k, threshold, thresholds, classes), []
        for item in enumerate(_each(pictures, self.spec)):
            try:
                _, heats = self._engine.explain(_readable(item), selector.of_image)
            except BadImage as error:
                _refuse(item, str(error))
            explained.append([Explanation(label.index, label.name, label.score, heat) for label, heat in heats])
        return explained

    def _check(self, top_k: int | None, threshold: float | None) -> None:
        classifier(self._description)
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k is {top_k}; use at least 1")
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"threshold is {threshold}; use a number from 0 to 1")

    def _run(self, pictures: Pictures, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}; use at least 1")
        for _, features, logits in self._engine.run(
            enumerate(_each(pictures, self.spec)), _readable, batch_size, _refuse
        ):
            yield features, logits


def load_model(
    path: str | os.PathLike[str],
    *,
    dictionary: str | os.PathLike[str] | None = None,
    plugins: _Path | Sequence[_Path] = (),
    checkpoint: str | int | None = None,
    precision: str = "float32",
    xla: bool | None = None,
    activation: str | None = None,
    view: str | None = None,
    interpolation: str | None = None,
) -> Model:
    """Load a model folder, a checkpoint (ours or the original's), timm's safetensors, or "hf:NAME".

    `plugins` are files or modules to import first, for a model whose backbone or head is your own. `checkpoint` is
    "best", "last" or a step. The other arguments are the flags of `resnet predict`.
    """
    speed = InferenceSettings(precision=precision, xla=xla)
    names = os.fspath(dictionary) if dictionary else None
    which = None if checkpoint is None else str(checkpoint)
    settings = WeightsSettings(
        model_dir=os.fspath(path),
        checkpoint=which,
        dictionary=names,
        plugins=parse_names(plugins),
        activation=activation,
        view=view,
        interpolation=interpolation,
    )
    return Model(read_model(settings), speed)


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The pictures in a folder and below it, in the order in which `Model` and `resnet predict` take them."""
    if not (paths := [entry.path for entry in in_folder(Path(folder))]):
        raise UserError(f"{folder} holds no images; check the path")
    return paths


def _each(pictures: Pictures, spec: ModelSpec) -> Iterator[object]:
    ends = ends_of(spec.conversion.channels)
    is_one = isinstance(pictures, str | bytes) or not isinstance(pictures, Iterable)
    if isinstance(pictures, np.ndarray):
        is_one = pictures.ndim != 4 and pictures.dtype.kind not in "OU"
    for each in [pictures] if is_one else cast(Iterable[object], pictures):
        if not isinstance(each, str | os.PathLike):
            yield each
            continue
        paths = list_images(each) if os.path.isdir(each) else [each]  # noqa: PTH112 (false for any odd path)
        yield from dict.fromkeys(whole_picture(os.fspath(path), ends) for path in paths) if ends else paths


def _readable(item: tuple[int, object]) -> object:
    """A Pillow image becomes a file without loss, so that its depth and transparency count as a file's do."""
    if not isinstance(item[1], Image.Image):
        return item[1]
    try:
        image, file = ImageOps.exif_transpose(item[1]), io.BytesIO()
        if image.mode in _MODES_OF_PNG:
            image.save(file, "PNG", compress_level=0)
        else:
            image.save(file, "TIFF", compression="raw")
    except (OSError, ValueError) as error:
        _refuse(item, str(error))
    return file.getvalue()


def _refuse(item: tuple[int, object], reason: str) -> NoReturn:
    name = item[1] if isinstance(item[1], str | os.PathLike) else f"picture {item[0]}"
    raise UserError(f"cannot read {name}: {reason}") from None
