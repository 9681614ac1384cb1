"""A picture's samples as they are stored, and the way from those to 8-bit RGB."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from resnet.config.pictures import ANY_TYPE, FIRST_THREE, Range, RgbConversion, bands_flag, range_flag
from resnet.images import ranges
from resnet.images.faults import Ambiguity, Ambiguous, NeedsSetting, OnAmbiguity

HUGE = 1e30  # Beyond this a float marks missing data, as -3.4e38 does in many maps.
NEARLY_BLACK = 20  # This is on a scale up to 255.
_USUAL_FILLS = (-9999, -32768)  # They stand for missing data even where no tag says so.
MEASURED_PIXELS = 1 << 16
MOST_CLIPPED, _MOST_CLIPPED_ON_PURPOSE = 0.05, 0.75


@dataclass(frozen=True)
class Raster:
    planes: Sequence[np.ndarray]  # Each band is an array of [height, width].
    bits: int
    shown: tuple[int, ...]  # One plane is shown as grey, or three as red, green and blue.
    alpha: int | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False  # The lowest value is white.
    stated: Range | None = None
    nodata: float | None = None
    mask: np.ndarray | None = None  # It is False where there is no data.
    hides_bands: bool = False  # Nothing in the file says that the shown ones are the picture.
    may_mislabel_alpha: bool = False  # Writers of TIFF mark any fourth band as alpha.
    orientation: int = 1

    @classmethod
    def of_colours(cls, samples: np.ndarray, bits: int, stated: Range | None = None) -> "Raster":
        """Grey or RGB, each perhaps with alpha."""
        planes = planes_of(samples)
        alpha = len(planes) - 1 if len(planes) in (2, 4) else None
        return cls(planes, bits, (0,) if len(planes) < 3 else (0, 1, 2), alpha, stated=stated)

    @property
    def sample_type(self) -> str:
        kind = self.planes[0].dtype.kind
        return ranges.FLOAT if kind == "f" else f"{'int' if kind == 'i' else 'uint'}{self.bits}"

    @property
    def is_deep(self) -> bool:
        return self.bits > 8 or self.planes[0].dtype.kind == "i"

    def with_bands(self, bands: tuple[int, ...]) -> "Raster":
        """Whoever names bands takes all of them for data, so none is alpha."""
        if not bands:
            return self
        # A colour set may hold grey pictures.
        if bands == FIRST_THREE and len(self.planes) < 3 and not self.hides_bands:
            bands = (1,)
        if max(bands) > len(self.planes):
            raise NeedsSetting(
                f"the image has {len(self.planes)} band(s), too few for {bands_flag(bands)}; give other bands, or "
                "the original files, or records that were built from those with this flag"
            )
        return dataclasses.replace(self, shown=tuple(band - 1 for band in bands), alpha=None, hides_bands=False)

    def measured(self) -> np.ndarray:
        """The shown values that are data, from a grid of the pixels."""
        step = math.ceil(math.sqrt(self.planes[0].size / MEASURED_PIXELS))
        grid = np.s_[::step, ::step]
        values = np.stack([self.planes[index][grid] for index in self.shown]).astype(np.float64)
        is_data = ~self.missing(values) & ~np.isin(values, _USUAL_FILLS)
        for cover in (self.mask, None if self.alpha is None else self.planes[self.alpha]):
            if cover is not None:
                is_data &= cover[grid] > 0
        return values[is_data]

    def extent(self) -> ranges.Extent | None:
        values = self.measured()
        return ranges.extent_of(values, self.sample_type, self.stated) if values.size else None

    def missing(self, values: np.ndarray) -> np.ndarray:
        missing = np.zeros(values.shape, bool) if self.nodata is None else values == self.nodata
        return missing | ~(np.abs(values) < np.float64(HUGE)) if self.sample_type == ranges.FLOAT else missing


def planes_of(samples: np.ndarray) -> list[np.ndarray]:
    return list(np.moveaxis(np.atleast_3d(samples), -1, 0))


def to_rgb(raster: Raster, conversion: RgbConversion, on_ambiguity: OnAmbiguity | None = None) -> np.ndarray:
    """Return uint8 [height, width, 3], not yet upright. Transparency is white, and missing data is black.

    A picture that would probably come out wrong raises Ambiguous, unless a flag has said how to read it.
    """
    raster = raster.with_bands(conversion.picked_bands)
    extent = raster.extent() if raster.is_deep else None
    span = _range_for(raster.sample_type, extent, conversion)
    with np.errstate(all="ignore"):
        opacity = _opacity(raster, span)
        if not conversion.bands:
            _check_bands(raster, opacity, on_ambiguity)
        if extent:
            _check_range(raster, extent, span, conversion, on_ambiguity)
        planes = [_eight_bits(raster, raster.planes[index], span, opacity) for index in raster.shown]
    pixels = np.stack(planes * (3 // len(planes)), axis=-1)
    if raster.nodata is not None and not raster.is_deep:  # With so few values, one band often has it by chance.
        pixels[np.all([raster.missing(raster.planes[index]) for index in raster.shown], axis=0)] = 0
    if raster.mask is not None:
        pixels[~raster.mask] = 0
    return pixels


def seems_no_alpha(opacity: np.ndarray, opaque: float) -> bool:
    """Real alpha is mostly either clear or opaque, and lies between the two only at edges."""
    solid = int(np.count_nonzero(opacity >= opaque))
    return int(np.count_nonzero(opacity)) - solid > max(solid // 2, opacity.size // 8)


def is_too_dark(extent: ranges.Extent, conversion: RgbConversion) -> bool:
    """Judge this by the range that it would get without --pixel_range."""
    span = _range_for(extent.sample_type, extent, conversion)
    is_certain = span == extent.stated and span[1] in ranges.DEPTHS
    return not is_certain and ranges.seems_shallower(extent.top, extent.peak, extent.sample_type, span)


def _range_for(sample_type: str, extent: ranges.Extent | None, conversion: RgbConversion) -> Range:
    if extent is None:
        return ranges.full_range(sample_type)
    if span := conversion.range_of(sample_type):
        return span if conversion.range_of(ANY_TYPE) else ranges.set_range_for(span, extent.stated)
    return ranges.range_alone(extent)


def _opacity(raster: Raster, span: Range) -> np.ndarray | None:
    if raster.alpha is None:
        return None
    alpha = np.nan_to_num(raster.planes[raster.alpha].astype(np.float32))
    # Where 12 bits lie in 16, or floats reach 255, alpha may do the same.
    opaque = span[1] if alpha.max() == span[1] > 1 else ranges.full_range(raster.sample_type)[1]
    return (alpha / np.float32(opaque)).clip(0, 1)


def _eight_bits(raster: Raster, plane: np.ndarray, span: Range, opacity: np.ndarray | None) -> np.ndarray:
    if raster.sample_type == "uint8" and opacity is None:
        return ~plane if raster.is_inverted else plane
    values = plane.astype(np.result_type(plane.dtype, np.float32))
    if opacity is not None and raster.is_premultiplied:
        values /= np.where(opacity > 0, opacity, 1)
    values -= span[0]
    values *= 255 / (span[1] - span[0])
    values.clip(0, 255, out=values)
    if raster.is_inverted:
        values = 255 - values
    if raster.is_deep:
        values[raster.missing(plane)] = 0
    if opacity is not None:
        values = values * opacity + 255 * (1 - opacity)
    return np.nan_to_num(values, copy=False).round().astype(np.uint8)


def _check_bands(raster: Raster, opacity: np.ndarray | None, on_ambiguity: OnAmbiguity | None) -> None:
    if raster.hides_bands:
        raise Ambiguous(Ambiguity.BANDS)
    if opacity is not None and seems_no_alpha(opacity, 1):
        if raster.may_mislabel_alpha:
            raise Ambiguous(Ambiguity.ALPHA)
        if on_ambiguity:
            on_ambiguity(Ambiguity.ALPHA)


def _check_range(
    raster: Raster, extent: ranges.Extent, span: Range, conversion: RgbConversion, on_ambiguity: OnAmbiguity | None
) -> None:
    levels = (raster.measured() - span[0]) * (255 / (span[1] - span[0]))
    clipped = np.mean((levels < -NEARLY_BLACK) | (levels > 255 + NEARLY_BLACK))
    if conversion.range_of(ANY_TYPE):
        if on_ambiguity and clipped > _MOST_CLIPPED_ON_PURPOSE:
            on_ambiguity(Ambiguity.CLIPPED)
        return
    if clipped > MOST_CLIPPED:
        raise Ambiguous(Ambiguity.CLIPPED, range_flag(span))
    # Without a set's range to go by, nothing says that a picture without contrast is meant to be so.
    is_flat = not conversion.range_of(raster.sample_type) and 0 < np.ptp(levels) <= NEARLY_BLACK
    if is_flat or is_too_dark(extent, conversion):
        raise Ambiguous(Ambiguity.FAINT, range_flag(span))
