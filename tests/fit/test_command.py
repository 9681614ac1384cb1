"""`resnet fit` from a table of labels to a model that the other commands use."""

import csv
import dataclasses
import re
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import resnet
from resnet.checkpoints import folder
from resnet.cli import fit, models, train
from resnet.comm import self_check
from resnet.config.model import ModelSpec
from resnet.config.train import load_recipe
from resnet.evaluation.cache.backbones import Backbone
from resnet.fitting import folders, measuring, stages
from resnet.inference.scoring import saved_settings
from resnet.model.variables import initial_weights
from resnet.parts.heads.kernel import STANDARDISE
from resnet.training.stopping import STOP_FILE
from tests.data_support import files_in
from tests.runs import assert_same_checkpoint
from tests.support import read_metrics, run_resnet
from tests.weights import write_checkpoint

pytestmark = pytest.mark.slow
COLOURS = ("red", "green", "blue")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Flags for 60 tinted pictures and a tiny backbone."""
    root, random = tmp_path_factory.mktemp("given"), np.random.default_rng(0)
    rows = [["image", "labels"]]
    for number, tint in enumerate(random.integers(0, 2, (60, 3))):
        pixels = random.integers(0, 60, (32, 48, 3)) + 150 * tint
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
        rows.append([f"{number}.png", ";".join(np.compress(tint, COLOURS))])
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    spec = ModelSpec(architecture="v1.5", depth=18, width=4, class_num=7, image_size=32)
    weights = write_checkpoint(root / "weights", spec, initial_weights(spec, 0))
    return root, [f"--list={root}/labels.csv", f"--pretrain_ckpt={weights}", "--val_fraction=0.25", "--budget=10h"]


@pytest.fixture(scope="module")
def fitted(given, tmp_path_factory):
    """On two ranks."""
    model_dir = tmp_path_factory.mktemp("fit") / "run"
    flags = [*given[1], "--image_size=48x32", "--freeze_stages=all"]
    return model_dir, flags, run_resnet("fit", *flags, f"--model_dir={model_dir}", ranks=2).stderr


def test_one_command_gives_a_good_model_with_thresholds_report_and_reasons(fitted):
    model_dir, _, said = fitted
    assert read_metrics(model_dir, "val/mAP")[-1]["val/mAP"] > 0.95
    assert all((model_dir / name).is_file() for name in ("evaluation/thresholds.json", "report.html", "recipe.yaml"))
    assert "--head=kernel\n      solved in closed form" in said


def test_the_model_predicts_and_exports(given, fitted, tmp_path):
    model, picture = resnet.load_model(fitted[0]), given[0] / "0.png"
    scores = dict(zip(model.class_names, model.scores([picture])[0], strict=True))
    tinted = np.asarray(Image.open(picture)).mean(axis=(0, 1)) > 100
    assert [scores[colour] > 0.5 for colour in COLOURS] == list(tinted)
    models.export_command([f"--model_dir={fitted[0]}", f"--output={tmp_path}/m.onnx"])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    exported = session.run(["scores"], {"images": np.asarray(Image.open(picture))[None]})[0]
    assert list(exported[0]) == pytest.approx(list(scores.values()), abs=1e-3)


def test_the_recipe_gives_train_the_same_model_on_one_rank(fitted, tmp_path):
    assert train.main([f"--config={fitted[0]}/recipe.yaml", f"--model_dir={tmp_path}"]) == 0
    assert_same_checkpoint(tmp_path, fitted[0], tolerance=2e-2)


def test_the_same_command_again_changes_nothing(fitted):
    model_dir, flags, _ = fitted
    kept = [model_dir / "recipe.yaml", folder.newest(model_dir)]
    before = [path.read_bytes() for path in kept]
    assert fit.main([*flags, f"--model_dir={model_dir}"]) == 0
    assert [path.read_bytes() for path in kept] == before


def test_other_input_never_replaces_the_records_of_a_run(fitted):
    model_dir, flags, _ = fitted
    before = files_in(model_dir / "records")
    with pytest.raises(resnet.UserError, match="began with other input; use another --model_dir"):
        fit.main([*flags, "--seed=1", "--overwrite", f"--model_dir={model_dir}"])
    assert files_in(model_dir / "records") == before


def test_records_with_folds_are_validated_on_one(given, tmp_path, caplog):
    caplog.set_level("INFO", "resnet")
    assert fit.main([*given[1][:2], "--folds=3", "--image_size=32", "--check_only", f"--model_dir={tmp_path}"]) == 0
    train_count, val_count = map(int, re.findall(r"--max_train_records=(\d+) --max_val_records=(\d+)", caplog.text)[0])
    assert "--fold=0" in caplog.text and train_count + val_count == 60 and 10 < val_count < 30


def test_unfreezing_goes_on_from_the_solved_head(given, tmp_path):
    flags = [*given[1], "--image_size=32", "--eval_flips=none", "--max_iter=3", f"--model_dir={tmp_path}"]
    assert fit.main(flags) == 0
    assert_same_checkpoint(tmp_path, tmp_path / folders.UNFROZEN)
    frozen, top = folder.read_newest(tmp_path / folders.FROZEN), folder.read_newest(tmp_path)
    moved = [np.abs(top.tensors[name] - value).max() for name, value in frozen.tensors.items() if "model/" in name]
    assert top.step == 3
    assert 0 < max(moved) < 0.01
    copy = shutil.copytree(tmp_path, tmp_path / "elsewhere")
    assert {saved_settings(str(run))["data_dir"] for run in (copy, copy / folders.UNFROZEN)} == {str(copy / "records")}


def test_a_worse_unfrozen_run_does_not_replace_the_frozen_one(given, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "score_of", lambda run: run.name == folders.FROZEN)
    monkeypatch.setattr("resnet.fitting.rules._MOST_EPOCHS", 1)
    assert fit.main([*given[1], "--image_size=32", "--eval_flips=none", f"--model_dir={tmp_path}"]) == 0
    assert folder.read_newest(tmp_path / folders.UNFROZEN).step > 0
    assert_same_checkpoint(tmp_path, tmp_path / folders.FROZEN)


@pytest.fixture
def computed(monkeypatch):
    """The side of each picture that went through the backbone for the cache."""
    sides, compute = [], Backbone.compute

    def counting(backbone, pixels, held):
        sides.extend([pixels.shape[1]] * len(pixels))
        return compute(backbone, pixels, held)

    monkeypatch.setattr(Backbone, "compute", counting)
    monkeypatch.setattr(measuring, "_time_backbone", lambda spec, precisions: [1e6])
    monkeypatch.setattr(stages, "elapsed", lambda: 0)
    return sides


def recipe_of(model_dir):
    """It must be what ran."""
    recipe = load_recipe(str(model_dir / "recipe.yaml"), {}).settings
    ran = folder.read_newest(model_dir).state["settings"]
    assert all(recipe[name] == ran[name] for name in recipe.keys() - {"freeze_stages"})
    return recipe


def test_a_slow_first_timing_costs_nothing(given, tmp_path, computed, monkeypatch):
    survey = measuring.survey
    monkeypatch.setattr(measuring, "survey", lambda *a: dataclasses.replace(survey(*a), inverse_seconds=1))
    monkeypatch.setattr("resnet.fitting.backbones._USUAL_SIDE", 126)
    monkeypatch.setattr("resnet.fitting.rules._MOST_EPOCHS", 0.1)
    assert fit.main([*given[1], "--eval_flips=none", f"--model_dir={tmp_path}"]) == 0
    recipe = recipe_of(tmp_path / folders.FROZEN)
    assert [recipe[name] for name in ("max_train_records", "max_val_records", "prototypes")] == [42, 18, 8192]
    assert computed[0] < computed[-1] and computed.count(computed[-1]) == 60
    assert recipe_of(tmp_path / folders.UNFROZEN)["image_size"] == recipe["image_size"]


def test_a_stopped_fit_resumes_and_the_deadline_keeps_the_features_so_far(given, tmp_path, computed, monkeypatch):
    flags = [*given[1], "--image_size=32", "--eval_flips=none", "--freeze_stages=all", f"--model_dir={tmp_path}"]
    (tmp_path / STOP_FILE).touch()
    assert fit.main(flags) == 75
    assert len(computed) == 16
    recipe = (tmp_path / "recipe.yaml").read_bytes()
    with pytest.raises(resnet.UserError, match="began with --pretrain_ckpt"):
        fit.main([*flags, "--pretrain_ckpt=other"])
    assert (tmp_path / "recipe.yaml").read_bytes() == recipe
    monkeypatch.setattr(stages, "elapsed", lambda: 1e6)
    monkeypatch.setattr(stages, "_LEAST_SECONDS", 0)
    monkeypatch.setattr("resnet.fitting.rules._LEAST_RECORDS", 2)
    assert fit.main(flags) == 0
    recipe = recipe_of(tmp_path)
    assert [recipe[name] for name in ("max_train_records", "max_val_records", "prototypes")] == [16, 16, 8192]
    assert len(computed) == 32 and (tmp_path / "report.html").is_file()


def test_the_one_self_check_is_in_the_precision_of_the_steps(given, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(self_check, "sound_paths", lambda *a: checked.append(a[2].precision) or (self_check.PLAIN, ""))
    monkeypatch.setattr("resnet.fitting.run.oldest_gpu", lambda world: 90)
    monkeypatch.setattr("resnet.fitting.rules._LEAST_EPOCHS", 1e12)
    assert fit.main([*given[1], "--image_size=32", "--eval_flips=none", f"--model_dir={tmp_path}"]) == 0
    assert checked == ["bfloat16"]


def test_a_head_that_holds_pictures_is_not_handed_on(fitted, tmp_path):
    spec = dataclasses.replace(folder.read_newest(fitted[0]).spec, prototypes=8192, random_features=False)
    flags = [f"--pretrain_ckpt={write_checkpoint(tmp_path / 'old', spec, initial_weights(spec, 0))}", "--max_iter=1"]
    assert train.main([*flags, "--batch_size=4", f"--data_dir={fitted[0]}/records", f"--model_dir={tmp_path}/new"]) == 0
    new = folder.read_newest(tmp_path / "new")
    assert new.spec.random_features and new.model_weights()[f"{STANDARDISE}/gamma"].std() > 0.1


@pytest.mark.parametrize("length", ["--freeze_stages=all", "--max_iter=2"])
def test_a_finished_fit_refuses_flags_that_could_not_act_and_records_none(given, tmp_path, length):
    def records():
        return {path: path.read_bytes() for name in ("recipe.yaml", "settings.json") for path in tmp_path.rglob(name)}

    flags = [*given[1], "--image_size=32", f"--model_dir={tmp_path}"]
    assert fit.main([*flags, length]) == 0
    before = records()
    changes = ["--lr=0.05", "--eval_flips=none", "--max_val_records=5", "--prototypes=7", "--pretrain_ckpt=other"]
    for change in changes + ["--freeze_stages=all"] * (length == "--max_iter=2"):
        with pytest.raises(resnet.UserError, match="another --model_dir"):
            fit.main([*flags, length, change])
    assert fit.main([*flags, length, "--log_interval=7"]) == 0
    assert records() == before


def test_the_recipe_of_a_fit_that_changed_midway_shows_both_values(given, tmp_path):
    flags = [*given[1], "--image_size=32", f"--model_dir={tmp_path}"]
    assert fit.main([*flags, "--max_iter=2", "--lr=0.001"]) == 0
    assert fit.main([*flags, "--max_iter=3", "--lr=0.002"]) == 0
    assert recipe_of(tmp_path)["lr"] == 0.002
    assert "--lr from 0.001 to 0.002 after step 2" in (tmp_path / "recipe.yaml").read_text()
