"""A trained model in Python."""

import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from PIL import Image, ImageOps

from resnet.api import calls, tables
from resnet.api.evaluation import READING, Evaluation, evaluate, refuse_changes
from resnet.comm.runtime import start_tensorflow
from resnet.config.execution import InferenceSettings
from resnet.config.export import ExportConfig
from resnet.config.fit import FitFlags
from resnet.config.inference import EvaluateConfig, WeightsSettings
from resnet.config.model import ModelSpec
from resnet.config.shared import parse_names
from resnet.errors import UserError, suggestion
from resnet.evaluation.activation import probabilities
from resnet.export import export
from resnet.images import BadImage
from resnet.images.channels import ends_of
from resnet.images.faults import check_size
from resnet.images.jpeg import ORIENTATION_TAG
from resnet.images.paths import find_image
from resnet.inference.listing import LIST_SUFFIXES, in_folder, located, read_list, whole_picture
from resnet.inference.selection import ExplainedSelector, Label, Prediction, Selector, Thresholds
from resnet.inference.weights import class_names, classifier, describe, read_model
from resnet.model.pretrained import Pretrained
from resnet.model.structure import structure_of
from resnet.progress import ProgressBar

# An image file's path, its bytes, a Pillow image, or RGB pixels as uint8 [height, width, 3].
Picture = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Pictures = Picture | Iterable[Picture]
_Path = str | os.PathLike[str]
_PLAIN_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


@dataclasses.dataclass(frozen=True)
class Explanation(Label):
    heat: np.ndarray = dataclasses.field(compare=False, repr=False)  # float32 [height, width], from 0 to 1


