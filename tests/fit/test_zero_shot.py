"""`resnet fit` with class names and no pictures. Most tests use a tiny SigLIP with random weights."""

import json

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import resnet
from resnet.cli import fit, models, train
from resnet.errors import UserError
from resnet.fitting.survey import SIGLIP
from resnet.model.pretrained import load_weights
from resnet.training.solving.names import class_texts
from tests.data_support import built, files_in, numbered_list
from tests.model.test_sources import as_png, save
from tests.support import run_resnet
from tests.weights import from_the_hub, write_checkpoint, write_siglip

NAMES, DESCRIPTIONS = ("cat", "c17", "bare-soil"), ("", "a tall, grey bird", "")


@pytest.fixture(autouse=True)
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.csv").write_text("name,description\ncat\nc17,a tall, grey bird\nbare-soil\n")
    write_siglip(tmp_path / "siglip")
    return ["--dictionary=names.csv", "--pretrain_ckpt=siglip", "--model_dir=run", "--budget=10m"]


@pytest.mark.slow
def test_the_published_model_knows_colours_by_name_and_by_description(tmp_path):
    from_the_hub(SIGLIP)
    (tmp_path / "names.csv").write_text("name,description\nred\nc17,the colour green\nblue\n")
    fit.main(["--dictionary=names.csv", "--model_dir=run"])
    model = resnet.load_model("run")
    labels = model.predict([Image.new("RGB", (60, 40), colour) for colour in ("red", "green", "blue")], threshold=0.5)
    assert [[label.name for label in each] for each in labels] == [["red"], ["c17"], ["blue"]]
    assert (model.spec.view, model.spec.image_size) == ("squash", 224)


def test_every_command_takes_the_model_and_says_that_it_is_untuned(flags, tmp_path, caplog):
    def warns(command, *arguments):
        caplog.clear()
        assert command(["--model_dir=run", *arguments]) == 0
        return "thresholds are untuned" in caplog.text

    assert warns(fit.main, *flags)
    built(numbered_list(tmp_path, 9, 3), tmp_path / "records", dictionary="names.csv")
    assert warns(models.predict_command, "0.jpg")
    assert warns(models.explain_command, "0.jpg")
    assert warns(models.export_command, "--output=saved")
    assert warns(models.export_command, "--output=model.onnx")
    models.evaluate_command(["--model_dir=run", "--data_dir=records"])
    assert json.loads((tmp_path / "run/evaluation/metrics.json").read_text())["images"] == 9
    assert not warns(models.predict_command, "--thresholds=run/evaluation/thresholds.json", "0.jpg")

    model, pixels = resnet.load_model("run"), np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    scores, texts = model.scores(pixels), class_texts("siglip", NAMES, DESCRIPTIONS)
    likeness = model.features(pixels)[:, :12] @ texts.T
    assert model.class_names == NAMES
    np.testing.assert_array_equal(scores.argsort(axis=None), likeness.argsort(axis=None))
    for exported in (
        onnxruntime.InferenceSession("model.onnx").run(["scores"], {"images": pixels})[0],
        tf.saved_model.load("saved")(tf.constant(list(map(as_png, pixels))))["scores"],
    ):
        np.testing.assert_allclose(exported, scores, atol=1e-3)


def test_flags_choose_a_softmax_and_the_view(flags):
    fit.main([*flags, "--single_label", "--image_size=48x32", "--eval_flips=horizontal"])
    model = resnet.load_model("run")
    assert (model.spec.image_size, model.spec.eval_flips) == ("48x32", "horizontal")
    assert model.scores(np.zeros((20, 30, 3), np.uint8)).sum() == pytest.approx(1)


def test_only_overwrite_replaces_the_model_and_only_by_another_of_names(flags, tmp_path):
    fit.main(flags)
    path = tmp_path / "run/step-00000000.safetensors"
    before = files_in(tmp_path / "run"), path.stat().st_mtime_ns
    assert fit.main(flags) == 0
    labels = numbered_list(tmp_path, 9, 3)
    built(labels, tmp_path / "records")
    with pytest.raises(UserError, match="from class names alone; use another --model_dir"):
        fit.main([*flags, f"--list={labels}", "--overwrite"])
    with pytest.raises(UserError, match="from class names alone; use another --model_dir"):
        train.main(["--data_dir=records", "--model_dir=run"])
    for text in ("name,description\ncat\nc17,a small car\nbare-soil\n", "cat\ndog\n"):
        (tmp_path / "names.csv").write_text(text)
        with pytest.raises(UserError, match="add --overwrite"):
            fit.main(flags)
    assert (files_in(tmp_path / "run"), path.stat().st_mtime_ns) == before
    fit.main([*flags, "--overwrite"])
    assert load_weights("run").spec.class_names == ("cat", "dog")


def test_no_other_model_is_replaced_or_hidden(flags, tmp_path):
    fit.main(flags)
    model = load_weights("run")
    write_checkpoint(tmp_path / "trained", model.spec, model.weights, step=0)
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun/recipe.yaml").write_text("max_iter: 0\n")
    for name in ("trained", "begun", "siglip"):
        before = files_in(tmp_path / name)
        with pytest.raises(UserError, match="which a fit without labels does not write"):
            fit.main([*flags, f"--model_dir={name}", "--overwrite"])
        assert files_in(tmp_path / name) == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--lr=0.1", "--lr does not apply"),
        ("--val_list=val.csv", "--val_list does not apply"),
        ("--second_backbone=siglip", "--second_backbone does not apply"),
        ("--list=", "give --list=LABELS"),
        ("--dictionary=codes.txt", "such as 'c1' say nothing of a picture"),
        ("--dictionary=missing.txt", "missing.txt"),
        ("--pretrain_ckpt=dinov2", "has no text tower"),
        ("--pretrain_ckpt=", "hf download google/siglip-base-patch16-224"),
    ],
)
def test_what_can_give_no_model_is_refused_and_leaves_nothing(flags, tmp_path, monkeypatch, flag, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "codes.txt").write_text("c1\nc2\n")
    (tmp_path / "dinov2").mkdir()
    save("dinov2", tmp_path / "dinov2")
    with pytest.raises(UserError, match=message):
        fit.main([*flags, flag])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_ranks_write_one_model(flags, tmp_path):
    said = run_resnet("fit", *flags, ranks=2, cwd=tmp_path).stderr
    assert said.count("thresholds are untuned") == 1
    assert load_weights("run").spec.class_names == NAMES
