"""Class-specific residual attention (Zhu and Wu, 2021), with one head at a temperature of 1."""

from resnet.parts.heads import register_head
from resnet.parts.heads.linear import CLASSIFIER, dropped
from resnet.parts.layers import Layers, Tensor

_ATTENTION_SHARE = 0.1  # the paper's lambda


@register_head("csra")
def csra(layers: Layers, features: Tensor, class_num: int, head_dropout: float) -> Tensor:
    scores = layers.unit_dense(CLASSIFIER, dropped(layers, features, head_dropout), class_num)
    attended = layers.multiply(layers.softmax_pool(scores, scores), _ATTENTION_SHARE)
    return layers.bias(CLASSIFIER, layers.add(layers.mean(scores), attended))
