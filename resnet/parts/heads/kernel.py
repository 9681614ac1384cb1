"""A Gaussian kernel over stored pictures' pooled features. A new one is solved in closed form, in training/solving."""

from resnet.parts.heads import register_head
from resnet.parts.heads.linear import CLASSIFIER
from resnet.parts.layers import Layers, Tensor

KERNEL = "kernel"
STANDARDISE, UNIT_NORM, PROTOTYPES = "logits/standardise", "logits/unit_norm", "logits/prototypes"


@register_head(KERNEL)
def kernel(layers: Layers, features: Tensor, class_num: int, prototypes: int) -> Tensor:
    pooled = layers.concat(layers.mean(features), layers.max(features))
    unit = layers.layer_norm(UNIT_NORM, layers.scale(STANDARDISE, layers.bias(STANDARDISE, pooled)))
    # Dividing here keeps the prototypes' values near 1, where an optimiser's steps do not swamp them.
    similarity = layers.dense(PROTOTYPES, layers.multiply(unit, 1 / layers.channels(unit)), prototypes)
    return layers.dense(CLASSIFIER, layers.exp(similarity), class_num)
