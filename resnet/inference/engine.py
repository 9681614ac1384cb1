"""Run a network over pictures in batches, decoding the next batch meanwhile. Imports TensorFlow."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from PIL import Image

from resnet.config.execution import InferenceSettings
from resnet.evaluation.activation import with_answer_odds
from resnet.images import BadImage, in_rgb
from resnet.images.faults import Ambiguity
from resnet.images.paths import read_file
from resnet.images.views import QUARTER_TURNS, TURN_MARGIN, may_lie_on_side, on_side, original_view, window_of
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
_SMALL_VALUES = 128 * 128 * 3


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
            self._evaluation_view = view.get_concrete_function(tf.TensorSpec([None, None, None, 3], tf.uint8))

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
                if isinstance(views, BadImage):
                    on_bad(item, str(views))
                else:
                    seen.append(views)
                    good.append(item)
            if good:
                upright = np.stack([views.upright for views in seen])
                sideways = {row: views.sideways for row, views in enumerate(seen) if views.sideways is not None}
                features, logits = over_turns(self._network.infer, upright, sideways)
                yield good, features, with_answer_odds(logits, self._spec)

    def unfamiliar_scores(self, features: np.ndarray) -> list[float] | list[None]:
        """Each picture has None if the model lacks the statistics."""
        return unfamiliar_scores(self._unfamiliar, features).tolist() if self._unfamiliar else [None] * len(features)

    def pixels_of(self, image: Image.Image) -> np.ndarray:
        """The pixels that a file with this upright picture of at most 8 bits would give. It may raise BadImage."""
        return np.asarray(in_rgb(image, self._spec.conversion, lambda ambiguity: self._warn_once(ambiguity, None)))

    def explain(
        self, picture: object, choose: Callable[[np.ndarray], list[Label]]
    ) -> tuple[np.ndarray, list[tuple[Label, np.ndarray]]]:
        """The picture's pixels, and a heat map of their size for each label that `choose` takes from the logits."""
        pixels = self._pixels(picture)
        [(upright, sideways)] = self._views_of_alike(pixels[None])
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
    ) -> Iterator[Iterable[tuple[T, _Views | BadImage]]]:
        def take() -> tuple[list[T], list[object]]:
            pairs = [(one, picture_of(one)) for one in itertools.islice(items, batch_size)]
            return [one for one, _ in pairs], [picture for _, picture in pairs]

        def start(pictures: list[object]) -> Iterator[_Views | BadImage]:
            step = math.ceil(len(pictures) / self._threads) or 1
            shares = (pictures[first : first + step] for first in range(0, len(pictures), step))
            return itertools.chain.from_iterable(pool.map(self._views, shares))

        batch, pictures = take()
        if len(batch) == 1 < batch_size:  # There is no other picture, so a thread would only delay this one.
            yield zip(batch, self._views(pictures), strict=True)
            return
        with ThreadPoolExecutor(self._threads) as pool:
            views = start(pictures)
            while batch:
                current = zip(batch, views, strict=True)
                batch, pictures = take()
                views = start(pictures)
                yield current

    def _views(self, pictures: Sequence[object]) -> list[_Views | BadImage]:
        """Small pictures of one size are resized together, since a call of TensorFlow costs more than one of them."""
        found: dict[int, _Views | BadImage] = {}
        waiting: dict[tuple[int, ...], dict[int, np.ndarray]] = {}
        for row, picture in enumerate(pictures):
            try:
                pixels = self._pixels(picture)
            except BadImage as error:
                found[row] = error
                continue
            if pixels.size <= _SMALL_VALUES:
                waiting.setdefault(pixels.shape, {})[row] = pixels
            else:
                [found[row]] = self._views_of_alike(pixels[None])
        for alike in waiting.values():
            found.update(zip(alike, self._views_of_alike(np.stack(list(alike.values()))), strict=True))
        return [found[row] for row in range(len(pictures))]

    def _views_of_alike(self, pictures: np.ndarray) -> list[_Views]:
        sides = pictures.shape[1:3]
        if self._as_original:
            return [_Views(original_view(pixels, self._spec.eval_shape[0])) for pixels in pictures]
        with tf.device("CPU"):
            is_ready = sides == tuple(self._spec.eval_shape) and self._keeps_own_size
            upright = pictures if is_ready else self._evaluation_view(tf.constant(pictures)).numpy()
            if may_lie_on_side(self._spec.view, np.array(sides, np.float32)):
                return list(map(_Views, upright, evaluation_view(tf.constant(pictures), on_side(self._spec)).numpy()))
        return list(map(_Views, upright))

    @functools.cached_property
    def _keeps_own_size(self) -> bool:
        """Whether the view leaves a picture of the network's size as it is. A central crop does not."""
        window = window_of(self._spec, tf.constant(self._spec.eval_shape, tf.float32), tf)
        return all(np.array_equal(sides, self._spec.eval_shape) for sides in (window.blocks, window.size))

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
