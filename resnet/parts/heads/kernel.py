"""Kernel ridge regression on random features. A new head is solved in closed form, in training/solving."""

from collections.abc import Mapping
from typing import Any

from resnet.parts.heads import register_head
from resnet.parts.heads.linear import CLASSIFIER
from resnet.parts.layers import Layers, Tensor

KERNEL = "kernel"
STANDARDISE, UNIT_NORM, PROTOTYPES = "logits/standardise", "logits/unit_norm", "logits/prototypes"
EXPONENT_BIAS = -4.0  # keeps the features' sum small, and with it what an optimiser's step does to a logit
LEAST_PROTOTYPES = 2048  # fewer would lose part of the backbone's features


def usual_prototypes(pictures: int, most_to_invert: int) -> int:
    """Four a picture come close to the exact kernel. Solving inverts a matrix of the smaller of the two numbers."""
    return min(max(4 * pictures, 4096), 16_384) if pictures <= most_to_invert else most_to_invert


def holds_pictures(weights: Mapping[str, Any]) -> bool:
    """The prototypes were once training pictures, with a bias of -2."""
    return weights[f"{PROTOTYPES}/bias"].mean() > EXPONENT_BIAS + 1


@register_head(KERNEL)
def kernel(layers: Layers, features: Tensor, class_num: int, prototypes: int) -> Tensor:
    pooled = layers.concat(layers.mean(features), layers.max(features))
    unit = layers.layer_norm(UNIT_NORM, layers.scale(STANDARDISE, layers.bias(STANDARDISE, pooled)))
    # Dividing here keeps the prototypes' values large, so that an optimiser's steps do not swamp them.
    similarity = layers.dense(PROTOTYPES, layers.multiply(unit, 1 / layers.channels(unit)), prototypes)
    return layers.dense(CLASSIFIER, layers.exp(similarity), class_num)
