"""Global average pooling and one dense layer."""

from resnet.parts.heads import register_head
from resnet.parts.layers import Layers, Tensor

CLASSIFIER = "logits/dense"  # as in the original's checkpoints


@register_head("linear")
def linear(layers: Layers, features: Tensor, class_num: int, head_dropout: float) -> Tensor:
    return layers.dense(CLASSIFIER, dropped(layers, layers.mean(features), head_dropout), class_num)


def dropped(layers: Layers, x: Tensor, rate: float) -> Tensor:
    return layers.dropout(x, rate) if rate else x
