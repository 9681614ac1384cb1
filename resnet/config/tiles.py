"""The tiles of a mosaic, at one size of the input."""

from collections.abc import Mapping
from typing import Any

from resnet.errors import UserError
from resnet.parts.mosaics import MOSAICS
from resnet.parts.tables import table_from

_MOST_TILES = 16  # the graph that decodes a batch has an output for each

Tiles = list[list[int]]  # top, left, bottom and right of each


def tiles_for(settings: Mapping[str, Any], shape: tuple[int, int]) -> Tiles:
    (height, width), layout = shape, MOSAICS.choose(settings["mosaic_layout"], settings)
    tiles = table_from(MOSAICS, layout, ("top", "left", "bottom", "right"), height, width)
    if not 2 <= len(tiles) <= _MOST_TILES:
        raise UserError(f"the mosaic {layout.name} returns {len(tiles)} tile(s); return 2 to {_MOST_TILES}")
    for top, left, bottom, right in tiles:
        if not (0 <= top < bottom <= height and 0 <= left < right <= width):
            raise UserError(
                f"the mosaic {layout.name} returns the tile {top, left, bottom, right}, which is empty or leaves the "
                f"input of height {height} and width {width}; return (top, left, bottom, right) within that"
            )
    return tiles
