"""A TIFF's samples, with all that its tags say about them."""

import dataclasses
import io
import itertools
import logging
import math
import re
from collections.abc import Iterator

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from resnet.config.pictures import Range
from resnet.images import jpeg, ranges
from resnet.images.faults import BadImage, check_size
from resnet.images.raster import HUGE, Raster, planes_of

_MAX_BYTES = 2 << 30
_PAGES_SEARCHED = 16  # The picture and its mask may come after some previews.
_MOST_BANDS_LAST = 32
_GREYS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
# Pillow converts these colours, and has these old codecs.
_PILLOWS_COLOURS = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_PILLOWS_CODECS = ("CCITTRLE", "CCITTFAX3", "CCITTFAX4", "CCITT_T4", "CCITT_T6", "OJPEG", "CCIRLEW", "THUNDERSCAN")
_GDAL_COLOUR = re.compile(r'sample="(\d+)"[^>]*role="colorinterp"[^>]*>(Red|Green|Blue)<')
_OME_BITS = re.compile(r'\bSignificantBits="(\d\d?)"')

# It logs odd metadata without naming the file. What matters to the pixels is checked here.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read(data: bytes, bands: tuple[int, ...]) -> Raster | None:
    """Return None for the kinds that are left to Pillow."""
    with TiffFile(io.BytesIO(data)) as file:
        first_pages = list(itertools.islice(_pages(file), _PAGES_SEARCHED))
        if not first_pages:
            raise BadImage("damaged image: the TIFF has no page")
        page = next((each for each in first_pages if not each.is_reduced and not each.is_mask), first_pages[0])
        check_size(page.imagewidth, page.imagelength)
        if _is_pillows(page):
            return None
        raster = _of_palette(page) if page.photometric == PHOTOMETRIC.PALETTE else _of_bands(page)
        if len(raster.planes) == 1:
            raster = _with_pages_as_bands(raster, file, page, max(bands, default=1))
        size = raster.planes[0].shape
        masks = (_planes(each)[0] > 0 for each in first_pages if each.is_mask and each.shape == size)
        orientation = page.tags.valueof(jpeg.ORIENTATION_TAG, 1)
        return dataclasses.replace(raster, mask=next(masks, None), orientation=orientation)


def _pages(file: TiffFile) -> Iterator[TiffPage]:
    return (page.aspage() for page in file.pages)


def _is_pillows(page: TiffPage) -> bool:
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG and page.planarconfig == 1:
        return bool(page.extrasamples)  # Without extra samples, the JPEG decoder gives RGB.
    if page.photometric in _PILLOWS_COLOURS:
        if page.tags.valueof("InkSet", 1) != 1:
            raise BadImage("the TIFF has inks other than CMYK; convert it to RGB")
        return True
    if page.photometric not in (*_GREYS, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE):
        name = getattr(page.photometric, "name", page.photometric)
        raise BadImage(f"the TIFF's photometric interpretation is {name}, which is not read; convert it to RGB or grey")
    return getattr(page.compression, "name", "") in _PILLOWS_CODECS


def _planes(page: TiffPage, copies: int = 1) -> list[np.ndarray]:
    """`copies` is how many such pages will be held."""
    if page.dtype is None or page.dtype.kind not in "buif":
        raise BadImage(
            f"the TIFF has complex or unusual samples (format {page.sampleformat}, {page.bitspersample} bits); "
            "save them as integers or real numbers"
        )
    if max(copies * page.size, math.prod(page.chunks)) * page.dtype.itemsize > _MAX_BYTES:
        raise BadImage(f"the TIFF unpacks to more than the limit of {_MAX_BYTES >> 30} GiB; cut it into tiles")
    ends = [start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if not page.is_contiguous and (len(ends) < math.prod(page.chunked) or max(ends) > page.parent.filehandle.size):
        raise BadImage("damaged image: the TIFF is cut short")  # tifffile would leave the rest blank.
    samples = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # Only the first slice of a volume is used.
    samples = samples.astype(np.uint8) if samples.dtype == bool else samples
    return [plane for separate in samples for plane in planes_of(separate)]


def _of_bands(page: TiffPage) -> Raster:
    planes = _planes(page)
    first_extra = len(planes) - len(page.extrasamples)
    alphas = {
        index: kind
        for index, kind in enumerate(page.extrasamples, first_extra)
        if kind in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA) and index > 0
    }
    alpha = min(alphas, default=None)
    others = [index for index in range(len(planes)) if index != alpha]
    named = _named_colours(page, others)
    shown = named or tuple(others[: 3 if len(others) >= 3 else 1])
    names_colours = bool(named) or page.photometric not in _GREYS
    raster = Raster(
        planes,
        page.bitspersample if isinstance(page.bitspersample, int) else 8,  # tifffile widens 5-6-5 bits.
        shown,
        alpha,
        is_premultiplied=alpha is not None and alphas[alpha] == EXTRASAMPLE.ASSOCALPHA,
        is_inverted=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        nodata=_nodata(page, planes[0].dtype),
        hides_bands=(len(others) > len(shown) and not names_colours) or page.imagedepth > 1,
        may_mislabel_alpha=True,
    )
    return dataclasses.replace(raster, stated=_stated_range(page, raster))


