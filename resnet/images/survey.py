"""One scale for a whole set, from a sample of its pictures, and a look at how they come out."""

import collections
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from resnet import images
from resnet.config.pictures import ANY_TYPE, Range, RgbConversion, range_flag
from resnet.errors import UserError
from resnet.images import ranges
from resnet.images.faults import Ambiguity, Ambiguous, BadImage, NeedsSetting
from resnet.images.raster import NEARLY_BLACK, is_too_dark

log = logging.getLogger(__name__)
SAMPLE = 512
_SAMPLE_WITHOUT_DEEP, _SAMPLE_BYTES = 64, 1 << 30
_VIEWED, _VIEWED_BYTES, _VIEWED_SIDE = 16, 64 << 20, 64
_DARK_SHARE = 0.75
_STRAY_SHARE = 0.02  # Up to this share, ambiguous pictures are rejected one by one where they are used.


def survey(
    files: Iterable[bytes],
    settled: RgbConversion,
    where: str,
    *,
    may_choose: bool = True,
    tells_ambiguities: bool = True,
) -> RgbConversion:
    """`files` come in a random order. The result adds a range for each type of sample that `settled` leaves open.

    A set that would probably come out wrong is refused, with the flag that settles it.
    """
    extents, viewed, tried = _measure(files, settled.picked_bands)
    conversion = settled
    for sample_type, found in sorted(extents.items()):
        if may_choose and not settled.range_of(sample_type):
            conversion = conversion.filled_from(RgbConversion(ranges=((sample_type, _choose(found, where)),)))
    if may_choose and viewed and not extents and settled.range_of(ANY_TYPE):
        log.warning("WARNING: --pixel_range changes none of the pictures tried in %s, which have 8 bits", where)
    deep, is_told = list(itertools.chain(*extents.values())), bool(settled.range_of(ANY_TYPE))
    if not is_told:
        _check_depths(deep, tried, conversion, where)
    ambiguities: collections.Counter[Ambiguity] = collections.Counter()
    tones = _view(viewed, conversion, ambiguities, where)
    if ambiguities[Ambiguity.ALPHA] > len(tones) / 2:
        raise UserError(f"most pictures tried in {where} have {Ambiguity.ALPHA.value}")
    if tones and (fault := _fault_of_tones(np.array(tones), deep)):
        if deep and may_choose and not is_told:
            raise UserError(f"the pictures of {where} would come out {fault}")
        log.warning("WARNING: the pictures of %s come out %s", where, fault)
    if tells_ambiguities:
        warn_of_ambiguities(ambiguities, f"{len(tones)} pictures tried in {where}")
    return conversion


def warn_of_ambiguities(counts: Mapping[Ambiguity, int], among: str) -> None:
    for ambiguity, count in counts.items():
        log.warning("WARNING: %d of the %s have %s", count, among, ambiguity.value)


def _measure(files: Iterable[bytes], bands: tuple[int, ...]) -> tuple[dict[str, list[ranges.Extent]], list[bytes], int]:
    """The deep pictures' values by type, the first few files, and the number of files that were tried."""
    extents: dict[str, list[ranges.Extent]] = {}
    first, size, count = [], 0, 0
    for count, data in enumerate(files, 1):
        if count <= _VIEWED and size < _VIEWED_BYTES:
            first.append(data)
        size += len(data)
        try:
            if extent := images.measure(data, bands):
                extents.setdefault(extent.sample_type, []).append(extent)
        except BadImage:
            pass  # It is reported where it is used.
        if size > _SAMPLE_BYTES or (not extents and (count >= _SAMPLE_WITHOUT_DEEP or size > _VIEWED_BYTES)):
            break
    return extents, first, count


def _choose(extents: Sequence[ranges.Extent], where: str) -> Range:
    sample_type, stated = extents[0].sample_type, ranges.stated_range(extents)
    span = stated or ranges.fitting_range(extents)
    if stated or span == ranges.full_range(sample_type):
        reason = "as their tags say" if stated else "as is usual"
        log.info("The %s pictures of %s are read with %s, %s", sample_type, where, range_flag(span), reason)
    else:
        log.warning(
            "WARNING: no tag gives the scale of the %s pictures of %s. The %d tried have values from about %g to %g, "
            "so all are read with %s, lest they come out nearly black or flat; give that flag to confirm or change it",
            sample_type,
            where,
            len(extents),
            min(extent.bottom for extent in extents),
            max(extent.top for extent in extents),
            range_flag(span),
        )
    return span


def _check_depths(extents: Sequence[ranges.Extent], tried: int, conversion: RgbConversion, where: str) -> None:
    dark = [extent for extent in extents if is_too_dark(extent, conversion)]
    if len(dark) <= _STRAY_SHARE * tried:
        return
    sample_type, peak = dark[0].sample_type, max(extent.peak for extent in dark)
    span = conversion.range_of(sample_type) or ranges.range_alone(dark[0])
    cure = "if they have fewer bits than the others, convert all to one depth"
    if len(dark) == len(extents):
        cure = f"if they have fewer bits, give {range_flag(ranges.fitting_range(dark))}"
    raise UserError(
        f"{len(dark)} of the {tried} pictures tried in {where} have no value above {peak:g}, where white is "
        f"{span[1]:g}, and would come out dark; {cure}, and if they are dark scenes, give {range_flag(span)}"
    )


def _view(
    files: Sequence[bytes], conversion: RgbConversion, ambiguities: collections.Counter[Ambiguity], where: str
) -> list[np.ndarray]:
    """The darkest and brightest tone of each picture, but for a few pixels."""
    tones, needs = [], []
    for data in files:
        try:
            picture = images.load(data, _VIEWED_SIDE, conversion, lambda ambiguity: ambiguities.update([ambiguity]))
        except NeedsSetting as error:
            needs.append(error)
        except BadImage:
            pass
        else:
            counts = np.reshape(picture.histogram(), (3, 256)).sum(axis=0).cumsum()
            tones.append(np.searchsorted(counts, counts[-1] * np.array([0.001, 0.999])))
    if needs and not tones:
        raise UserError(f"no picture tried in {where} can be read: {needs[0]}")
    if len(ambiguous := [error for error in needs if isinstance(error, Ambiguous)]) > 1:
        raise UserError(f"{len(ambiguous)} of the {len(files)} pictures tried in {where} need a flag: {ambiguous[0]}")
    return tones


def _fault_of_tones(tones: np.ndarray, extents: Sequence[ranges.Extent]) -> str | None:
    if np.mean(tones[:, 1] <= NEARLY_BLACK) > _DARK_SHARE:
        fault = f"nearly black, the brightest tone of a typical one being {np.median(tones[:, 1]):.0f} of 255"
    elif np.ptp(tones) <= NEARLY_BLACK and len({value for each in extents for value in (each.bottom, each.top)}) > 1:
        fault = f"nearly flat, with tones from {tones.min()} to {tones.max()} of 255"
    else:
        return None
    cure = "if they were made from deeper pictures, build from those"
    if extents:
        bottom, top = np.quantile([(extent.bottom, extent.top) for extent in extents], [0.1, 0.9], axis=0).diagonal()
        cure = f"to spread their values, give {range_flag(ranges.rounded(float(bottom), float(top)))}"
    return f"{fault}; {cure}"
