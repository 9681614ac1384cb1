"""Global max pooling and one dense layer."""

from resnet.parts.heads import register_head
from resnet.parts.heads.linear import CLASSIFIER, dropped
from resnet.parts.layers import Layers, Tensor


@register_head("max")
def max_pooled(layers: Layers, features: Tensor, class_num: int, head_dropout: float) -> Tensor:
    return layers.dense(CLASSIFIER, dropped(layers, layers.max(features), head_dropout), class_num)
