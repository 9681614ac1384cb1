import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from resnet.checkpoints import file
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.structure import structure_of
from resnet.model.variables import initial_weights, trainable_names
from resnet.parts.backbones.transformers import Transformer
from resnet.training.setup.resolve import resolve

TINY = ModelSpec(
    architecture="dinov2", depth=2, width=8, transformer=Transformer(4, 3, 2, 12, 1e-6), class_num=3, image_size="18x9"
)
DATA = DataFacts(100, 3)


def test_a_stage_is_a_block_and_all_leaves_the_head():
    assert {name.split(".")[1] for name in trainable_names(TINY, 1) if "blocks" in name} == {"1"}
    assert "norm/gamma" in trainable_names(TINY, 1)
    assert trainable_names(TINY, freeze_bn=True) == list(structure_of(TINY).shapes)
    for backbone, stages in {"dinov2": 12, "v1.5": 4, "mlimages": 5}.items():
        run = resolve(TrainConfig(architecture=backbone, freeze_stages="all"), DATA, 1)
        assert run.settings.freeze_stages == stages
        assert trainable_names(run.spec, stages) == ["logits/dense/kernel", "logits/dense/bias"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"freeze_stages": "-1"}, "at least 0, or all"),
        ({"resnet_size": 12}, "use one of 18, "),
        ({"architecture": "vit", "image_size": 8}, "no patch of 16"),
        ({"architecture": "vit", "eval_size": "32x8"}, "32x8 px hold no patch"),
    ],
)
def test_what_cannot_be_built_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        structure_of(resolve(TrainConfig(**settings), DATA, 1).spec)


def test_a_checkpoint_keeps_the_shape_for_any_size(tmp_path):
    file.write(tmp_path / "c", file.Checkpoint(TINY, 0, {}))
    spec = resolve(TrainConfig(image_size=64), DATA, 1, weights=file.read(tmp_path / "c").spec).spec
    assert spec.transformer.grid == 3
    assert structure_of(spec).shapes == structure_of(TINY).shapes


@pytest.mark.parametrize(
    ("precision", "layout", "xla", "tolerance"),
    [("float32", "NCHW", True, 1e-4), ("bfloat16", "NHWC", False, 0.1), ("float16", "NCHW", False, 0.02)],
)
def test_every_form_has_the_same_logits_and_gradients(precision, layout, xla, tolerance):
    single = dataclasses.replace(TINY, depth=1, head="csra")
    spec = dataclasses.replace(single, second=dataclasses.replace(single, architecture="siglip", std=(0.3, 0.4, 0.6)))
    weights = initial_weights(spec, 0)
    images = np.random.default_rng(0).normal(size=(2, *spec.shape, 3)).astype(np.float32)

    def results(network, xla=False):
        def compute(images, values):
            logits = network.apply(images, values=values)[1]
            return logits, tf.concat([tf.reshape(g, [-1]) for g in tf.gradients(logits, list(values.values()))], 0)

        return tf.function(compute, jit_compile=xla, autograph=False)(images, weights)

    found = results(Network(spec, weights, Backend(dtype=tf.as_dtype(precision), layout=layout)), xla)
    for ours, expected in zip(found, results(Network(spec, weights)), strict=True):
        assert ours.dtype == tf.float32
        np.testing.assert_allclose(ours, expected, atol=tolerance * np.abs(expected).max())