def _of_palette(page: TiffPage) -> Raster:
    if page.colormap is None:
        raise BadImage("damaged image: the TIFF lacks its palette")
    indices = _of_bands(page)
    # Against the standard, some programs write palettes of 8 bits.
    colours = (page.colormap >> 8 if page.colormap.max() > 255 else page.colormap).astype(np.uint8)
    planes = list(colours[:, indices.planes[0]])
    planes = [np.where(indices.missing(indices.planes[0]), np.uint8(0), plane) for plane in planes]
    if indices.alpha is not None:
        planes.append((indices.planes[indices.alpha] * (255 / (2**indices.bits - 1))).round().astype(np.uint8))
    return Raster.of_colours(np.stack(planes, axis=-1), 8)


def _with_pages_as_bands(raster: Raster, file: TiffFile, first: TiffPage, wanted: int) -> Raster:
    """Microscopes keep each channel on a page of its own."""
    alike = (page for page in _pages(file) if (page.shape, page.dtype) == (first.shape, first.dtype))
    alike = (page for page in alike if page.offset != first.offset and not page.is_mask)
    shape = (file.shaped_metadata or [{}])[0].get("shape", ())
    if len(shape) == 3 and tuple(shape[1:]) == first.shape and 1 < shape[2] <= _MOST_BANDS_LAST < shape[1]:
        # tifffile, given [height, width, bands] and nothing else, writes a page for each row.
        check_size(shape[1], shape[0])
        rows = [raster.planes[0], *(_planes(page, shape[0])[0] for page in itertools.islice(alike, shape[0] - 1))]
        if len(rows) < shape[0]:
            raise BadImage("damaged image: the TIFF is cut short")
        shown = (0, 1, 2) if shape[2] >= 3 else (0,)
        return dataclasses.replace(raster, planes=planes_of(np.stack(rows)), shown=shown, hides_bands=shape[2] != 3)
    pages = list(itertools.islice(alike, wanted))
    planes = [*raster.planes, *(_planes(page, min(wanted, len(pages) + 1))[0] for page in pages[: wanted - 1])]
    return dataclasses.replace(raster, planes=planes, hides_bands=raster.hides_bands or bool(pages))


def _named_colours(page: TiffPage, bands: list[int]) -> tuple[int, ...]:
    """GDAL notes which bands are red, green and blue if they are not the first three."""
    found = {name: int(band) for band, name in _GDAL_COLOUR.findall(str(page.tags.valueof("GDAL_METADATA", "")))}
    is_whole = len(found) == 3 and set(found.values()) <= set(bands)
    return (found["Red"], found["Green"], found["Blue"]) if is_whole else ()


def _nodata(page: TiffPage, dtype: np.dtype) -> float | None:
    try:
        value = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return None
    if dtype.kind != "f":
        return value
    with np.errstate(over="ignore"):
        return float(dtype.type(value))  # The tag is decimal text, and the samples hold the nearest that they can.


def _stated_range(page: TiffPage, raster: Raster) -> Range | None:
    black, white = ranges.full_range(raster.sample_type)
    for name in ("SM", "M"):
        lows, highs = (page.tags.valueof(f"{name}{end}SampleValue") for end in ("in", "ax"))
        if highs is not None:
            low, high = _without_alpha(0 if lows is None else lows, raster).min(), _without_alpha(highs, raster).max()
            if -HUGE < low < high < HUGE:
                return float(low), float(high)
    if raster.sample_type == ranges.FLOAT:
        return None
    if (bits := _OME_BITS.search(page.description)) and 0 < int(bits[1]) < raster.bits and not black:
        return 0.0, 2.0 ** int(bits[1]) - 1
    is_packed = raster.bits < 8 * raster.planes[0].itemsize
    return (black, white) if is_packed else None


def _without_alpha(tag: object, raster: Raster) -> np.ndarray:
    """A tag has one value for all bands, or one for each."""
    values = np.ravel(np.array(list(tag) if isinstance(tag, bytes) else tag, np.float64))
    return values if len(values) < len(raster.planes) or raster.alpha is None else np.delete(values, raster.alpha)
