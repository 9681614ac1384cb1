"""--recompute_bn, in whole runs of one rank."""

import dataclasses
import shutil

import numpy as np
import pytest

import resnet
from resnet.checkpoints import file, folder
from resnet.comm.runtime import Runtime
from resnet.comm.world import World
from resnet.evaluation.run import evaluate
from resnet.inputs.pipeline import preview
from resnet.model.functional import convolve
from resnet.model.network import Network
from resnet.records import open_splits
from resnet.training import loop
from resnet.training.setup.resolve import facts_of, resolve
from resnet.training.setup.start import find_start
from resnet.training.stopping import StopRequests
from tests.learners import resolved_run
from tests.runs import SMALL, assert_same_checkpoint, train_here
from tests.support import read_metrics

SETTINGS = {"architecture": "v1.5", "loss": "bce", "ema_decay": 0.9, "recompute_bn": 2, "max_iter": 3}


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("finished")
    train_here(shapes, model_dir, **SETTINGS)
    return model_dir


@pytest.fixture
def splits(shapes):
    opened = open_splits(str(shapes), resnet.TrainConfig(), World())
    yield opened
    for dataset in opened:
        dataset.close()


def test_the_model_has_the_statistics_of_its_averaged_weights_and_was_scored_with_them(splits, finished):
    saved = folder.read_newest(finished)
    weights, (train, val) = saved.model_weights(), splits
    network = Network(saved.spec, weights)
    inputs = resolve(resnet.TrainConfig(**SMALL, **SETTINGS), facts_of(train), 1).inputs
    after_the_last_step = network.normalise(preview(train, 20, inputs)[0][12:])
    stem = convolve(after_the_last_step, weights["conv1/kernel"], 2, "NHWC").numpy().reshape(2, -1, 4)
    np.testing.assert_allclose(weights["bn1/moving_mean"], stem.mean(1).mean(0), atol=1e-5)
    np.testing.assert_allclose(weights["bn1/moving_variance"], stem.var(1, ddof=1).mean(0), rtol=1e-4)

    def score(weights):
        return evaluate(Network(saved.spec, weights), val, World(), 16).scores.summary["mAP"]

    assert read_metrics(finished, "val/mAP")[0]["val/mAP"] == score(weights) != score(saved.group(file.AVERAGE))


def test_a_run_made_longer_and_stopped_while_measuring_ends_as_an_unbroken_one(shapes, finished, tmp_path, monkeypatch):
    def signalled(*arguments, real=loop.recompute_statistics):
        reasons = iter([None, "signal"])
        with monkeypatch.context() as patch:
            patch.setattr(StopRequests, "reason", lambda _: next(reasons))
            return real(*arguments)

    train_here(shapes, tmp_path, **SETTINGS | {"max_iter": 2})
    with monkeypatch.context() as patch:
        patch.setattr(loop, "recompute_statistics", signalled)
        stopped = train_here(shapes, tmp_path, **SETTINGS)
    assert (stopped.step, stopped.stopped_by, stopped.scores) == (3, "signal", {})
    assert not folder.read_newest(tmp_path).group(file.MEASURED)
    assert train_here(shapes, tmp_path, **SETTINGS).stopped_by is None
    assert_same_checkpoint(tmp_path, finished)
    assert read_metrics(tmp_path, "val/loss")[-1]["val/loss"] == read_metrics(finished, "val/loss")[0]["val/loss"]


def test_a_run_from_a_release_without_the_setting_resumes_without_it(splits, finished, tmp_path):
    saved = folder.read_newest(shutil.copytree(finished, tmp_path, dirs_exist_ok=True))
    asked = resnet.TrainConfig(**SMALL, **SETTINGS | {"recompute_bn": None}, model_dir=tmp_path)

    def batches():
        return find_start(asked, facts_of(splits[0]), 1, Runtime(1), list).run.recompute_bn

    assert batches() == 2
    settings = {name: value for name, value in saved.state["settings"].items() if name != "recompute_bn"}
    file.write(folder.newest(tmp_path), dataclasses.replace(saved, state={**saved.state, "settings": settings}))
    assert batches() == 0


@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ({"max_iter": 6}, 2),
        ({"max_iter": 1000}, 32),
        ({"max_iter": 1001}, 0),
        ({"max_iter": -1}, 0),
        ({"max_iter": 1001, "recompute_bn": 50}, 50),
        ({"max_iter": 6, "recompute_bn": 0}, 0),
        ({"recompute_bn": 5, "freeze_bn": True}, 0),
        ({"recompute_bn": 5, "cache_features": True}, 0),
    ],
)
def test_only_short_runs_measure_unasked(settings, batches):
    assert resolved_run(**settings).recompute_bn == batches
