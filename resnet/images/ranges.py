"""Which values are black and white in deep pictures: those that are signed, floating-point or over 8 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from resnet.config.pictures import Range

FLOAT = "float"
_WHITES = (255, 1023, 4095, 16383, 65535)  # These are white at the bit depths of cameras and scanners.
DEPTHS = _WHITES[1:-1]  # These depths are stored in 16 bits without filling them.
_OVERSHOOT = 1.5  # Resampling and calibration leave floats somewhat above their white.
_UNDERSHOOT = 0.1  # Signed values may fall below 0 by this share of the highest.
_LEAST_FLOAT_TOP = 0.1


class Extent(NamedTuple):
    """The values of one picture. `bottom` and `top` leave out a few, such as hot pixels."""

    sample_type: str
    bottom: float
    top: float
    peak: float
    stated: Range | None  # The file's tags state this range.


def extent_of(values: np.ndarray, sample_type: str, stated: Range | None) -> Extent:
    left_out = 0.01 if sample_type == FLOAT else 0.001
    bottom = float(np.quantile(values, left_out, method="higher"))
    top = max(bottom, float(np.quantile(values, 1 - left_out, method="lower")))
    return Extent(sample_type, bottom, top, float(values.max()), stated if _holds(stated, bottom, top) else None)


def range_alone(extent: Extent) -> Range:
    """Choose the range of a picture that has no set. Its values say little, since it may simply be dark."""
    if extent.stated:
        return extent.stated
    if extent.sample_type in ("int8", "int16", "uint16"):
        return full_range(extent.sample_type)
    whites = (_OVERSHOOT, 1), (255 * _OVERSHOOT, 255)
    white = next((white for most, white in whites if extent.sample_type == FLOAT and extent.top <= most), None)
    if _is_negative(extent.bottom, extent.top):
        return _around_zero(extent.sample_type, extent.bottom, extent.top)
    return 0.0, float(white or max(_WHITES[-1], extent.top))


def seems_shallower(top: Any, peak: Any, sample_type: str, span: Range) -> Any:
    """Whether a picture seems to have fewer bits than `span` allows for. `top` and `peak` may be TensorFlow's tensors.

    One sign is that it is nearly black and fits a lesser depth. The other is that it saturates at such a depth's white.
    """
    black, white = span
    darkest = white / 16 if white >= DEPTHS[-1] else _OVERSHOOT if sample_type == FLOAT and white > 32 else 0
    found = (peak > 0) & (peak <= darkest)
    for lesser in _WHITES:
        if 2 * lesser < white:
            found |= (top >= 0.99 * lesser) & (peak <= lesser)
    return found & (black == 0)


def set_range_for(span: Range, stated: Range | None) -> Range:
    """A depth that a file's tags state is certain, so it goes before one that was worked out for the set."""
    is_depth = stated is not None and stated[0] == span[0] == 0 and stated[1] in DEPTHS and span[1] in _WHITES
    return stated if stated and is_depth else span


def stated_range(extents: Sequence[Extent]) -> Range | None:
    """The widest, since some programs write each picture's own least and greatest value into the tags."""
    stated = [extent.stated for extent in extents if extent.stated]
    widest = (min(black for black, _ in stated), max(white for _, white in stated)) if stated else None
    return widest if all(_holds(widest, extent.bottom, extent.top) for extent in extents) else None


def fitting_range(extents: Sequence[Extent]) -> Range:
    """A customary range that holds the values of a set, or else just those values."""
    sample_type = extents[0].sample_type
    bottom, top = min(extent.bottom for extent in extents), max(extent.top for extent in extents)
    if _is_negative(bottom, top):
        return _around_zero(sample_type, bottom, top)
    if sample_type == FLOAT:
        if top <= 0 or _LEAST_FLOAT_TOP <= top <= _OVERSHOOT:
            return 0.0, 1.0
        return (0.0, 255.0) if 255 / 4 <= top <= 255 * 1.1 else rounded(0, top)
    peak = max(extent.peak for extent in extents)
    highest = peak if peak <= _WHITES[-2] else top
    white = next((white for white in _WHITES if highest <= white), top)
    return 0.0, float(min(white, full_range(sample_type)[1]))


def full_range(sample_type: str) -> Range:
    if sample_type == FLOAT:
        return 0.0, 1.0
    count = 2.0 ** int(sample_type.lstrip("uint"))
    return (0.0, count - 1) if sample_type.startswith("u") else (-count / 2, count / 2 - 1)


def rounded(bottom: float, top: float) -> Range:
    """To a thousandth of the range, so that it can be typed as a flag."""
    top = top if top > bottom else bottom + max(1, abs(bottom))
    places = 3 - int(np.floor(np.log10(top - bottom)))
    return float(round(bottom, places)), float(round(top, places))


def _is_negative(bottom: float, top: float) -> bool:
    return bottom < -_UNDERSHOOT * max(top, 0)


def _around_zero(sample_type: str, bottom: float, top: float) -> Range:
    black, white = (-1.0, 1.0) if sample_type == FLOAT else full_range(sample_type)
    return (black, white) if white / 2 <= max(top, -bottom) <= white * 1.1 else rounded(bottom, top)


def _holds(span: Range | None, bottom: float, top: float) -> bool:
    if span is None:
        return False
    slack = _UNDERSHOOT * (span[1] - span[0])
    return span[0] - slack <= bottom and top <= span[1] + slack
