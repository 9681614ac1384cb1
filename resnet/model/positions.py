"""Resample a transformer's position embeddings to another grid."""

import numpy as np

_A = -0.75  # PyTorch's; Pillow and TensorFlow take -0.5


def bicubic_matrix(old: int, new: int) -> np.ndarray:
    """The [new, old] weights along one axis of PyTorch's `interpolate`, without aligned corners or antialiasing."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t = np.abs(taps - centres)
    weights = np.where(t <= 1, ((_A + 2) * t - _A - 3) * t * t + 1, _A * (((t - 5) * t + 8) * t - 4))
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
