"""Draw a picture more often the rarer its rarest class is, as repeat factor sampling does (Gupta et al., 2019)."""

import numpy as np

from resnet.parts.samplers import register_sampler


@register_sampler("balanced")
def balanced(rarest: np.ndarray, counts: np.ndarray, balance_power: float) -> np.ndarray:
    return (np.maximum(counts, 1) ** -float(balance_power))[rarest]
