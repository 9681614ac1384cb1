"""The code that trains, against numbers from the original graph."""

import json

import numpy as np
import pytest
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.inputs.pipeline import Batch
from resnet.model.backend import Backend
from resnet.model.kernels import library
from resnet.model.layers import BatchStatistics
from resnet.model.network import Network
from resnet.model.variables import trainable_names, variable_shapes
from resnet.training.loss import ClassCounters, batch_loss, present_classes
from resnet.training.schedules import learning_rate
from resnet.training.setup.resolve import resolve
from tests.learners import (
    GOLDEN,
    KERNEL_SETS,
    Clones,
    formula_images,
    formula_weights,
    make_learner,
    resolved_run,
    update,
    values_of,
)


@pytest.mark.parametrize("depth", [50, 101, 152])
def test_variables(depth):
    golden = json.loads((GOLDEN / f"variables_resnet{depth}.json").read_text())
    spec = ModelSpec(depth=depth, class_num=11166)
    shapes = variable_shapes(spec)
    assert shapes == {entry["name"]: tuple(entry["shape"]) for entry in golden["variables"]}
    trainable = trainable_names(spec)
    assert set(trainable) == {entry["name"] for entry in golden["variables"] if entry["trainable"]}
    assert sum(np.prod(shapes[name]) for name in trainable) == golden["trainable_parameters"]


on_all_kernels = pytest.mark.parametrize("kernels", [*KERNEL_SETS, "tensorflow"])


@pytest.mark.slow
@on_all_kernels
@pytest.mark.parametrize("depth", [50, 101])
def test_forward(depth, kernels):
    golden = np.load(GOLDEN / "forward.npz")
    spec = ModelSpec(depth=depth, class_num=11166)
    network = Network(spec, formula_weights(spec), Backend(kernels=library.load(kernels)))
    for size in (224, 65):
        for mode in ("infer", "train"):
            statistics = BatchStatistics() if mode == "train" else None
            features, logits = network.apply(formula_images(size, 2, size), statistics)
            key = f"resnet{depth}_{size}_{mode}"
            np.testing.assert_allclose(features, golden[f"{key}_features"], atol=5e-5, rtol=0)
            np.testing.assert_allclose(logits[:, :512], golden[f"{key}_logits"], atol=5e-5, rtol=0)


def test_loss():
    golden = np.load(GOLDEN / "loss.npz")
    counters = ClassCounters.zeros(12)
    for step, labels in enumerate(golden["labels"]):
        present = present_classes(labels, 0.7)
        counters, weights = counters.advance(present, golden["neg_select"][step] > 0)
        logits = tf.constant(golden["logits"][step])
        with tf.GradientTape() as tape:
            tape.watch(logits)
            cost = batch_loss(resolved_run(loss="mlimages"), logits, labels, weights)
        np.testing.assert_array_equal(counters.pos_count, golden["pos_count"][step])
        np.testing.assert_array_equal(counters.neg_count, golden["neg_count"][step])
        np.testing.assert_allclose(weights, golden["loss_coef"][step], atol=2e-6, rtol=0)
        np.testing.assert_allclose(cost, golden["cross_entropy_cost"][step], rtol=1e-5)
        np.testing.assert_allclose(tape.gradient(cost, logits), golden["grad_logits"][step], atol=2e-6, rtol=0)


@pytest.mark.parametrize("recipe", ["pretrain", "finetune"])
def test_learning_rate(recipe):
    golden = json.loads((GOLDEN / "lr.json").read_text())[recipe]
    run = resolve(TrainConfig(**golden["flags"]), DataFacts(1000, 10, single_label=recipe == "finetune"), ranks=1)
    for entry in golden["values"]:
        assert learning_rate(run, entry["step"]) == pytest.approx(entry["lr"], rel=1e-6)


NORM = "model/stages_2_block_2/conv2_b2_bn/batch_normalization/"
# Each triple has the absolute tolerance at each step. One ReLU input of the first step is within rounding of zero, and
# its sign moves the next loss by 0.004. The tolerances allow either sign; golden/README.md has the figures.
LOSS_TOLERANCES, LOGIT_TOLERANCES = (1e-4, 1e-2, 1e-2), (5e-5, 5e-3, 5e-2)
SLICES = {  # Each has the variable, the part of it, and its tolerances.
    "first_conv": ("model/init/init_conv/conv2d/kernel", np.s_[3, 3], (5e-4, 2e-3, 5e-3)),
    "bn_gamma": (NORM + "gamma", np.s_[:], (3e-5, 2e-4, 4e-4)),
    "bn_beta": (NORM + "beta", np.s_[:], (2e-5, 3e-4, 8e-4)),
    "bn_moving_mean": (NORM + "moving_mean", np.s_[:], (2e-6, 1e-5, 2e-4)),
    "bn_moving_variance": (NORM + "moving_variance", np.s_[:], (2e-6, 1e-5, 2e-4)),
    "last_bn_moving_variance": (
        "model/global_pool/bn/batch_normalization/moving_variance",
        np.s_[:256],
        (2e-6, 3e-5, 2e-4),
    ),
    "dense_kernel": ("model/logits/dense/kernel", np.s_[:16], (1e-6, 1e-4, 4e-4)),
    "dense_bias": ("model/logits/dense/bias", np.s_[:], (1e-6, 4e-5, 1e-4)),
    "pos_count": ("loss/pos_count", np.s_[:], (0, 0, 0)),
    "neg_count": ("loss/neg_count", np.s_[:], (0, 0, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [*KERNEL_SETS, "tensorflow", "xla"])
def test_three_updates(kernels):
    """With XLA this is a GPU's step: fused layers, flat variables, and segments whose gradients go through buckets."""
    on_gpu = {"xla": True, "ranks": Clones(2)}
    learner = make_learner(
        12,
        **{"resnet_size": 50, "width": 64, "lr": 0.01, "neg_select": 1, "batch_norm_decay": 0.997},
        **on_gpu if kernels == "xla" else {"cpu_kernels": kernels},
    )
    learner.network.normalise = lambda images: images  # the formula images enter as they are
    golden = np.load(GOLDEN / "step.npz")
    for step in range(3):
        images = formula_images(1000 + step, 4, 64)
        logits = learner.network.apply(images, BatchStatistics())[1]
        np.testing.assert_allclose(logits, golden["logits"][step], atol=LOGIT_TOLERANCES[step], rtol=0)
        outcome = update(learner, Batch(images, golden["labels"][step], np.arange(4), {}))
        tolerance = LOSS_TOLERANCES[step]
        assert outcome.cost == pytest.approx(golden["cross_entropy_cost"][step], abs=tolerance)
        assert outcome.penalty == pytest.approx(golden["loss"][step] - golden["cross_entropy_cost"][step], abs=1e-4)
        assert outcome.lr == pytest.approx(golden["learning_rate"][step])
        values = values_of(learner)
        for key, (name, part, tolerances) in SLICES.items():
            np.testing.assert_allclose(
                values[name][part], golden[key][step], atol=tolerances[step], rtol=0, err_msg=key
            )
