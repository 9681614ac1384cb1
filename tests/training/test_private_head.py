"""No vector of a kernel head is one picture's, and heads that did hold pictures still predict."""

import dataclasses
import types

import numpy as np
import pytest

from resnet.config.model import ModelSpec
from resnet.config.train import TrainConfig
from resnet.evaluation.cache.labels import SparseLabels
from resnet.model.backend import Backend
from resnet.model.frozen import pooled
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.parts.heads.kernel import PROTOTYPES, STANDARDISE
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training.setup.resolve import model_spec
from resnet.training.solving import solve_head
from resnet.training.solving.features import RandomFeatures, standardise

SPEC = ModelSpec(architecture="v1.5", depth=18, width=16, head="kernel", class_num=3, prototypes=2048)
SPEC = dataclasses.replace(SPEC, random_features=True)
MAPS = np.random.default_rng(0).normal(size=(60, 1, 1, 2, 128)).astype(np.float32)
SETS = {
    "one": MAPS[:1],
    "five": MAPS[:5],
    "sixty": MAPS,
    "only copies": MAPS[[0] * 9],
    "mostly copies": MAPS[[0] * 200 + [1, 2, 3, 4]],
    "an outlier": np.r_[MAPS[:1], MAPS[1] + MAPS[2:] / 100],
}


def solved(maps):
    """The first picture is the first class's only one."""
    labels = np.eye(3, dtype=np.float32)[[0, *(1 + np.arange(len(maps) - 1) % 2)]]
    return solve_head(pooled(maps), SparseLabels.from_dense(labels), SPEC, 0.7)


def centred(rows):
    rows = rows - rows.mean(axis=-1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=-1, keepdims=True) + 1e-20)


@pytest.mark.parametrize("name", SETS)
def test_no_stored_vector_is_the_first_picture(name):
    head, raw = solved(SETS[name]), pooled(SETS[name])[0, 0]
    unit = centred((raw + head[f"{STANDARDISE}/bias"]) * head[f"{STANDARDISE}/gamma"])
    stored = [each for value in head.values() for each in (np.atleast_2d(value), np.atleast_2d(value).T)]
    for picture in (raw, unit):
        vectors = np.concatenate([each for each in stored if each.shape[1] == len(picture)])
        assert np.abs(centred(vectors) @ centred(picture)).max() < 0.8


def test_the_prototypes_do_not_depend_on_the_pictures():
    one, other = (solved(maps)[f"{PROTOTYPES}/0/kernel"] for maps in (MAPS[:5], MAPS[5:]))
    np.testing.assert_array_equal(one, other)


def test_the_features_give_the_quadratic_kernel():
    units = standardise(pooled(MAPS))[0]
    correlation = units[:, 0] @ units[:, 0].T / units.shape[-1]
    kernel = sum(part @ part.T for part in RandomFeatures(units.shape[-1], 65_536)(units))
    assert np.std(kernel - (correlation + correlation**2) / 2) < 0.004


def test_few_prototypes_are_raised_but_a_run_keeps_those_that_it_began_with():
    old, data = (
        dataclasses.replace(SPEC, prototypes=60, random_features=False),
        types.SimpleNamespace(
            count=60, class_num=3, class_names=None, conversion=None, questions=(), single_label=False
        ),
    )
    resumed, new = (model_spec(TrainConfig(prototypes=60), data, old, resumes=each) for each in (True, False))
    assert [(each.prototypes, each.random_features) for each in (resumed, new)] == [(60, False), (2048, True)]


def test_a_class_with_one_picture_is_still_learnt():
    head = Network(SPEC, initial_weights(SPEC, 0) | solved(MAPS), Backend(head_only=True))
    logits = head.infer(MAPS + np.roll(MAPS, 1, 0) / 4)[1]
    assert logits[:, 0].argmax() == 0


def test_a_head_of_stored_pictures_is_the_gaussian_kernel_that_it_was():
    spec, units = dataclasses.replace(SPEC, prototypes=60, random_features=False), centred(pooled(MAPS)[:, 0])
    weights = initial_weights(spec, 0) | {
        f"{PROTOTYPES}/kernel": 2 * 16 * units.T,
        f"{PROTOTYPES}/bias": np.full(60, -2, np.float32),
    }
    expected = np.exp(2 * (units @ units.T - 1)) @ weights[f"{CLASSIFIER}/kernel"]
    np.testing.assert_allclose(Network(spec, weights, Backend(head_only=True)).infer(MAPS)[1], expected, atol=1e-4)
