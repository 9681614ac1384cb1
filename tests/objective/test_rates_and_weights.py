"""Rate factors and class weights, from the flags to the update."""

import numpy as np
import pytest

from resnet.comm.runtime import Runtime
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.training.loss import batch_loss
from resnet.training.setup.resolve import cautions, resolve
from resnet.training.setup.start import find_start
from resnet.training.update.parameters import lr_factors
from tests.learners import make_learner, values_of

FACTORS = {"conv1": 1 / 32, "bn1": 1 / 32, "layer1": 1 / 16, "layer2": 1 / 8, "layer3": 1 / 4, "layer4": 1 / 2}


@pytest.mark.parametrize("xla", [False, True], ids=["fused momentum, if compiled", "packed variables"])
def test_each_stage_and_the_head_learn_at_their_own_rate(xla):
    settings = {"lr": 0.5, "weight_decay": 0.25, "bn_weight_decay": 1, "head_lr_factor": 3, "layer_decay": 0.5}
    learner = make_learner(architecture="v1.5", xla=xla, **settings)
    before, trained = values_of(learner), learner.optimizer.slots["momentum"]
    gradients = {name: np.ones(slot.shape, np.float32) for name, slot in trained.items()}
    scalars = learner.step_inputs(np.ones(5)).scalars
    learner.optimizer.apply(gradients, scalars.lr, scalars.number)
    after = values_of(learner)
    for name in (name for name in learner.network.structure.shapes if "moving" not in name):
        factor, start = FACTORS.get(name.split("/")[0].split(".")[0], 3), before[f"model/{name}"]
        expected = start - 0.5 * factor * (1 + 0.25 * start)
        np.testing.assert_allclose(after[f"model/{name}"], expected, atol=1e-5, err_msg=name)


def test_each_block_of_a_transformer_is_a_stage():
    run = resolve(TrainConfig(architecture="vit", resnet_size=2, width=8, layer_decay=0.5), DataFacts(40, 2), 1)
    factors = lr_factors(run)
    names = "patches/kernel", "blocks.0.qkv/kernel", "blocks.1.qkv/kernel", "norm/gamma", "logits/dense/bias"
    assert [factors[name] for name in names] == [1 / 8, 1 / 4, 1 / 2, 1 / 2, 1]


def test_class_weights_follow_the_counts_and_spare_the_validation_loss(tmp_path):
    asked = TrainConfig(resnet_size=18, width=1, model_dir=tmp_path, class_weights="balanced")
    run = find_start(asked, DataFacts(40, 2), 1, Runtime(1), lambda _: np.array([30, 10])).run
    assert run.positive_weights == pytest.approx([2 / 3, 2])
    logits, labels = np.zeros((1, 2), np.float32), np.float32([[0, 1]])
    assert float(batch_loss(run, logits, labels, np.ones(2, np.float32))) == pytest.approx(3 * np.log(2))
    assert float(batch_loss(run, logits, labels)) == pytest.approx(2 * np.log(2))


def test_the_mlimages_loss_gets_no_caution_with_many_classes():
    asked = TrainConfig(max_iter=100)
    assert not list(cautions(asked, resolve(asked, DataFacts(1000, 1000), 1), has_validation=True))
