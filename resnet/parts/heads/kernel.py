"""Ridge regression with a quadratic kernel, by random features. A new head is solved in training/solving."""

import itertools
import math

from resnet.parts.heads import register_head
from resnet.parts.heads.linear import CLASSIFIER
from resnet.parts.layers import Layers, Tensor

KERNEL = "kernel"
STANDARDISE, UNIT_NORM, PROTOTYPES = "logits/standardise", "logits/unit_norm", "logits/prototypes"
WIDTH = 256  # of a block of features
FEATURE_SCALE = 0.01  # keeps the sum of the features small, and with it what an optimiser's step does to a logit
LEAST_PROTOTYPES = 2048  # fewer would lose much of the backbone's features
_MOST_WEIGHTS = 2**26  # of the classifier, which then takes 268 MB


@register_head(KERNEL)
def kernel(layers: Layers, features: Tensor, class_num: int, prototypes: int, random_features: bool) -> Tensor:
    pooled = layers.concat(layers.mean(features), layers.max(features))
    unit = layers.layer_norm(UNIT_NORM, layers.scale(STANDARDISE, layers.bias(STANDARDISE, pooled)))
    # Dividing here keeps the next layer's weights large, so that an optimiser's steps do not swamp them.
    unit = layers.multiply(unit, 1 / layers.channels(unit))
    if not random_features:  # older checkpoints have a Gaussian kernel over their training pictures
        return layers.dense(CLASSIFIER, layers.exp(layers.dense(PROTOTYPES, unit, prototypes)), class_num)
    count, pairs = layout(layers.channels(unit), prototypes)
    blocks = [layers.dense(f"{PROTOTYPES}/{number}", unit, WIDTH) for number in range(count)]
    products = [layers.multiply(blocks[one], blocks[other]) for one, other in pairs]
    return layers.dense(CLASSIFIER, layers.multiply(layers.concat(*blocks, *products), FEATURE_SCALE), class_num)


def layout(channels: int, features: int) -> tuple[int, list[tuple[int, int]]]:
    """How many blocks are projections, and the pairs of them whose products are the others."""
    blocks = math.ceil(features / WIDTH)
    count = min(blocks, max(math.ceil(channels / WIDTH), math.ceil(math.sqrt(2 * blocks))))
    pairs = sorted(itertools.combinations(range(count), 2), key=lambda pair: pair[1] - pair[0])
    return count, pairs[: blocks - count]


def usual_prototypes(pictures: int, classes: int, most_to_invert: int) -> int:
    """Solving inverts a matrix whose side is the pictures or the features, whichever are fewer."""
    most = min(65_536 if pictures <= most_to_invert else most_to_invert, _MOST_WEIGHTS // classes)
    return max(min(max(32 * pictures, 8192), most), LEAST_PROTOTYPES) // WIDTH * WIDTH
