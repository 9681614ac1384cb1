"""Zhang et al., "Simple and Robust Loss Design for Multi-Label Learning with Missing Labels", 2021."""

from resnet.parts.layers import Tensor
from resnet.parts.lazy import tf
from resnet.parts.losses import register_loss

_MARGIN = 1.0
_GAMMA = 2.0


@register_loss("hill")
def hill(logits: Tensor, labels: Tensor) -> Tensor:
    shifted, score = logits - _MARGIN, tf.sigmoid(logits)
    positive = tf.exp(-_GAMMA * tf.nn.softplus(shifted)) * tf.nn.softplus(-shifted)
    # The gradient is 3 p^2 (1 - p)^2, so a negative that the model is sure of, likely a missing label, is let be.
    negative = (1.5 - score) * score * score
    return labels * positive + (1 - labels) * negative
