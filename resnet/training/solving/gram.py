"""A Gram matrix and its penalised inverse, in a third of the memory that NumPy's products and inverse would take."""

import numpy as np

_STRIP = 512  # rows at a time


class Gram:
    """It is symmetric, so each strip of rows is kept only as far as the diagonal."""

    def __init__(self, side: int, dtype: np.typing.DTypeLike) -> None:
        self._spans = [slice(start, min(start + _STRIP, side)) for start in range(0, side, _STRIP)]
        self._strips = [np.zeros((span.stop - span.start, span.stop), dtype) for span in self._spans]
        self._inverse = np.zeros((side, side))
        self._penalty: float | None = None

    def add(self, rows: np.ndarray) -> None:
        """Add `rows @ rows.T`."""
        for span, strip in zip(self._spans, self._strips, strict=True):
            strip += rows[span] @ rows[: span.stop].T

    def inverse(self, penalty: float) -> np.ndarray:
        """Of the matrix plus `penalty` on its diagonal, in float64. That of another penalty overwrites it."""
        if penalty != self._penalty:
            for span, strip in zip(self._spans, self._strips, strict=True):
                self._inverse[span, : span.stop] = strip
            np.fill_diagonal(self._inverse, self._inverse.diagonal() + penalty)
            _invert_in_place(self._inverse, self._spans)
            self._penalty = penalty
        return self._inverse


def _invert_in_place(matrix: np.ndarray, spans: list[slice]) -> None:
    """Sweeping each block of the diagonal in turn leaves minus the inverse. Only the lower half is read."""
    for pivot in spans:
        column = np.vstack([matrix[pivot, : pivot.start].T, matrix[pivot.start :, pivot]])
        # With a Cholesky factor the update below is exactly symmetric, so rounding errors do not grow.
        root = np.linalg.inv(np.linalg.cholesky(column[pivot]))
        whitened = column @ root.T
        for span in spans:
            matrix[span, : span.stop] -= whitened[span] @ whitened[: span.stop].T
        matrix[:, pivot] = swept = whitened @ root
        matrix[pivot] = swept.T
        matrix[pivot, pivot] = -root.T @ root
    for span in spans:
        matrix[: span.start, span] = matrix[span, : span.start].T
    matrix *= -1
