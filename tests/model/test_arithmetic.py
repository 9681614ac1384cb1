"""Our CPU kernels in bfloat16 and int8. kernel_check.cc checks them exactly, on values that lose nothing."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from resnet.config.execution import InferenceSettings
from resnet.errors import UserError
from resnet.model.kernels import library
from resnet.model.network import Network
from tests.learners import make_learner, random_batch, update, values_of
from tests.model.test_folding import DINO, STANDARD, model_of, pictures

pytestmark = pytest.mark.parametrize("instruction_set", library.runnable_sets())


def dense(instruction_set, precision, x, kernel):
    kernels = library.load(instruction_set).in_precision(precision)
    return kernels.convolve_packed(tf.constant(x), kernels.pack(tf.constant(kernel), False), 1).numpy()


def operands():
    random = np.random.default_rng(0)
    return random.standard_normal((37, 700), np.float32), random.standard_normal((700, 90), np.float32)


def distance(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_bfloat16_rounds_both_sides_and_sums_in_float32(instruction_set):
    x, kernel = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in operands())
    assert distance(dense(instruction_set, "bfloat16", *operands()), x @ kernel) < 1e-6


def test_int8_gives_each_row_and_column_a_scale_of_its_own(instruction_set):
    x, kernel = operands()
    rows, columns = np.logspace(-6, 6, len(x), dtype=np.float32)[:, None], np.logspace(6, -6, 90, dtype=np.float32)
    found = dense(instruction_set, "int8", x * rows, kernel * columns) / rows / columns
    assert 1e-3 < distance(found, x @ kernel) < 2e-2


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("broken", [np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)], ids=["inf", "nan", "gpu"])
def test_a_broken_number_shows_where_it_counts_and_zeros_stay_zeros(instruction_set, precision, broken):
    x, kernel = operands()
    x[3, 600], kernel[5, 7], x[9], kernel[:, 11] = broken, broken, 0, 0
    found = dense(instruction_set, precision, x, kernel)
    np.testing.assert_array_equal(~np.isfinite(found), np.logical_or.outer(np.arange(37) == 3, np.arange(90) == 7))
    assert not np.nan_to_num(found[9]).any() and not np.nan_to_num(found[:, 11]).any()


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        ({**STANDARD, "width": 16}, "bfloat16"),
        (DINO, "bfloat16"),
        (DINO, "int8"),
        ({**DINO, "architecture": "siglip"}, "int8"),
    ],
    ids=str,
)
def test_features_come_close_and_do_not_depend_on_the_batch(instruction_set, shape, precision):
    model, pixels = model_of(**shape), pictures(5)
    network = Network.frozen(*model, InferenceSettings(precision=precision, cpu_kernels=instruction_set))
    assert 1e-5 < distance(network.maps(pixels), Network.frozen(*model).maps(pixels)) < 3e-2
    np.testing.assert_array_equal(network.maps(pixels)[3:], network.maps(pixels[3:]))


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"architecture": "v1.5", "freeze_bn": True}, 0.2),  # Rounding flips some ReLUs.
        ({"architecture": "dinov2", "resnet_size": 2, "width": 24, "image_size": 48}, 0.05),
    ],
    ids=str,
)
def test_an_update_in_bfloat16_comes_close(instruction_set, settings, most):
    changes = []
    for precision in ("bfloat16", "float32"):
        learner = make_learner(cpu_kernels=instruction_set, precision=precision, **settings)
        before = values_of(learner)
        assert learner.network.kernels and update(learner, random_batch(0)).applied
        changes.append(np.concatenate([(value - before[name]).ravel() for name, value in values_of(learner).items()]))
    assert 1e-4 < distance(*changes) < most


def test_int8_is_refused_without_the_kernels(instruction_set):
    with pytest.raises(UserError, match="int8 needs our CPU kernels"):
        Network.frozen(*model_of(**DINO), InferenceSettings(precision="int8", xla=True, cpu_kernels=instruction_set))
