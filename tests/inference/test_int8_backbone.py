"""Quantising tiny backbones of every kind."""

import collections

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.export.int8.backbone import channel_statistics, open_session, quantize_backbone
from resnet.export.int8.balancing import add_gains, balance, rounded_values
from resnet.export.int8.editing import Editor, find_region, fold_batch_norms
from resnet.export.onnx_model import PLANES, build_backbone, build_onnx
from resnet.model.pretrained import Pretrained
from tests.learners import formula_weights

NETWORKS = {
    "v1.5": {"depth": 18, "width": 8},
    "mlimages": {"depth": 18, "width": 8},
    "seresnextd_32x4d": {"depth": 26, "width": 4},
    "dinov2": {"depth": 2, "width": 32, "head": "kernel", "prototypes": 768, "random_features": True},
    "vit": {"depth": 2, "width": 32},
    "siglip": {"depth": 2, "width": 32},
}
SAMPLES = np.random.default_rng(0).normal(size=(24, 3, 32, 32)).astype(np.float32)
SEEN, UNSEEN = SAMPLES[:16], SAMPLES[16:]


def samples():
    return iter(SEEN[:, None])


def tiny(architecture, **settings):
    spec = ModelSpec(architecture=architecture, class_num=3, image_size=32, **NETWORKS[architecture] | settings)
    return Pretrained(spec, formula_weights(spec), "")


def maps(model, planes=UNSEEN):
    return open_session(model.SerializeToString(), 1).run(None, {PLANES: planes})[0]


def error(found, model):
    expected = maps(build_backbone(model).onnx)
    return np.linalg.norm(maps(found) - expected) / np.linalg.norm(expected)


def int8_error(model):
    return error(quantize_backbone(model, samples, 1).onnx, model)


@pytest.mark.parametrize("architecture", NETWORKS)
def test_folding_and_balancing_change_no_result(architecture):
    model = tiny(architecture)
    editor = Editor(build_backbone(model).onnx)
    fold_batch_norms(editor)
    add_gains(editor, region := find_region(editor))
    values = rounded_values(editor, region)
    before, _ = channel_statistics(editor.model, values, samples, 1)
    factors = balance(editor, region, before)
    after, _ = channel_statistics(editor.model, values, samples, 1)
    assert error(editor.model, model) < 1e-5
    for value in values:
        assert factors[value].std() > 0
        np.testing.assert_allclose(after[value] * factors[value], before[value], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("architecture", NETWORKS)
def test_every_layer_between_the_first_and_the_head_runs_in_integers(architecture, tmp_path):
    model = tiny(architecture)
    backbone, options = quantize_backbone(model, samples, 1), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(build_onnx(model, True, backbone).SerializeToString(), options)
    found = collections.Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    convolutions = sum(value.ndim == 4 for value in model.weights.values())
    expected = {"vit": (0, 8), "dinov2": (0, 8), "siglip": (0, 10)}.get(architecture, (convolutions - 1, 0))
    assert (found["QLinearConv"], found["MatMulIntegerToFloat"]) == expected
    assert error(backbone.onnx, model) < 0.08


@pytest.mark.parametrize(("architecture", "width"), [("v1.5", 32), ("vit", 128)])
def test_weights_take_a_byte_and_cannot_saturate_sixteen_bits(architecture, width):
    model = tiny(architecture, width=width)
    rounded = quantize_backbone(model, samples, 1).onnx
    kernels = [numpy_helper.to_array(each) for each in rounded.graph.initializer if each.data_type == each.INT8]
    assert 2 * 255 * max(np.abs(kernel.astype(int)).max() for kernel in kernels) < 2**15
    first_layer = next(value.nbytes for value in model.weights.values() if value.ndim == 4)
    assert rounded.ByteSize() - first_layer < 0.3 * build_backbone(model).onnx.ByteSize()


def test_a_transformers_outlying_channel_costs_little():
    model = tiny("dinov2")
    plain = int8_error(model)
    for kind in ("gamma", "beta"):
        model.weights[f"blocks.0.norm2/{kind}"][3] *= 100
    model.weights["blocks.0.fc1/kernel"][3] /= 100
    assert int8_error(model) < 1.5 * plain


def test_nearly_dead_filters_keep_their_biases():
    model = tiny("v1.5")
    model.weights["layer2.1.conv1/kernel"][:] = 0.1
    model.weights["layer2.1.bn1/gamma"][:] = np.logspace(-8, -4, 16)
    model.weights["layer2.1.bn1/beta"][:] = 3
    assert int8_error(model) < 0.08


@pytest.mark.parametrize("architecture", ["v1.5", "vit"])
def test_corrected_biases_lessen_the_shift_of_the_means(architecture, monkeypatch):
    def shift():
        rounded = maps(quantize_backbone(model, samples, 1).onnx, SEEN)
        return np.linalg.norm((rounded - maps(build_backbone(model).onnx, SEEN)).mean(axis=(0, 2, 3)))

    model = tiny(architecture)
    corrected = shift()
    monkeypatch.setattr("resnet.export.int8.backbone.correct_biases", lambda *_: None)
    assert corrected < 0.8 * shift()


@pytest.mark.parametrize("architecture", ["v1.5", "dinov2"])
def test_results_depend_neither_on_the_run_nor_on_the_batch(architecture):
    first, second = (quantize_backbone(tiny(architecture), samples, 1).onnx for _ in range(2))
    assert first == second
    np.testing.assert_allclose(
        maps(first, UNSEEN[:1]), maps(first, np.stack([UNSEEN[0], 9 * UNSEEN[1]]))[:1], atol=1e-5
    )


def test_a_diverged_model_is_refused():
    model = tiny("vit")
    model.weights["blocks.0.fc1/bias"][0] = np.nan
    with pytest.raises(UserError, match="not finite"):
        quantize_backbone(model, samples, 1)
