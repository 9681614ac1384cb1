"""A run's records tell what ran, and its best score is among scores that compare."""

import json
import shutil

import pytest

from resnet import UserError
from resnet.checkpoints import file, folder
from resnet.checkpoints.choosing import choose
from resnet.checkpoints.history import read_history
from resnet.prepare.synthetic import make_dataset
from resnet.training.evaluator import Evaluator
from tests.runs import train_here

pytestmark = pytest.mark.slow
SETTINGS = {"max_iter": 3, "lr": 0.01, "lr_warmup": 0, "loss": "bce", "test_interval": 1, "recompute_bn": 0}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("finished")
    train_here(shapes, model_dir, **SETTINGS)
    return model_dir


@pytest.fixture
def run(finished, shapes, tmp_path):
    """A copy that knows its new place."""
    model_dir = shutil.copytree(finished, tmp_path / "run")
    train_here(shapes, model_dir, **SETTINGS)
    return model_dir


@pytest.fixture(scope="module")
def other_val(shapes, tmp_path_factory):
    """The same training records, and other validation records."""
    data_dir = shutil.copytree(shapes / "train", tmp_path_factory.mktemp("other") / "train").parent
    shutil.copytree(make_dataset(tmp_path_factory.mktemp("more"), train=1, val=42) / "val", data_dir / "val")
    return data_dir


def records_of(run):
    paths = [run / "settings.json", run / "versions.json", run / "metrics.jsonl", *run.glob("*.safetensors")]
    return {path.name: path.read_bytes() for path in paths}


def settings_of(run):
    return json.loads((run / "settings.json").read_text())


def score_as(monkeypatch, scores):
    """Gives each step its mAP."""
    evaluate = Evaluator.evaluate

    def scripted(evaluator):
        found, bad = evaluate(evaluator)
        return found | {"mAP": scores[evaluator.trainer.state.step]}, bad

    monkeypatch.setattr(Evaluator, "evaluate", scripted)


@pytest.mark.parametrize("change", [{"lr": 0.05}, {"eval_flips": "both"}, {"max_iter": 2}, {"precision": "bfloat16"}])
def test_a_finished_run_refuses_a_change_that_could_not_act(shapes, run, change):
    before = records_of(run)
    with pytest.raises(UserError, match=f"too late to change --{next(iter(change))} from"):
        train_here(shapes, run, **SETTINGS | change)
    assert records_of(run) == before


def test_a_finished_run_is_not_rescored_on_other_records(shapes, other_val, run):
    for data_dir, change in ((other_val, {}), (shapes, {"max_val_records": 5})):
        with pytest.raises(UserError, match="too late to change the validation records"):
            train_here(data_dir, run, **SETTINGS | change)


def test_a_command_that_takes_no_step_records_nothing(shapes, run, monkeypatch):
    before = records_of(run)
    monkeypatch.setattr("resnet.version.commit", lambda: "later")
    monkeypatch.setattr("resnet.training.reporting.Trackers", pytest.fail)
    train_here(shapes, run, max_iter=3, loss="bce", log_interval=7, trackers="mlflow")
    (run / "STOP").touch()
    assert train_here(shapes, run, **SETTINGS | {"max_iter": 9, "lr": 0.05}).stopped_by == "stop_file"
    monkeypatch.setattr("resnet.training.trainer.Trainer.start", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_here(shapes, run, **SETTINGS | {"max_iter": 9, "lr": 0.05})
    assert records_of(run) == before


def test_a_change_midway_shows_both_values(shapes, run, monkeypatch):
    monkeypatch.setattr("resnet.version.commit", lambda: "later")
    train_here(shapes, run, **SETTINGS | {"max_iter": 4, "lr": 0.05, "head_bias": "frequency"})
    train_here(shapes, run, **SETTINGS | {"max_iter": 5, "lr": 0.05})
    settings = settings_of(run)
    assert (settings["lr"], settings["head_bias"]) == (0.05, "zero")
    assert settings["changes"].split("; ") == [
        "--lr from 0.01 to 0.05 after step 3",
        "--max_iter from 3 to 4 after step 3",
        "--max_iter from 4 to 5 after step 4",
    ]
    assert settings == folder.read_newest(run).state["settings"]
    assert [entry["after_step"] for entry in json.loads((run / "versions.json").read_text())] == [0, 3]


@pytest.mark.parametrize("change", ["records", {"max_val_records": 9}, {"eval_flips": "both"}])
def test_the_best_starts_anew_when_scores_stop_comparing(shapes, other_val, tmp_path, monkeypatch, caplog, change):
    score_as(monkeypatch, {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.2, 5: 0.3, 6: 0.1, 7: 0.1})
    settings = SETTINGS | {"early_stopping": 2}
    train_here(shapes, tmp_path, **settings)
    data_dir, change = (other_val, {}) if change == "records" else (shapes, change)
    assert train_here(data_dir, tmp_path, **settings | change | {"max_iter": 9}).step == 7
    assert "starts anew" in caplog.text
    assert file.read(choose(str(tmp_path), "best")).step == 5
    assert file.read(tmp_path / "best-step-00000002.safetensors").step == 2
    history = read_history(tmp_path / "metrics.jsonl")
    assert (len(history.validation), list(history.comparable_scores())) == (7, [4, 5, 6, 7])


def test_the_top_checkpoints_of_both_sets_are_kept(shapes, other_val, tmp_path, monkeypatch):
    score_as(monkeypatch, {1: 0.5, 2: 0.9, 3: 0.6, 4: 0.2, 5: 0.3, 6: 0.1, 7: 0.1})
    settings = SETTINGS | {"keep_top_k": 1, "max_to_keep": 1}
    train_here(shapes, tmp_path, **settings)
    train_here(other_val, tmp_path, **settings | {"max_iter": 7})
    assert list(map(folder.step_of, folder.oldest_first(tmp_path))) == [2, 5, 7]
    assert file.read(choose(str(tmp_path), "best")).step == 5


def test_moved_records_keep_the_best(shapes, run, tmp_path, caplog):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    train_here(moved, run, **SETTINGS)
    assert settings_of(run)["data_dir"] == str(moved)
    train_here(moved, run, **SETTINGS | {"max_iter": 4})
    assert "anew" not in caplog.text
    assert folder.read_newest(run).state["scored_since"] == 0
