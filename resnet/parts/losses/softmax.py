"""Categorical cross-entropy."""

from resnet.parts.layers import Tensor
from resnet.parts.lazy import tf
from resnet.parts.losses import register_loss

_NO_CHANCE = -1e9  # finite, since the cost of an ignored label is multiplied by 0


@register_loss("softmax", activation="softmax")
def cross_entropy(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    return -labels * tf.nn.log_softmax(tf.where(mask > 0, logits, _NO_CHANCE))
