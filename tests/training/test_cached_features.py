"""--cache_features, through whole runs."""

import dataclasses
import shutil

import numpy as np
import pytest

from resnet import UserError
from resnet.checkpoints import file, folder
from resnet.config.model import ModelSpec
from resnet.evaluation.cache import store
from resnet.evaluation.cache.backbones import Backbone
from resnet.model.backend import Backend
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.training.stopping import STOP_FILE
from tests.runs import assert_same_checkpoint, train_here

pytestmark = pytest.mark.slow
SETTINGS = {"cache_features": True, "eval_flips": "horizontal", "max_iter": 4, "loss": "bce", "warmup": 0, "lr": 0.1}
TINY = ModelSpec(architecture="v1.5", depth=18, width=2, class_num=3, image_size=64, eval_flips="horizontal")


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the batches that went through the backbone."""
    sizes, compute = [], Backbone.compute
    monkeypatch.setattr(Backbone, "compute", lambda *given: sizes.append(len(given[1])) or compute(*given))
    return sizes


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("cached")
    train_here(shapes, model_dir, **SETTINGS)
    return model_dir


@pytest.mark.parametrize("head", ["linear", "max", "csra", "kernel"])
def test_the_two_halves_give_what_the_whole_network_gives(head):
    spec = dataclasses.replace(TINY, head=head, prototypes=5 * (head == "kernel"))
    weights = initial_weights(spec, 0)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 64, 64, 3), np.uint8)
    halves = Network(spec, weights, Backend(head_only=True)).infer(Network.frozen(spec, weights).maps(pixels))
    for ours, whole in zip(halves, Network(spec, weights).infer(pixels), strict=True):
        np.testing.assert_allclose(ours, whole, atol=(3e-3 if head == "csra" else 1e-5) * np.abs(whole).max())


def test_only_the_head_learns(finished):
    checkpoint = folder.read_newest(finished)
    first = initial_weights(checkpoint.spec, checkpoint.state["settings"]["random_seed"])
    changed = {name for name, value in first.items() if (checkpoint.tensors[file.MODEL + name] != value).any()}
    assert changed == {"logits/dense/kernel", "logits/dense/bias"}


def test_a_stopped_run_keeps_its_features_and_ends_the_same(shapes, finished, tmp_path, computed, monkeypatch):
    with monkeypatch.context() as patch:
        maps = Network.maps
        patch.setattr(Network, "maps", lambda *given: (tmp_path / STOP_FILE).touch() or maps(*given))
        stopped = train_here(shapes, tmp_path, **SETTINGS)
    assert (stopped.stopped_by, stopped.checkpoint) == ("stop_file", None)
    assert 0 < sum(computed) < 65
    assert train_here(shapes, tmp_path, **SETTINGS).stopped_by is None
    assert sum(computed) == 65
    assert_same_checkpoint(tmp_path, finished)


def test_a_run_that_takes_steps_resumes_on_its_own_features(shapes, finished, tmp_path, computed):
    train_here(shapes, tmp_path / "other", **SETTINGS | {"max_iter": 0, "head": "max"})
    assert sum(computed) == 65 and not list((tmp_path / "other/features").iterdir())
    train_here(shapes, tmp_path / "run", **SETTINGS)
    assert_same_checkpoint(tmp_path / "run", finished)
    shutil.rmtree(store.shared_folder())
    assert train_here(shapes, tmp_path / "run", **SETTINGS | {"max_iter": 5}).step == 5
    assert sum(computed) == 65


def test_a_backbone_that_should_learn_is_refused(shapes, tmp_path):
    with pytest.raises(UserError, match="freezes the whole backbone"):
        train_here(shapes, tmp_path, cache_features=True, freeze_stages=2)
