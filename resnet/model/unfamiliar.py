"""How unlike its training pictures a picture is: the Mahalanobis distance of its features, as a share of a limit.

The statistics are those of probabilistic PCA: a mean, a few directions, and one variance for all the others.
"""

from collections.abc import Mapping

from resnet.parts.layers import Layers, Tensor

LIMIT = 1.0  # A picture that scores more is unfamiliar.
SCALE, CENTRE, DIRECTIONS, DISTANCE = (f"unfamiliar/{name}" for name in ("scale", "centre", "directions", "distance"))


def unfamiliar_score(layers: Layers, features: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """From the averaged features to [batch, 1]. `layers` must have these `weights` too."""
    centred = layers.bias(CENTRE, layers.unit_length(layers.scale(SCALE, features)))
    along = layers.dense(DIRECTIONS, centred, len(weights[f"{DIRECTIONS}/bias"]))
    return layers.dense(DISTANCE, layers.concat(layers.multiply(centred, centred), layers.multiply(along, along)), 1)
