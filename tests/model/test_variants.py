import numpy as np
import pytest
import tensorflow as tf

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.model.functional import convolve_groups
from resnet.model.structure import structure_of
from resnet.model.variables import trainable_names
from resnet.parts.backbones.standard import VARIANTS


@pytest.mark.parametrize(("groups", "inputs", "filters", "stride"), [(16, 4, 4, 1), (6, 8, 3, 2), (2, 40, 5, 1)])
def test_groups_are_convolved_apart(groups, inputs, filters, stride):
    random = np.random.RandomState(0)
    x, kernel = (
        tf.constant(random.randn(*s), "float32") for s in [(2, 5, 6, groups * inputs), (3, 3, inputs, groups * filters)]
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        pairs = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
        expected = tf.concat([tf.nn.conv2d(*pair, stride, [[0, 0], [1, 1], [1, 1], [0, 0]]) for pair in pairs], 3)
        found = convolve_groups(x, kernel, stride, "NHWC")
    np.testing.assert_allclose(found, expected, atol=1e-4)
    for source in (x, kernel):
        np.testing.assert_allclose(tape.gradient(found, source), tape.gradient(expected, source), atol=1e-4)


def test_every_variant_has_stages_and_branches_that_can_start_shut():
    for name in VARIANTS:
        spec = ModelSpec(architecture=name, depth=26, width=1, class_num=2)
        assert {variable.split(".")[0] for variable in trainable_names(spec, 3)[:-2]} == {"layer4"}
        assert [end.split(".")[-1] for end in structure_of(spec).branch_ends] == ["bn3/gamma"] * 8


def test_groups_need_bottlenecks():
    with pytest.raises(UserError, match="use --resnet_size=26"):
        structure_of(ModelSpec(architecture="resnext_32x4d", depth=18, class_num=2))