class Model:
    """Made by `fit` or `load_model`. Each method that takes pictures takes one or many, and gives one entry for each.

    A folder stands for the pictures of `list_images`, and a table or a list file for those in its rows. There `images`
    is the folder that paths count from. A picture that cannot be read raises UserError.
    """

    def __init__(self, pretrained: Pretrained, settings: InferenceSettings | None = None, model_dir: str = "") -> None:
        threads = start_tensorflow().threads
        from resnet.inference.engine import Engine

        self.spec: ModelSpec = pretrained.spec
        self.class_names: tuple[str, ...] = class_names(self.spec)
        self.model_dir = os.path.abspath(model_dir) if os.path.exists(model_dir) else model_dir  # noqa: PTH100, PTH110
        self.flags_unfamiliar = bool(pretrained.unfamiliar)
        self._engine = Engine(pretrained, threads, settings=settings)
        self._feature_count = structure_of(self.spec).feature_count
        self._description, self._reading = pretrained, dict[str, Any]()

    def __repr__(self) -> str:
        return f"<Model in {self.model_dir}: {describe(self._description)}>"

    def remember_reading(self, flags: Mapping[str, Any]) -> None:
        """Later tables are read as the one that the model was fitted to."""
        self._reading = {name: flags[name] for name in flags.keys() & READING}

    def predict(
        self,
        pictures: Pictures,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        thresholds: Thresholds = None,
        **reading: Any,
    ) -> list[Prediction]:
        """Each picture's labels, best first. The options are the flags of `resnet predict`."""
        self._check(top_k, threshold)
        selector, predictions = Selector(self._description, top_k, threshold, thresholds), list[Prediction]()
        for features, logits in self._run(pictures, **reading):
            predictions += selector.predictions(logits, self._engine.unfamiliar_scores(features))
        return predictions

    def scores(self, pictures: Pictures, **reading: Any) -> np.ndarray:
        """Sigmoid or softmax scores, as the model was trained: [pictures, classes]."""
        classifier(self._description)
        batches = self._run(pictures, **reading)
        parts = [probabilities(logits, self.spec.activation).astype(np.float32) for _, logits in batches]
        return np.concatenate([np.empty((0, self.spec.class_num), np.float32), *parts])

    def features(self, pictures: Pictures, **reading: Any) -> np.ndarray:
        """The backbone's feature map, averaged: [pictures, channels]."""
        parts = [features for features, _ in self._run(pictures, **reading)]
        return np.concatenate([np.empty((0, self._feature_count), np.float32), *parts])

    def explain(
        self,
        pictures: Pictures,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        thresholds: Thresholds = None,
        classes: str | Sequence[str | int] | None = None,
        **reading: Any,
    ) -> list[list[Explanation]]:
        """Each picture's predicted labels, with a heat map of its size. The options are those of `resnet explain`."""
        self._check(top_k, threshold)
        selector, explained = ExplainedSelector(self._description, top_k, threshold, thresholds, classes), []
        for item in enumerate(self._each(pictures, **reading)):
            try:
                _, heats = self._engine.explain(self._readable(item), selector.of_image)
            except BadImage as error:
                _refuse(item, str(error))
            explained.append([Explanation(label.index, label.name, label.score, heat) for label, heat in heats])
        return explained

    def evaluate(self, table: tables.Table = None, *, verbose: bool = False, **flags: Any) -> Evaluation:
        """Score a labelled table, or else the run's records. The keywords are flags of `evaluate` and `data build`."""
        with calls.running(EvaluateConfig if table is None else FitFlags, verbose):
            keywords = flags if table is None else self._reading | flags
            return evaluate(classifier(self._description), self.model_dir, table, keywords)

    def export(self, path: _Path, *, thresholds: Thresholds = None, verbose: bool = False, **flags: Any) -> Path:
        """Write the model as `resnet export` does, whose flags are the keywords."""
        with calls.running(ExportConfig, verbose):
            given = calls.as_flags(ExportConfig, flags)
            refuse_changes(given)
            export(
                ExportConfig(**given, model_dir=self.model_dir, output=os.fspath(path)), self._description, thresholds
            )
        return Path(path)

    def _check(self, top_k: int | None, threshold: float | None) -> None:
        classifier(self._description)
        if top_k is not None and top_k < 1:
            raise UserError(f"top_k is {top_k}; use at least 1")
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"threshold is {threshold}; use a number from 0 to 1")

    def _run(self, pictures: Pictures, batch_size: int = 32, **reading: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}; use at least 1")
        items = enumerate(self._each(pictures, **reading))
        with ProgressBar("Predicting", "images") as progress:
            for _, features, logits in self._engine.run(items, self._readable, batch_size, _refuse):
                progress.advance(len(logits))
                yield features, logits

    def _readable(self, item: tuple[int, object]) -> object:
        """A Pillow image's depth and transparency count as a file's do, so a rare kind becomes a file without loss."""
        if not isinstance(image := item[1], Image.Image):
            return image
        try:
            check_size(*image.size)
            image.load()
            if image.getexif().get(ORIENTATION_TAG, 1) != 1:  # Otherwise this would only copy the picture.
                image = ImageOps.exif_transpose(image)
            if image.mode in _PLAIN_MODES:
                return self._engine.pixels_of(image)
            image.save(file := io.BytesIO(), "TIFF", compression="raw")
        except (OSError, ValueError, BadImage) as error:
            _refuse(item, str(error))
        return file.getvalue()

    def _each(
        self, pictures: Pictures, images: _Path | None = None, image_column: str | None = None, **unknown: Any
    ) -> Iterator[object]:
        for name in unknown:
            known = ("images", "image_column", "batch_size", "top_k", "threshold", "thresholds", "classes")
            raise UserError(f"unknown keyword {name}{suggestion(name, set(known) - {name}) or '; see docs/python.md'}")
        ends, root = ends_of(self.spec.conversion.channels), images or self._reading.get("images")
        if tables.is_table(pictures):
            pictures, images = tables.pictures_in(pictures, image_column or self._reading.get("image_column")), root
        is_one = isinstance(pictures, str | bytes) or not isinstance(pictures, Iterable)
        if isinstance(pictures, np.ndarray):
            is_one = pictures.ndim != 4 and pictures.dtype.kind not in "OU"
        for each in [pictures] if is_one else cast(Iterable[object], pictures):
            if not isinstance(each, str | os.PathLike):
                yield each
            elif os.fspath(each).lower().endswith(LIST_SUFFIXES):
                roots = [Path(folder) for folder in (images, Path(each).parent, root, ".") if folder]
                yield from (located(line).path for line in read_list(os.fspath(each), roots, None, ends))
            else:
                each = find_image(Path(images), os.fspath(each)) or Path(images, each) if images else each
                paths = list_images(each) if os.path.isdir(each) else [each]  # noqa: PTH112 (false for any odd path)
                yield from dict.fromkeys(whole_picture(os.fspath(path), ends) for path in paths) if ends else paths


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
    return Model(read_model(settings), speed, os.fspath(path))


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The pictures in a folder and below it, in the order in which `Model` and `resnet predict` take them."""
    if not (paths := [entry.path for entry in in_folder(Path(folder))]):
        raise UserError(f"{folder} holds no images; check the path")
    return paths


def _refuse(item: tuple[int, object], reason: str) -> NoReturn:
    name = item[1] if isinstance(item[1], str | os.PathLike) else f"picture {item[0]}"
    raise UserError(f"cannot read {name}: {reason}") from None
