"""What the configurations of timm and transformers say is obeyed, refused by name, or reported."""

import json

import numpy as np
import pytest
import safetensors.numpy

import resnet
from resnet.errors import UserError
from resnet.inputs.viewing import evaluation_view
from resnet.model.pretrained import load_weights
from tests.model import source_inputs, source_outputs
from tests.model.test_sources import PREPROCESSOR, save

STORED = json.loads(source_inputs.STORED.read_text())


def configured(kind, settings, folder):
    if kind == "timm":
        return save("resnet18d", folder, pretrained_cfg=settings)
    return save(kind, folder, preprocessor=settings)


@pytest.mark.parametrize("case", source_inputs.CASES)
def test_the_network_sees_what_its_library_shows_it(case, tmp_path):
    model = load_weights(configured(*source_inputs.CASES[case], tmp_path))
    spec = model.spec
    assert not model.unmet
    for shape, expected in zip(source_inputs.SHAPES, STORED[case], strict=True):
        seen = evaluation_view(source_inputs.picture(*shape), spec).numpy()
        found = source_inputs.summary((seen / 255 - spec.mean) / spec.std)
        assert found["shape"] == expected["shape"]
        assert np.abs(np.subtract(found["pixels"], expected["pixels"]) * spec.std).max() < 2.5 / 255


@pytest.mark.parametrize(
    ("kind", "settings", "interpolation"),
    [
        ("vit", {"size": 32}, "bilinear-antialias"),
        ("vit", {"resample": 3}, "bicubic"),
        ("resnet", {"size": 32}, "bicubic"),
        ("timm", {}, "bicubic"),
        ("timm", {"interpolation": "bilinear"}, "bilinear-antialias"),
    ],
)
def test_the_filter_is_the_librarys(kind, settings, interpolation, tmp_path):
    assert load_weights(configured(kind, settings, tmp_path)).spec.interpolation == interpolation


@pytest.mark.parametrize(
    ("name", "changes"),
    [("vit", {}), ("dinov2", {"problem_type": "single_label_classification"}), ("resnet", {}), ("resnet18d", {})],
)
def test_one_logit_gets_the_sigmoid(name, changes, tmp_path):
    height, width = source_outputs.HEIGHT, source_outputs.WIDTH
    if name == "resnet18d":
        changes = {"pretrained_cfg": {"input_size": [3, height, width], "crop_pct": 1, "mean": [0.5], "std": [0.25]}}
    processor = PREPROCESSOR | {"image_processor_type": "ViTImageProcessor", "size": [height, width]}
    path = save(name, tmp_path, preprocessor=processor, **changes) / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    head = {key: value[:1] for key, value in tensors.items() if key.startswith(("classifier", "fc"))}
    safetensors.numpy.save_file(tensors | head, path)
    scores = resnet.load_model(tmp_path).scores(source_outputs.pixels())
    logits = np.array(json.loads(source_outputs.STORED.read_text())[name]["logits"])[:, :1]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=1e-4)


def test_regression_is_refused_unless_an_activation_is_given(tmp_path):
    save("vit", tmp_path, problem_type="regression")
    with pytest.raises(UserError, match=r"problem_type=regression.*--activation"):
        resnet.load_model(tmp_path)
    assert resnet.load_model(tmp_path, activation="sigmoid").spec.activation == "sigmoid"


@pytest.mark.parametrize(
    ("kind", "settings", "flag", "named"),
    [
        ("vit", {"do_resize": False}, "view", "do_resize"),
        ("vit", {"resample": 1}, "interpolation", "resample=1"),
        ("vit", {"size": {"longest_edge": 64}}, "view", "longest_edge"),
        ("vit", {"do_pad": True, "pad_size": 300}, "view", "pad_size"),
        ("vit", {"image_processor_type": "MobileViTImageProcessor"}, "view", "MobileViT"),
        ("dinov2", {"do_center_crop": False}, "view", "do_center_crop"),
        ("dinov2", {"crop_size": {"height": 64, "width": 32}}, "view", "crop_size"),
        ("dinov2", {"size": 200}, "view", "1.12 times"),
        ("timm", {"crop_pct": 1.15}, "view", "1.15 times"),
        ("timm", {"crop_mode": "border", "crop_pct": 1}, "view", "crop_mode=border"),
        ("timm", {"interpolation": "lanczos"}, "interpolation", "lanczos"),
    ],
)
def test_a_view_that_is_not_built_needs_a_flag_in_its_place(kind, settings, flag, named, tmp_path):
    assert list(load_weights(configured(kind, settings, tmp_path)).unmet) == [flag]  # so fine-tuning can start
    with pytest.raises(UserError, match=f"{named}.*--{flag}"):
        resnet.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("vit", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("vit", {"is_causal": True}, "is_causal"),
        ("resnet18d", {"model_args": {"features_only": True}}, "features_only"),
        ("resnet18d", {"model_args": {"global_pool": ""}}, "global_pool"),
        ("resnet18d", {"pretrained_cfg": {"label_offset": 1}}, "label_offset"),
        ("resnet18d", {"pretrained_cfg": {"std": [0, 1, 1]}}, "deviation"),
    ],
)
def test_another_network_is_refused_by_name(name, changes, named, tmp_path):
    with pytest.raises(UserError, match=named):
        load_weights(save(name, tmp_path, **changes))


@pytest.mark.parametrize("name", ["vit", "dinov2", "resnet", "resnet18d"])
def test_only_unknown_keys_are_reported(name, tmp_path, caplog):
    load_weights(save(name, tmp_path))
    assert not caplog.text
    load_weights(save(name, tmp_path, preprocessor={"do_flip_channel_order": True}, temperature=2))
    assert "temperature" in caplog.text
    assert ("do_flip_channel_order" in caplog.text) == (name != "resnet18d")


def test_timms_older_files_have_everything_at_the_top(tmp_path):
    config = {"architecture": "resnet18d", "input_size": [3, 64, 64], "mean": [0.1] * 3, "labels": list("abcde")}
    (save("resnet18d", tmp_path) / "config.json").write_text(json.dumps(config))
    spec = load_weights(tmp_path).spec
    assert (spec.image_size, spec.mean, spec.class_names) == (64, (0.1,) * 3, tuple("abcde"))


def test_a_processors_file_comes_before_the_preprocessors(tmp_path):
    (save("vit", tmp_path) / "processor_config.json").write_text(json.dumps({"image_processor": {"size": 48}}))
    assert load_weights(tmp_path).spec.image_size == 48


@pytest.mark.parametrize(
    ("name", "missing", "assumed"),
    [
        ("vit", "preprocessor_config.json", "--image_size=24 --view=squash --interpolation=bilinear-antialias"),
        (
            "dinov2",
            "preprocessor_config.json",
            "--image_size=224 --view=crop --eval_crop=0.875 --interpolation=bicubic",
        ),
        ("resnet18d", "config.json", "(0.229, 0.224, 0.225), and outside training --image_size=224 --view=crop"),
    ],
)
def test_what_is_assumed_without_a_file_is_said(name, missing, assumed, tmp_path, caplog):
    (save(name, tmp_path) / missing).unlink()
    load_weights(tmp_path)
    assert assumed in caplog.text
