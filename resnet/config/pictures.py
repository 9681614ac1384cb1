"""Say how pictures of more than 8 bits or three bands become the 8-bit RGB that a network sees."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from resnet.config.declare import OnResume, Settings, setting

Range = tuple[float, float]  # These values become black and white.
ANY_TYPE = "any"
FIRST_THREE = (1, 2, 3)
RGBA = (1, 2, 3, 4)  # With --bands=rgba, the user vouches for the colours and the alpha that each file states.
_MOST_BANDS = 65535


class RgbConversion(NamedTuple):
    """This goes with the records into the checkpoint. What it leaves open, each file decides for itself."""

    bands: tuple[int, ...] = ()  # They are counted from 1.
    ranges: tuple[tuple[str, Range], ...] = ()  # Each is for a type of sample, such as uint16 or float.
    channels: str = ""  # This is the value of --channels, for pictures that have a file for each.

    @property
    def picked_bands(self) -> tuple[int, ...]:
        """Return those that take the place of the file's own colours."""
        return () if self.bands == RGBA else self.bands

    @property
    def changes_jpegs(self) -> bool:
        return self.picked_bands not in ((), FIRST_THREE)

    def range_of(self, sample_type: str) -> Range | None:
        ranges = dict(self.ranges)
        return ranges.get(sample_type) or ranges.get(ANY_TYPE)

    def filled_from(self, other: "RgbConversion") -> "RgbConversion":
        added = [(sample_type, span) for sample_type, span in other.ranges if not self.range_of(sample_type)]
        ranges = tuple(sorted([*self.ranges, *added]))
        return RgbConversion(self.bands or other.bands, ranges, self.channels or other.channels)

    def contradiction(self, done: "RgbConversion") -> tuple[str, str] | None:
        """If pictures that were converted by `done` would not do, return the flag of each conversion that differs."""
        if self.bands and self.bands[:3] != (done.bands[:3] or FIRST_THREE):
            return bands_flag(self.bands), bands_flag(done.bands or FIRST_THREE)
        if self.channels != done.channels and sorted(self.channels.split(",")) == sorted(done.channels.split(",")):
            return f"--channels={self.channels}", f"--channels={done.channels}"
        for sample_type, _ in (*self.ranges, *done.ranges):
            own, theirs = self.range_of(sample_type), done.range_of(sample_type)
            if own and theirs and own != theirs:
                return range_flag(own), range_flag(theirs)
        return None

    def flags(self) -> str:
        flags = [bands_flag(self.bands)] * bool(self.bands) + [range_flag(span) for _, span in self.ranges]
        return " ".join(flags + [f"--channels={self.channels}"] * bool(self.channels))

    def to_json(self) -> tuple[Any, ...]:
        return self if self.channels else self[:2]

    @classmethod
    def from_json(cls, value: Any) -> "RgbConversion":
        bands, ranges, *channels = value
        spans = ((str(sample_type), _range(f"{black},{white}")) for sample_type, (black, white) in ranges)
        return cls(_bands(_bands_text(tuple(bands))) if bands else (), tuple(spans), *map(_channels, channels))


def bands_flag(bands: tuple[int, ...]) -> str:
    return f"--bands={_bands_text(bands)}"


def range_flag(span: Range) -> str:
    return f"--pixel_range={_joined(span)}"


def _bands_text(bands: tuple[int, ...]) -> str:
    return "rgba" if bands == RGBA else _joined(bands)


def _joined(numbers: tuple[float, ...]) -> str:
    return ",".join(repr(number).removesuffix(".0") for number in numbers)


def _words(value: Any) -> list[str]:
    return re.split(r"\s*[,;:\s]\s*|(?<=\d)-", str(value).strip("[]() "))


def _bands(value: Any) -> tuple[int, ...]:
    words = _words(value)
    if words == ["rgba"]:
        return RGBA
    if len(words) not in (1, 3) or not all(re.fullmatch(r"[0-9]{1,5}", word) for word in words):
        raise ValueError("use three numbers for red, green and blue, such as 4,3,2, or one for grey")
    if not all(1 <= int(word) <= _MOST_BANDS for word in words):
        raise ValueError(f"count bands from 1, up to {_MOST_BANDS}")
    return tuple(map(int, words))


def _range(value: Any) -> Range:
    if bits := re.fullmatch(r"([1-9][0-9]?)[ -]?bits?", str(value).strip().lower()):
        return 0.0, 2.0 ** int(bits[1]) - 1
    try:
        black, white = map(float, _words(value))
    except ValueError:
        raise ValueError("use BLACK,WHITE such as 0,4095, or a depth such as 12bit") from None
    if not 0 < white - black < math.inf:
        raise ValueError("use finite numbers, the lower first")
    return black, white


def _channels(value: Any) -> str:
    ends = [end.strip() for end in str(value).split(",")]
    if ends != ["none"] and not (len(ends) in (2, 3) and all(re.fullmatch(r"[^{}/]+", end) for end in ends)):
        raise ValueError("a network sees three channels; name two or three, such as red,green,blue")
    return ",".join(ends)


def channels_setting() -> Any:
    return setting(
        None,
        "For pictures with a file for each channel, such as a_red.png: the endings of the names of the files that "
        "become red, green and blue, as in red,green,blue or -ch1,-ch2. none turns it off. Default: as in the model.",
        parse=_channels,
    )


@dataclass(frozen=True, kw_only=True)
class PictureSettings(Settings):
    """Deep and multi-band pictures"""

    # A resume compares these with the checkpoint's model, since the records may have set them.
    bands: str | None = setting(
        None,
        "Bands to show as red, green and blue, counted from 1, or one band as grey; rgba confirms that a fourth "
        "band is transparency. Default: as in the records or the model, else the file's colours.",
        parse=lambda value: _bands_text(_bands(value)),
        on_resume=OnResume.IGNORE,
    )
    pixel_range: str | None = setting(
        None,
        "Values for black and white in signed, floating-point and over 8-bit pictures: 0,4095 or 12bit. Default: as "
        "in the records or the model, else from the set's tags and values.",
        parse=lambda value: _joined(_range(value)),
        on_resume=OnResume.IGNORE,
    )

    @property
    def conversion(self) -> RgbConversion:
        ranges = ((ANY_TYPE, _range(self.pixel_range)),) if self.pixel_range else ()
        return RgbConversion(_bands(self.bands) if self.bands else (), ranges)


AS_FILES_SAY = RgbConversion()
