"""The part of a picture that a trained model sees."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from resnet.config.model import SHRINK_RATIOS, ModelSpec
from resnet.errors import UserError
from resnet.parts.plugins import describe_failure
from resnet.parts.registry import Choice
from resnet.parts.views import VIEWS

PADDING = 128  # Every network's normalisation takes this grey to about zero.
# For each value of --eval_flips, the axes of height (0) and width (1) that each mirror image reverses.
MIRRORS = {"none": ((),), "horizontal": ((), (1,)), "both": ((), (1,), (0,), (0, 1))}
# For the views of models that know one shape only, the axis that is the longer in pictures of the other shape.
ODD_AXIS = {"squash-landscape": 0, "squash-portrait": 1}
# Such a picture may be upright or lie on either side, so each class takes its highest logit of the three. A mean would
# pull true labels below their thresholds. Upright is the likelier, so a turned view must win by a margin.
QUARTER_TURNS, TURN_MARGIN = (1, -1), 0.5  # The turns are np.rot90's.
_LEAST_ASPECT = 1.1  # A picture that is nearly square has neither shape.
_RESIZED, _CROPPED = 256, 224
_TRIAL_SIDES = np.array([(300, 400), (500, 120), (64, 64)], np.float32)
_EACH_ROW = SimpleNamespace(
    minimum=np.minimum,
    maximum=np.maximum,
    round=np.round,
    reduce_min=partial(np.min, axis=-1, keepdims=True),
    reduce_max=partial(np.max, axis=-1, keepdims=True),
)


class Window(NamedTuple):
    """Whole numbers as float32. All but `ratio` are pairs, for height and width."""

    corner: Any
    blocks: Any  # Each has `ratio` by `ratio` pixels, which are averaged before resizing.
    ratio: Any
    size: Any  # The picture is resized to this.
    before: Any  # This much padding goes before the picture, and `after` follows it.
    after: Any


def window_of(spec: ModelSpec, sides: Any, ops: Any) -> Window:
    """Return what evaluation shows of a picture whose height and width are `sides`.

    Evaluation, prediction and both exports cut by this one rule, each in the tensors of its own graph. `ops` is
    TensorFlow, or something with the same functions. Cutting before resizing keeps a picture of one pixel by a
    million cheap.
    """
    shape = np.array(spec.eval_shape, np.float32)
    cut, size = _fit(VIEWS.choose(spec.view, {"eval_crop": spec.eval_crop}), sides, shape, ops)
    # The other filters widen as they shrink, and need no averaging.
    ratios = np.array(SHRINK_RATIOS if spec.interpolation == "bilinear" else SHRINK_RATIOS[:1], np.float32)
    ratio = ops.reduce_max(ops.where(ops.reduce_min(cut // size) >= ratios, ratios, 1.0))
    blocks, before = cut // ratio, (shape - size) // 2
    return Window((sides - blocks * ratio) // 2, blocks, ratio, size, before, shape - size - before)


def may_lie_on_side(view: str, sides: Any) -> Any:
    """Whether a picture has the shape that the model does not know. Its height and width may be tensors."""
    if view not in ODD_AXIS:
        return False
    return sides[ODD_AXIS[view]] >= sides[1 - ODD_AXIS[view]] * np.float32(_LEAST_ASPECT)


def squash_for(sizes: Sequence[Sequence[int]]) -> str:
    """The view for a set whose pictures have these heights and widths."""
    sides = np.array(sizes, np.float32).T
    portrait, landscape = (np.mean(may_lie_on_side(view, sides)) for view in ODD_AXIS)
    if landscape > 0.5 and not portrait:
        return "squash-landscape"
    return "squash-portrait" if portrait > 0.5 and not landscape else "squash"


def on_side(spec: ModelSpec) -> ModelSpec:
    """Return a spec whose view has the model's own shape after a quarter turn."""
    height, width = spec.eval_shape
    return dataclasses.replace(spec, eval_size=f"{height}x{width}")


def fit_each(view: Choice, sides: Any, shapes: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `sides`, return the size that `view` cuts and its new size. `shapes` may be one for all."""
    sides = np.asarray(sides, np.float32)
    shapes = np.broadcast_to(np.asarray(shapes, np.float32), sides.shape)
    cuts, sizes = np.empty((2, *sides.shape), np.int64)
    for shape in set(map(tuple, shapes)):
        rows = (shapes == shape).all(axis=1)
        cuts[rows], sizes[rows] = _fit(view, sides[rows], np.array(shape), _EACH_ROW)
    return cuts, sizes


def check_view(view: Choice, shape: tuple[int, int]) -> None:
    """Training gives a view the sides of many pictures at once, and evaluation those of one."""
    advice = "use only + - * / and the functions of `ops` on `sides`, and return two pairs"
    try:
        together = np.hstack(fit_each(view, _TRIAL_SIDES, shape))
        alone = [np.hstack(_fit(view, sides, np.array(shape, np.float32), _EACH_ROW)) for sides in _TRIAL_SIDES]
    except Exception as error:
        raise UserError(f"the view {view.name} fails with {describe_failure(error)}; {advice}") from error
    if not np.array_equal(together, alone):
        raise UserError(f"the view {view.name} would show training and evaluation different parts; {advice}")


def _fit(view: Choice, sides: Any, shape: np.ndarray, ops: Any) -> tuple[Any, Any]:
    cut, size = VIEWS.bind(view)(ops, sides, shape)
    return ops.maximum(ops.minimum(ops.round(cut), sides), 1), ops.maximum(ops.minimum(ops.round(size), shape), 1)


def original_view(pixels: np.ndarray, size: int) -> np.ndarray:
    """The view of the original's classifier and feature extractor, which resize first and so get other pixels.

    Short side to 256 (bilinear, no antialiasing), then the central 224; both in proportion for another `size`.
    Only the pixels of the crop are worked out, so a picture of any shape is cheap.
    """
    short, resized = min(pixels.shape[:2]), round(size * _RESIZED / _CROPPED)
    (upper, lower, down), (left, right, across) = (
        _neighbours(length, length / short * resized, size) for length in pixels.shape[:2]
    )

    def between_columns(rows: np.ndarray) -> np.ndarray:
        return pixels[np.ix_(rows, left)] * (1 - across[:, None]) + pixels[np.ix_(rows, right)] * across[:, None]

    down = down[:, None, None]
    return (between_columns(upper) * (1 - down) + between_columns(lower) * down + 0.5).astype(np.uint8)


def _neighbours(length: int, resized: float, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Along one axis: the source pixels on either side of each cropped pixel, and the weight of the second."""
    places = int((resized - size) / 2) + np.arange(size)
    source = np.clip((places + 0.5) * (length / int(resized)) - 0.5, 0, length - 1)
    before = source.astype(np.int64)
    return before, np.minimum(before + 1, length - 1), (source - before).astype(np.float32)
