"""The per-class weights of the ML-Images loss, which follow how long each class has been present or absent."""

from typing import NamedTuple

import numpy as np

from resnet.config.labels import is_present


class Streaks(NamedTuple):
    """Steps in a row that each class has been present, and absent but drawn."""

    pos_count: np.ndarray
    neg_count: np.ndarray

    @classmethod
    def start(cls, class_num: int) -> "Streaks":
        return cls(np.zeros(class_num, np.int32), np.zeros(class_num, np.int32))


def presence(labels: np.ndarray, threshold: float) -> np.ndarray:
    return np.asarray(is_present(labels, threshold).any(axis=0))


def advance(streaks: Streaks, present: np.ndarray, drawn: np.ndarray) -> tuple[Streaks, np.ndarray]:
    """Return the streaks after a step, and that step's weights. `drawn` marks the absent classes to train."""
    positive = np.where(present, streaks.pos_count + 1, 0).astype(np.int32)
    negative = np.where(present, 0, streaks.neg_count + drawn).astype(np.int32)
    when_present = np.maximum(-np.log10((0.01 + positive) / 10), 0.01)
    when_absent = -np.log10((8 + negative) / 10)
    weights = np.where(present, when_present, drawn * np.where(when_absent > 0.01, when_absent, 0.001))
    return Streaks(positive, negative), weights.astype(np.float32)
