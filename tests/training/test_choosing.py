"""The best checkpoint, early stopping, progress, and going on from a model of ours."""

import dataclasses
import logging
import pickle
import shutil

import numpy as np
import pytest

import resnet
from resnet.checkpoints import folder
from resnet.checkpoints.choosing import choose
from resnet.model.pretrained import load_weights
from resnet.prepare.synthetic import CLASS_NAMES
from resnet.training import evaluator
from resnet.training.setup.weights import match_classes
from tests.runs import SMALL, train_here
from tests.support import ROOT, read_metrics
from tests.weights import write_checkpoint

SETTINGS = {"max_iter": 20, "test_interval": 2, "early_stopping": 4, "cache_features": True, "view": "pad", "warmup": 0}


@pytest.fixture(scope="module")
def stopped(shapes, tmp_path_factory):
    """A run whose mAP is made to peak at step 4."""
    model_dir, scores, real = tmp_path_factory.mktemp("stopped"), iter([0.3, 0.5, 0.4, 0.5]), evaluator.evaluate

    def evaluate(*arguments):
        result = real(*arguments)
        result.scores.summary["mAP"] = next(scores)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "evaluate", evaluate)
        return model_dir, train_here(shapes, model_dir, **SETTINGS)


def test_a_run_that_stops_improving_ends_for_good_and_keeps_its_best(shapes, stopped, caplog):
    model_dir, result = stopped
    caplog.set_level(logging.INFO, "resnet")
    assert (result.step, result.stopped_by, train_here(shapes, model_dir, **SETTINGS).step) == (8, None, 8)
    assert "The best validation mAP is 0.5000, at step 4" in caplog.text
    steps = [load_weights(choose(str(model_dir), which)).step for which in ("best", "last", "4", "8", None)]
    assert steps == [4, 8, 4, 8, 8]
    pixels = np.zeros((9, 9, 3), np.uint8)
    best, last = (resnet.load_model(model_dir, checkpoint=which).scores(pixels) for which in (4, "last"))
    assert not np.array_equal(best, last)
    with pytest.raises(resnet.UserError, match="no checkpoint of step 5; it has steps 4, 8"):
        choose(str(model_dir), "5")


def test_a_best_step_without_a_checkpoint_is_told(stopped, tmp_path, caplog):
    run = shutil.copytree(stopped[0], tmp_path / "run", ignore=shutil.ignore_patterns(folder.BEST))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "val/mAP": 0.9}\n')
    assert load_weights(choose(str(run), "best")).step == 8
    assert "step 3 scored 0.9000, but it has no checkpoint" in caplog.text
    with pytest.raises(resnet.UserError, match="no folder of them"):
        choose(str(ROOT / "docs"), "best")


def test_the_mean_loss_compares_with_validations_and_shows_early(shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "resnet")
    settings = {"lr": 0, "max_iter": 11, "log_interval": 100, "weight_decay": 10, "class_weights": "balanced"}
    train_here(shapes / "val", tmp_path, val_fraction=0.5, cache_features=True, loss="mlimages", **settings)
    [line], [scores] = read_metrics(tmp_path), read_metrics(tmp_path, "val/loss")
    assert line["loss"] > 5 * line["cost"] and line["mean_loss"] == pytest.approx(scores["val/loss"], rel=0.3)
    assert line["cost"] != pytest.approx(scores["val/loss"], rel=0.3)
    assert [text.split()[1] for text in caplog.messages if text.endswith(" left")] == ["2/11", "5/11", "10/11", "11/11"]


def test_classes_keep_their_weights_and_the_run_its_view(shapes, stopped, tmp_path, caplog):
    caplog.set_level(logging.INFO, "resnet")
    model = load_weights(stopped[0])
    names = ("other", *(name.upper() for name in CLASS_NAMES[:0:-1]))  # reversed, and without the first
    old = write_checkpoint(tmp_path / "old", dataclasses.replace(model.spec, class_names=names), model.weights)
    settings = {"data_dir": shapes, "model_dir": tmp_path / "new", "pretrain_ckpt": old, "head_bias": "frequency"}
    resnet.train(resnet.TrainConfig(**settings, max_iter=0))
    new = load_weights(tmp_path / "new")
    assert "Kept the head's weights of 7 classes, matched by name; new: 1, left behind: 1" in caplog.text
    for name in ("logits/dense/kernel", "logits/dense/bias"):
        np.testing.assert_array_equal(new.weights[name][..., 1:], model.weights[name][..., :0:-1])
    assert -3 < new.weights["logits/dense/bias"][0] < -0.5
    assert (new.spec.image_size, new.spec.view) == (SMALL["image_size"], "pad")
    shutil.rmtree(old)
    assert resnet.train(resnet.TrainConfig(**settings, max_iter=0)).stopped_by is None  # it resumes without them


def test_a_flag_overrules_the_checkpoints_size_and_a_begun_run_keeps_its_own(shapes, stopped, tmp_path):
    settings = {"data_dir": shapes / "val", "model_dir": tmp_path, "pretrain_ckpt": stopped[0], "max_iter": 0}
    resnet.train(resnet.TrainConfig(**settings, image_size=224, view="crop"))  # as the last release began such a run
    resnet.train(resnet.TrainConfig(**settings))
    assert (load_weights(tmp_path).spec.image_size, load_weights(tmp_path).spec.view) == (224, "crop")


def test_a_config_knows_what_it_was_given_and_can_be_copied():
    config = resnet.TrainConfig(image_size=224, view="pad")
    assert config.named == pickle.loads(pickle.dumps(config)).named == {"image_size", "view"}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.epochs = 3
    assert pickle.loads(pickle.dumps(config)) == config == resnet.TrainConfig(**vars(config))


def test_names_match_exactly_first_and_never_in_doubt():
    assert match_classes(["Cat", "cat", "sea_lion", "a", "a"], ["cat", "CAT", "Sea lion", "a"]) == {0: 1, 1: 0, 2: 2}
