"""A second run on the same pictures gives the results of a run without the cache, and does little work."""

import csv
import shutil

import numpy as np
import pytest

from resnet.checkpoints import file, folder
from resnet.cli.main import dispatch
from resnet.evaluation.cache import store
from resnet.evaluation.cache.backbones import Backbone
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.training.setup import weights
from tests.data_support import picture
from tests.runs import assert_same_checkpoint
from tests.training.test_shared_features import TINY
from tests.weights import write_checkpoint

pytestmark = pytest.mark.slow
PORTRAITS = 5


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    top = tmp_path_factory.mktemp("refit")
    for number in range(40):
        (top / f"{number}.jpg").write_bytes(picture(number, (40, 60) if number < PORTRAITS else (60, 40)))
    rows = (f"{number}.jpg,{'odd' if number % 2 else 'even'};{'abc'[number % 3] * 3}\n" for number in range(40))
    (top / "labels.csv").write_text("image,labels\n" + "".join(rows))
    backbone = write_checkpoint(tmp_path_factory.mktemp("backbone"), TINY, initial_weights(TINY, 0))
    return [f"--list={top}/labels.csv", f"--pretrain_ckpt={backbone}"]


def fit(inputs, model_dir):
    flags = ["--image_size=32", "--view=squash-landscape", "--eval_flips=horizontal", "--prototypes=2048"]
    assert dispatch(["fit", *inputs, *flags, "--freeze_stages=all", "--budget=10h", f"--model_dir={model_dir}"]) == 0
    return model_dir


def test_a_refit_reads_the_weights_once_and_equals_a_fit_without_the_cache(inputs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv(store.SIZE_VARIABLE, "0")
        alone = fit(inputs, tmp_path / "alone")
    fit(inputs, tmp_path / "first")
    read, written, load, write = [], [], weights.load_weights, file.write
    monkeypatch.setattr(weights, "load_weights", lambda *given: read.append(given) or load(*given))
    monkeypatch.setattr(file, "write", lambda *given: written.append(given[0]) or write(*given))
    monkeypatch.delattr(Backbone, "compute")
    again = fit(inputs, tmp_path / "again")
    assert (len(read), written) == (1, [folder.newest(again)])
    assert_same_checkpoint(again, alone)
    assert (again / "evaluation/scores.csv").read_text() == (alone / "evaluation/scores.csv").read_text()


def test_only_pictures_that_may_lie_on_a_side_go_through_the_backbone(inputs, tmp_path, monkeypatch):
    run, counts, predict = fit(inputs, tmp_path / "run"), [], Network.predict
    monkeypatch.setattr(Network, "predict", lambda *given: counts.append(len(given[1])) or predict(*given))

    def scores(name):
        counts.clear()
        assert dispatch(["evaluate", f"--model_dir={run}", "--split=train", f"--output={tmp_path / name}"]) == 0
        with (tmp_path / name / "scores.csv").open(encoding="utf-8-sig") as table:
            rows = list(csv.DictReader(table))
        values = [[row[name] for name in ("odd", "even", "aaa", "bbb", "ccc")] for row in rows]
        return [row["image"] for row in rows], np.array(values, float), sum(counts)

    names, cached, passes = scores("cached")
    portraits = sum(int(name.removesuffix(".jpg")) < PORTRAITS for name in names)
    assert 0 < passes == 3 * portraits
    shutil.rmtree(store.shared_folder())
    same_names, computed, passes = scores("computed")
    assert (same_names, passes) == (names, len(names) + 2 * portraits)
    np.testing.assert_allclose(cached, computed, atol=1e-4)
