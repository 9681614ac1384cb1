"""`--format=torch` against the real timm, which runs in another Python, and LiteRT in its own interpreter."""

import dataclasses
import importlib.util
import os
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from resnet.api.model import Model
from resnet.config.model import ModelSpec, Question
from resnet.errors import UserError
from resnet.fitting.unfamiliar import statistics_of
from resnet.model.pretrained import Pretrained
from resnet.model.variables import variable_shapes
from tests.support import run

PYTHON = os.environ.get("RESNET_TEST_PEERS_PYTHON", "")
pytestmark = pytest.mark.slow
SCRIPT = """
import pathlib, runpy, sys, numpy, timm, torch
from PIL import Image
for folder in filter(pathlib.Path.is_dir, pathlib.Path(sys.argv[1]).iterdir()):
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    classifier, pictures = runpy.run_path(folder / "model.py")["Classifier"](), list(map(Image.open, sys.argv[2:]))
    results = list(map(classifier.predict, pictures))
    found = {key: torch.cat([each[key] for each in results]) for key in results[0]}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.no_grad():
        found["timm"] = network(torch.stack(list(map(classifier.transform, pictures))))
        found["timm_alone"] = network(torch.stack(list(map(transform, pictures))))
    numpy.savez(folder.with_suffix(".npz"), names=network.pretrained_cfg["label_names"], **found)
"""
BASE = ModelSpec(class_num=4, class_names=("q=a", "cat", "q=b", "q=c"), image_size=32, interpolation="bicubic")
SMALL = {"depth": 2, "width": 24}
KERNEL = {"head": "kernel", "prototypes": 2048, "random_features": True}
SECOND = ModelSpec(class_num=1, architecture="dinov2", mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25), **SMALL)
IN_TIMM = {
    "resnet": {"architecture": "v1.5", "depth": 18, "view": "squash", "batch_norm_epsilon": 1e-3},
    "resnetc": {"architecture": "resnetc", "depth": 18, "head": "max", "interpolation": "bilinear", "view": "pad"},
    "tiered": {"architecture": "seresnextt_32x4d", "depth": 26, "view": "squash-crop", "activation": "softmax"},
    "resnetd": {"architecture": "resnetd", "depth": 18, "image_size": "40x24", "interpolation": "bilinear-antialias"},
    "vit": {"architecture": "vit", **SMALL},
}
IN_MODULE = {
    "csra": {"architecture": "v1.5", "depth": 18, "head": "csra", "eval_flips": "both"},
    "dinov2": {"architecture": "dinov2", "image_size": "60x42", "view": "squash-landscape", **SMALL, **KERNEL},
    "siglip": {"architecture": "siglip", "questions": (Question("q", (0, 2, 3)),), **SMALL},
    "pair": {
        "architecture": "siglip",
        "second": SECOND,
        "image_size": 112,
        "eval_flips": "horizontal",
        **SMALL,
        **KERNEL,
    },
}


def model_of(name, fields):
    spec, random, weights = dataclasses.replace(BASE, **fields), np.random.default_rng(0), {}
    for variable, shape in variable_shapes(spec).items():
        value = random.normal(size=shape) * (np.prod(shape[:-1]) ** -0.5 if variable.endswith("kernel") else 0.2)
        weights[variable] = (np.exp(value) if variable.endswith(("gamma", "variance")) else value).astype(np.float32)
    weights["logits/dense/kernel"] *= 1000 if spec.head == "kernel" else 1
    if name == "vit":
        weights["logits/dense/kernel"][spec.width :] = 0
    features = Model(Pretrained(spec, weights, "")).features(random.integers(0, 256, (24, 5, 5, 3), np.uint8))
    return Model(Pretrained(spec, weights, "", unfamiliar=statistics_of(features, np.arange(24))))


@pytest.fixture(scope="module")
def exported(photos, tmp_path_factory):
    if not PYTHON:
        pytest.skip("set RESNET_TEST_PEERS_PYTHON to a Python that has timm")
    root = tmp_path_factory.mktemp("torch")
    models = {name: model_of(name, fields) for name, fields in (IN_TIMM | IN_MODULE).items()}
    for name, model in models.items():
        model.export(root / name, format="torch", thresholds={"cat": 0.4})
    paths = [root / f"{number}.png" for number in range(len(photos))]
    for photo, path in zip(photos, paths, strict=True):
        Image.open(photo).save(path)
    run([PYTHON, "-c", SCRIPT, root, *paths])
    return root, models, paths


@pytest.mark.parametrize("name", IN_TIMM | IN_MODULE)
def test_the_scores_are_ours(exported, name):
    root, models, paths = exported
    model, found = models[name], np.load(root / f"{name}.npz")
    scores, predictions = model.scores(paths), model.predict(paths, thresholds={"cat": 0.4})
    assert scores.std(axis=0).max() > 0.002 and list(found["names"]) == list(model.class_names)
    np.testing.assert_allclose(found["scores"], scores, atol=1e-4)
    np.testing.assert_allclose(found["unfamiliar_score"], [each.unfamiliar_score for each in predictions], rtol=0.01)
    assert [set(np.flatnonzero(row)) for row in found["decisions"]] == [{e.index for e in each} for each in predictions]
    assert ("features, not scores" in (root / name / "README.md").read_text()) == (name in IN_MODULE)
    if name in IN_TIMM:
        np.testing.assert_allclose(found["timm"], found["logits"], atol=2e-4)
    if name == "resnet":
        np.testing.assert_allclose(found["timm_alone"], found["logits"], atol=0.03)


def test_the_export_is_checked_where_timm_is_installed(exported, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, real=importlib.util.find_spec: name in "torch timm" or real(name)
    )
    monkeypatch.setattr("resnet.export.timm._epsilon", lambda spec: 10.0)
    with pytest.raises(UserError, match="differ from `predict`'s"):
        exported[1]["vit"].export(tmp_path / "out", format="torch")
    assert not list(tmp_path.iterdir())


def test_a_backbone_that_timm_lacks_is_refused(model, tmp_path):
    with pytest.raises(UserError, match="timm has no ResNet-18 .*export ONNX"):
        model.export(tmp_path / "out", format="torch")


@pytest.mark.parametrize("name", ["tiered", *IN_MODULE])
def test_the_same_networks_run_in_litert(name, tmp_path):
    model = model_of(name, (IN_TIMM | IN_MODULE)[name] | {"view": "squash"})
    run = Interpreter(model_path=str(model.export(tmp_path / "m.tflite"))).get_signature_runner()
    picture = np.random.default_rng(0).integers(0, 256, (1, *model.spec.eval_shape, 3), np.uint8)
    np.testing.assert_allclose(run(images=picture)["scores"], model.scores(picture), atol=1e-4)
