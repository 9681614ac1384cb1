"""Networks read from the files of timm and transformers compute what those libraries do."""

import dataclasses
import io
import json

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tensorflow as tf
from PIL import Image

import resnet
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.export.onnx_model import build_onnx
from resnet.export.saved_model import write_saved_model
from resnet.model.network import Network
from resnet.model.pretrained import load_weights
from resnet.model.variables import variable_shapes
from resnet.training.setup.resolve import resolve
from resnet.training.setup.weights import first_weights, read_pretrained
from tests.model import source_outputs
from tests.weights import from_the_hub

STORED = json.loads(source_outputs.STORED.read_text())
PUBLISHED = json.loads(source_outputs.PUBLISHED.read_text())
PREPROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": 224}


def save(name, folder, without="?", preprocessor=PREPROCESSOR, **changes):
    shapes = {key: shape for key, shape in STORED[name]["shapes"].items() if not key.startswith(without)}
    safetensors.numpy.save_file(source_outputs.seeded(shapes), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(STORED[name]["config"] | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder


def as_png(picture):
    Image.fromarray(picture).save(data := io.BytesIO(), "png")
    return data.getvalue()


@pytest.mark.parametrize("name", STORED)
def test_both_exports_give_the_librarys_logits(name, tmp_path):
    model, pixels, expected = load_weights(save(name, tmp_path)), source_outputs.pixels(), STORED[name]["logits"]
    size = f"{source_outputs.WIDTH}x{source_outputs.HEIGHT}"
    model = dataclasses.replace(model, spec=dataclasses.replace(model.spec, image_size=size, view="squash"))
    assert np.abs(np.diff(expected, axis=0)).max() > 1e-2  # so the pictures matter

    session = onnxruntime.InferenceSession(build_onnx(model, False).SerializeToString())
    np.testing.assert_allclose(session.run(["logits"], {"images": pixels})[0], expected, atol=1e-4, rtol=0)
    write_saved_model(model, tmp_path / "export")
    served = tf.saved_model.load(str(tmp_path / "export"))(tf.constant(list(map(as_png, pixels))))
    np.testing.assert_allclose(served["logits"], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights_give_the_librarys_outputs(name):
    model = from_the_hub(f"hf:{name}")
    for size, expected in PUBLISHED[name].items():
        spec = dataclasses.replace(model.spec, image_size=size)
        head = {key: np.zeros(shape, np.float32) for key, shape in variable_shapes(spec).items() if "logits" in key}
        features, logits = Network(spec, head | model.weights).infer(source_outputs.blocks(size))
        [(kind, values)] = expected.items()
        found = logits if kind == "logits" else features
        np.testing.assert_allclose(found[0, :: source_outputs.EVERY], values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "called", "backbone", "depth"),
    [
        ("resnet18d", None, "resnetd", 18),
        ("resnet18d", "gluon_resnet18_v1d", "resnetd", 18),
        ("wide_resnet50_2", None, "wide_resnet_2", 50),
        ("seresnext26t_32x4d", None, "seresnextt_32x4d", 26),
        ("seresnext26t_32x4d", "seresnext26t_32x4d.bt_in1k", "seresnextt_32x4d", 26),
    ],
)
def test_a_variant_is_known_by_its_name_or_its_tensors(name, called, backbone, depth, tmp_path, caplog):
    spec = load_weights(save(name, tmp_path, architecture=called)).spec
    assert (spec.architecture, spec.depth, spec.width) == (backbone, depth, source_outputs.TIMM_WIDTHS[name])
    assert ("wrong for resnetblur" in caplog.text) == (called is None)


def test_timms_max_pooling_is_our_head(tmp_path):
    assert load_weights(save("resnet18d", tmp_path, global_pool="max")).spec.head == "max"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("resnet18d", {"architecture": "resnetblur18d"}, "timm's resnetblur18d, which is not built"),
        ("resnet18d", {"architecture": "resnetaa18d"}, "timm's resnetaa18d, which is not built"),
        ("resnet18d", {"architecture": "resnet18"}, "does not fit the v1.5"),
        ("resnet18d", {"architecture": 18}, "not a timm configuration"),
        ("resnet18d", {"model_args": {"output_stride": 8}}, "output_stride=8"),
        ("resnet18d", {"global_pool": "avgmax"}, "global_pool=avgmax"),
        ("resnet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck=True"),
        ("resnet", {"depths": [1, 2, 3]}, "no ResNet here"),
        ("vit", {"hidden_act": "gelu_new"}, "hidden_act=gelu_new"),
        ("vit", {"model_type": "swin"}, "of type swin"),
        ("vit", {"num_hidden_layers": 3}, "missing"),
        ("vit", {"num_attention_heads": 5}, "5 heads"),
        ("vit", {"patch_size": 0}, "make no vit"),
        ("siglip", {"vision_config": {"hidden_act": "gelu"}}, "hidden_act=gelu"),
        ("siglip", {"vision_config": {"vision_use_head": False}}, "vision_use_head=False"),
        ("dinov2", {"without": "dinov2.embeddings.cls"}, "make no dinov2"),
    ],
)
def test_what_would_compute_otherwise_is_refused(name, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_weights(save(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "mean", "std"),
    [({}, 0.5, 0.25), ({"do_normalize": False}, 0, 1), ({"rescale_factor": 1 / 127.5}, 0.25, 0.125)],
)
def test_the_preprocessor_gives_the_colours(changes, mean, std, tmp_path):
    spec = load_weights(save("vit", tmp_path, preprocessor=PREPROCESSOR | changes)).spec
    assert (spec.mean, spec.std) == ((mean,) * 3, (std,) * 3)


def test_a_backbone_without_a_head_gives_features_and_no_scores(tmp_path):
    pixels = source_outputs.pixels()
    expected = resnet.load_model(
        save("dinov2", tmp_path, preprocessor=PREPROCESSOR | {"size": 16, "crop_size": 16})
    ).features(pixels)
    model = resnet.load_model(save("dinov2", tmp_path, "classifier", PREPROCESSOR | {"size": 16, "crop_size": 16}))
    np.testing.assert_array_equal(model.features(pixels), expected)
    for method in (model.predict, model.scores):
        with pytest.raises(UserError, match="no scores; train a head"):
            method(pixels)


def test_a_run_starts_from_a_backbone_without_a_head(tmp_path):
    asked = TrainConfig(pretrain_ckpt=save("dinov2", tmp_path, without="classifier"), head_bias="frequency")
    pretrained = read_pretrained(asked, data := DataFacts(9, 1))
    run = resolve(asked, data, 1, weights=pretrained.spec)
    weights = first_weights(asked, run, pretrained, lambda threshold: np.array([2]))
    assert (run.spec.architecture, run.spec.std) == ("dinov2", (0.25,) * 3)
    assert weights.pop("logits/dense/kernel").shape == (24, 1)
    assert weights.pop("logits/dense/bias") == pytest.approx(np.log(1 / 3))
    np.testing.assert_equal(weights, pretrained.weights)
