"""Every picture once in each epoch. Training knows this result, and so reads no labels for it."""

import numpy as np

from resnet.parts.samplers import UNIFORM, register_sampler


@register_sampler(UNIFORM)
def uniform(rarest: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.ones(len(rarest))
