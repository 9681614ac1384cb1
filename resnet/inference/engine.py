"""Run a network over pictures in batches, decoding the next batch meanwhile. Imports TensorFlow."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from resnet.config.execution import InferenceSettings
from resnet.evaluation.activation import with_answer_odds
from resnet.images import BadImage
from resnet.images.faults import Ambiguity
from resnet.images.paths import read_file
from resnet.images.views import QUARTER_TURNS, TURN_MARGIN, may_lie_on_side, on_side, original_view
from resnet.inference.selection import Label
from resnet.inputs.decoding import decode_image
from resnet.inputs.viewing import evaluation_view, over_turns
from resnet.model.backend import Backend
from resnet.model.heat import Heat, on_picture
from resnet.model.layers import PlainLayers
from resnet.model.network import Network
from resnet.model.pretrained import Pretrained
from resnet.model.unfamiliar import unfamiliar_score
from resnet.model.variables import Weights

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Views(NamedTuple):
    upright: np.ndarray
    sideways: np.ndarray | None = None  # Only a picture that may lie on its side has this view.


class Engine:
    def __init__(
        self, model: Pretrained, threads: int, as_original: bool = False, settings: InferenceSettings | None = None
    ) -> None:
        self._spec = spec = model.spec
        self._weights, self._unfamiliar = model.weights, model.unfamiliar
        self._network = Network.frozen(spec, model.weights, settings)
        self._threads = threads
        self._ambiguities: set[Ambiguity] = set()
        # The original's preprocessing is a central square, so it cannot stand in for any other view.
        self._as_original = as_original and spec.view == "crop" and len(set(spec.eval_shape)) == 1
        with tf.device("CPU"):
            view = tf.function(lambda image: evaluation_view(image, spec), autograph=False)
            self._evaluation_view = view.get_concrete_function(tf.TensorSpec([None, None, 3], tf.uint8))

    def run(
        self,
        items: Iterable[T],
        picture_of: Callable[[T], object],
        batch_size: int,
        on_bad: Callable[[T, str], None],
    ) -> Iterator[tuple[list[T], np.ndarray, np.ndarray]]:
        """Yield each batch's items, features and logits. An unreadable item goes to `on_bad`, with the reason."""
        for batch in self._decode_ahead(iter(items), picture_of, batch_size):
            good, seen = [], []
            for item, views in batch:
                try:
                    seen.append(views.result())
                    good.append(item)
                except BadImage as error:
                    on_bad(item, str(error))
            if good:
                upright = np.stack([views.upright for views in seen])
                sideways = {row: views.sideways for row, views in enumerate(seen) if views.sideways is not None}
                features, logits = over_turns(self._network.infer, upright, sideways)
                yield good, features, with_answer_odds(logits, self._spec)

    def unfamiliar_scores(self, features: np.ndarray) -> list[float] | list[None]:
        """Each picture has None if the model lacks the statistics."""
        return unfamiliar_scores(self._unfamiliar, features).tolist() if self._unfamiliar else [None] * len(features)

    def explain(
        self, picture: object, choose: Callable[[np.ndarray], list[Label]]
    ) -> tuple[np.ndarray, list[tuple[Label, np.ndarray]]]:
        """The picture's pixels, and a heat map of their size for each label that `choose` takes from the logits."""
        pixels = self._pixels(picture)
        upright, sideways = self._views(pixels)
        heats = {0: Heat(self._float32_network, upright)}
        if sideways is not None:
            heats |= {turns: Heat(self._float32_network, np.rot90(sideways, turns)) for turns in QUARTER_TURNS}
        logits = np.stack([heat.logits - TURN_MARGIN * bool(turns) for turns, heat in heats.items()])
        labels, maps = choose(with_answer_odds(logits.max(axis=0, keepdims=True), self._spec)[0]), {}
        # A class's map comes from the view that gave its score.
        for row, (turns, heat) in enumerate(heats.items()):
            won = [label.index for label in labels if logits[:, label.index].argmax() == row]
            for index, grid in zip(won, heat.grids(won), strict=True):
                maps[index] = np.rot90(on_picture(grid, self._spec, np.rot90(pixels, turns).shape[:2]), -turns).copy()
        return pixels, [(label, maps[label.index]) for label in labels]

    @functools.cached_property
    def _float32_network(self) -> Network:
        """Heat maps are always computed in float32. They need the gradient of the head alone."""
        is_float32 = self._network.backend.precision == "float32"
        return self._network if is_float32 else Network.frozen(self._spec, self._weights)

    def _decode_ahead(
        self, items: Iterator[T], picture_of: Callable[[T], object], batch_size: int
    ) -> Iterator[list[tuple[T, Future[_Views]]]]:
        with ThreadPoolExecutor(self._threads) as pool:

            def start() -> list[tuple[T, Future[_Views]]]:
                return [(one, pool.submit(self._views, picture_of(one))) for one in itertools.islice(items, batch_size)]

            ahead = start()
            while ahead:
                current, ahead = ahead, start()
                yield current

    def _views(self, picture: object) -> _Views:
        pixels = self._pixels(picture)
        if self._as_original:
            return _Views(original_view(pixels, self._spec.eval_shape[0]))
        with tf.device("CPU"):
            image = tf.constant(pixels)
            upright = self._evaluation_view(image).numpy()
            if may_lie_on_side(self._spec.view, np.array(pixels.shape, np.float32)):
                return _Views(upright, evaluation_view(image, on_side(self._spec)).numpy())
        return _Views(upright)

    def _pixels(self, picture: object) -> np.ndarray:
        name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else None
        data = picture if name is None else read_file(name)
        if not isinstance(data, bytes):
            return _checked_array(data)
        return decode_image(data, self._spec.conversion, lambda ambiguity: self._warn_once(ambiguity, name))

    def _warn_once(self, ambiguity: Ambiguity, name: str | None) -> None:
        if ambiguity not in self._ambiguities:
            self._ambiguities.add(ambiguity)
            log.warning("WARNING: %s, and perhaps others, has %s", repr(name) if name else "a picture", ambiguity.value)


def unfamiliar_scores(statistics: Weights, features: np.ndarray) -> np.ndarray:
    with tf.device("CPU"):
        layers = PlainLayers(statistics, 0, Backend())
        return unfamiliar_score(layers, tf.constant(features, tf.float32), statistics).numpy()[:, 0]


def _checked_array(picture: object) -> np.ndarray:
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2:] == (3,) and picture.size:
        return picture
    found = f"{picture.dtype} {list(picture.shape)}" if isinstance(picture, np.ndarray) else type(picture).__name__
    raise BadImage(f"it is {found}, not a path, a file's bytes, a Pillow image or a uint8 array of [height, width, 3]")
