"""The answers to a question compete, by a softmax. Their logits become its log-odds, so the sigmoids sum to 1."""

import numpy as np
import tensorflow as tf

from resnet.config.model import ModelSpec


def answer_odds(logits: tf.Tensor, spec: ModelSpec) -> tf.Tensor:
    """Apply this last, after any averaging over mirror images and turns."""
    for question in spec.competing:
        own, count = tf.gather(logits, question.classes, axis=1), len(question.classes)
        rivals = own[:, None, :] + question.without_own
        # LiteRT lacks an op of `reduce_logsumexp`.
        most = tf.stop_gradient(tf.reduce_max(rivals, 2))
        others = most + tf.math.log(tf.reduce_sum(tf.exp(rivals - most[..., None]), 2))
        places = np.full(spec.class_num, count, np.int32)
        places[list(question.classes)] = range(count)
        logits -= tf.gather(tf.pad(others, [[0, 0], [0, 1]]), places, axis=1)
    return logits
