import functools

import numpy as np
import pytest
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.model import functional
from resnet.model.backend import Backend
from resnet.model.layers import BatchStatistics
from resnet.model.network import Network
from resnet.model.structure import Structure, structure_of
from resnet.model.variables import initial_value, initial_weights, variable_shapes
from tests.gradients import assert_close, with_gradients


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2)])
@pytest.mark.parametrize(("channels", "filters"), [(3, 8), (4, 8), (8, 8), (16, 8), (72, 80), (80, 72)])
def test_convolution_and_its_gradients_equal_those_in_float64(size, stride, channels, filters):
    """float64 does not go through oneDNN."""
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(4, 24, 23, channels)), generator.normal(size=(size, size, channels, filters))
    plain = functools.partial(functional.convolve, stride=stride, layout="NHWC")
    exact = with_gradients(plain, *inputs, dtype="float64")
    assert_close(with_gradients(plain, *inputs), exact, 1e-4)


def test_batch_norm_across_identical_ranks_equals_that_of_the_joined_batch():
    class Twins:
        size = 2

        def sum(self, tensor, name):
            return 2 * tensor

    generator = np.random.default_rng(0)
    inputs = generator.normal(50, 2, (3, 4, 5, 6)), generator.normal(size=6), generator.normal(size=6)
    shared = with_gradients(lambda *x: functional.batch_norm_across_ranks(*x, 1e-5, "NHWC", Twins(), "n"), *inputs)
    alone = with_gradients(lambda *x: functional.batch_norm(*x, 1e-5, "NHWC"), *inputs)
    alone[2] *= (59 / 60) * (120 / 119)  # Bessel's correction for twice the count
    for found, expected in zip(shared, alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-4)


@pytest.mark.parametrize("architecture", ["mlimages", "v1.5"])
def test_channels_first_gives_the_same_logits(architecture):
    """Through XLA, which runs the GPU's layout on a CPU."""
    spec = ModelSpec(architecture=architecture, depth=18, width=2, class_num=3)
    images = np.random.default_rng(0).uniform(-1, 1, (4, 64, 64, 3)).astype(np.float32)
    last, first = (Network(spec, initial_weights(spec, 0), Backend(layout=layout)) for layout in ("NHWC", "NCHW"))
    compiled = tf.function(lambda x: first.apply(x, BatchStatistics())[1], jit_compile=True, autograph=False)
    np.testing.assert_allclose(compiled(images), last.apply(images, BatchStatistics())[1], atol=1e-3)


@pytest.mark.parametrize(("depth", "blocks"), [(18, 8), (34, 16), (50, 16), (101, 33), (152, 50), (200, 66)])
@pytest.mark.parametrize("architecture", ["mlimages", "v1.5"])
def test_depth_counts_the_layers_on_the_main_path(architecture, depth, blocks):
    spec = ModelSpec(architecture=architecture, depth=depth, class_num=3)
    names = variable_shapes(spec)
    assert sum(name.endswith("kernel") and "_b1" not in name and "downsample" not in name for name in names) == depth
    assert len(structure_of(spec).branch_ends) == blocks


def test_starting_values():
    structure = Structure({"a/kernel": (3, 3, 64, 256), "logits/dense/kernel": (200, 100)})
    kernel = initial_value("a/kernel", structure, seed=1)
    assert kernel.std() == pytest.approx((9 * 64) ** -0.5, rel=0.01)
    assert np.abs(kernel).max() == pytest.approx(2 / 0.8796 * kernel.std(), rel=0.01)
    head = initial_value("logits/dense/kernel", structure, seed=1)
    assert (head.min(), head.max()) == pytest.approx((-(0.02**0.5), 0.02**0.5), rel=0.01)
    assert not np.array_equal(kernel, initial_value("a/kernel", structure, seed=2))
