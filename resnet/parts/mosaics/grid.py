"""Four pictures, two by two."""

from itertools import pairwise

from resnet.parts.mosaics import register_mosaic


@register_mosaic("grid")
def grid(height: int, width: int) -> list[tuple[int, int, int, int]]:
    return [
        (top, left, bottom, right)
        for top, bottom in pairwise((0, height // 2, height))
        for left, right in pairwise((0, width // 2, width))
    ]
