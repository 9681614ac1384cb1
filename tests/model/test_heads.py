import numpy as np
import pytest
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.model.architectures import run_head
from resnet.model.backend import Backend
from resnet.model.layers import PlainLayers
from resnet.model.structure import structure_of

RANDOM = np.random.RandomState(0)
FEATURES, KERNEL, BIAS = (RANDOM.randn(*shape).astype(np.float32) for shape in [(2, 3, 4, 6), (6, 5), (5,)])


def csra(x):
    scores = x.reshape(2, 12, 6) @ (KERNEL / np.linalg.norm(KERNEL, axis=0))
    return scores.mean(1) + 0.1 * (np.exp(scores) * scores).sum(1) / np.exp(scores).sum(1)


FORMULAS = {"linear": lambda x: x.mean((1, 2)) @ KERNEL, "max": lambda x: x.max((1, 2)) @ KERNEL, "csra": csra}


def logits_of(head, kernel=KERNEL, seed=None, **settings):
    values = {"logits/dense/kernel": tf.identity(kernel), "logits/dense/bias": BIAS}
    layers = PlainLayers(values, 1e-5, Backend(), dropout_seed=seed)
    return run_head(ModelSpec(head=head, class_num=5, **settings), layers, tf.constant(FEATURES))


@pytest.mark.parametrize("head", FORMULAS)
def test_dropout_changes_the_formula_only_in_training(head):
    expected, seed = FORMULAS[head](FEATURES) + BIAS, tf.constant([1, 2])
    np.testing.assert_allclose(logits_of(head, seed=seed), expected, atol=1e-5)
    np.testing.assert_allclose(logits_of(head, head_dropout=0.5), expected, atol=1e-5)
    assert np.abs(logits_of(head, seed=seed, head_dropout=0.5) - expected).max() > 0.1


@pytest.mark.parametrize("head", FORMULAS)
def test_a_logit_trains_only_its_own_column_of_the_classifier(head):
    """Ranks exchange only the columns of the classes that the loss weighs."""
    structure = structure_of(ModelSpec(head=head, depth=18, width=1, class_num=5))
    assert (structure.classifier, structure.has_open_branches, structure.has_dropout) == ("logits/dense", False, False)
    with tf.GradientTape() as tape:
        tape.watch(kernel := tf.constant(KERNEL))
        logit = logits_of(head, kernel)[:, 3]
    assert np.flatnonzero(tape.gradient(logit, kernel).numpy().any(0)).tolist() == [3]
