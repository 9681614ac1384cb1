"""The preprocessing of the original's classifier and feature extractor."""

import numpy as np

_RESIZED, _CROPPED = 256, 224


def original_view(pixels: np.ndarray, size: int) -> np.ndarray:
    """Short side to 256 (bilinear, no antialiasing), then the central 224; both in proportion for another `size`.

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
