"""Pictures with a file for each channel. One is named as a shell would expand it: `a{_red,_green,_blue}.png`."""

import io
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from resnet.errors import UserError
from resnet.images.faults import BadImage

_ENDS = re.compile(r"(.*)\{([^{}/]+,[^{}/]+)\}(\.\w+)?")
_COLOUR = "_(?:red|green|blue|yellow)"
_SUFFIX = r"(\.[a-zA-Z]\w{1,3})?"


def ends_of(flag: str | None) -> tuple[str, ...]:
    """Return how the names of the channels' files end, given the value of --channels."""
    return tuple(f"_{end}" if end[0].isalnum() else end for end in flag.split(",")) if flag and flag != "none" else ()


def name_of(name: str, ends: Sequence[str], wanted: Sequence[str]) -> str:
    """Turn the name of a picture, or of any one of its files, into the name of the `wanted` files."""
    any_end = "|".join([*map(re.escape, ends), _COLOUR, r"\{[^{}/]+,[^{}/]+\}"])
    found = re.fullmatch(f"(.*?)(?:{any_end})?{_SUFFIX}", name, re.DOTALL)
    assert found
    return found[1] + (f"{{{','.join(wanted)}}}" if wanted[1:] else wanted[0]) + (found[2] or "")


def files_of(name: str) -> list[str]:
    """The name itself, unless it stands for several."""
    found = _ENDS.fullmatch(name) if "}" in name else None
    return [found[1] + end + (found[3] or "") for end in found[2].split(",")] if found else [name]


def refuse_lone_channels(names: Iterable[str], where: object) -> None:
    """Stop if the first names are nothing but the red, green and blue files of some pictures."""
    first = set(itertools.islice(names, 24))
    stems = [re.fullmatch(rf"(.*){_COLOUR}{_SUFFIX}", name) for name in first]
    if all(stems) and 0 < 3 * len({stem[1] for stem in stems if stem}) <= len(first):
        raise UserError(
            f"the images of {where} seem to be one file for each channel; give --channels=red,green,blue to make one "
            "picture of them, or --channels=none"
        )


def stacked(files: Sequence[bytes]) -> bytes:
    """One TIFF with these files as red, green and blue, so that deep samples are scaled as any other picture's."""
    import tifffile

    from resnet.images import samples_of

    planes = [samples_of(data) for data in files]
    if len({(plane.shape, plane.dtype) for plane in planes}) > 1:
        raise BadImage("the files of its channels differ in size or depth")
    tifffile.imwrite(result := io.BytesIO(), np.dstack([*planes, np.zeros_like(planes[0])][:3]), photometric="rgb")
    return result.getvalue()
