"""The outputs that a SavedModel and a LiteRT model share. Imports TensorFlow."""

import tensorflow as tf

from resnet.model.answers import answer_odds
from resnet.model.backend import Backend
from resnet.model.layers import PlainLayers
from resnet.model.pretrained import Pretrained
from resnet.model.unfamiliar import LIMIT, unfamiliar_score


def outputs_of(model: Pretrained, features: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
    logits, is_softmax = answer_odds(logits, model.spec), model.spec.activation == "softmax"
    scores = tf.nn.softmax(logits) if is_softmax else tf.sigmoid(logits)
    if model.cuts is None:
        decisions = logits >= (tf.reduce_max(logits, 1, keepdims=True) if is_softmax else 0.0)
    else:
        decisions = (_log_odds(logits) if is_softmax else logits) >= model.cuts.astype("float32")
    outputs = {"scores": scores, "logits": logits, "features": features, "decisions": decisions}
    if model.unfamiliar:
        score = unfamiliar_score(PlainLayers(model.unfamiliar, 0, Backend()), features, model.unfamiliar)[:, 0]
        outputs |= {"unfamiliar": score > LIMIT, "unfamiliar_score": score}
    return outputs


def _log_odds(logits: tf.Tensor) -> tf.Tensor:
    """The best class's rivals are summed apart from it, since a difference of sums would lose them."""
    shifted = logits - tf.reduce_max(logits, 1, keepdims=True)
    is_best = tf.one_hot(tf.argmax(logits, 1), logits.shape[1])
    shares = tf.exp(shifted) * (1 - is_best)
    return shifted - tf.math.log(tf.reduce_sum(shares, 1, keepdims=True) - shares + (1 - is_best))
