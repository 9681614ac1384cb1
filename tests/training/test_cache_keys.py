"""Cached features are used only if computing them again would give the same."""

import contextlib
import dataclasses
import json
import shutil

import pytest

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.config.records import RecordSettings
from resnet.evaluation.cache import filling
from resnet.model.network import Network
from resnet.model.variables import initial_weights
from resnet.parts.sources import digest_of
from resnet.records import open_splits
from tests.runs import flags
from tests.support import run_resnet

TINY = ModelSpec(architecture="v1.5", depth=18, width=2, class_num=3, image_size=32)
BACKBONE = """
import resnet

@resnet.register_backbone("mine", stages=["stem/*", "last/*"])
def mine(layers, images):
    from options import CLIPS
    stem = layers.conv("stem/conv", layers.relu(images) if CLIPS else images, 8, 3)
    return layers.relu(layers.conv("last/conv", stem, 8, 3))
"""


def cached(model_dir, data_dir, **schema):
    """How many training records had features, before all are computed."""
    with contextlib.closing(open_splits(data_dir / "train", RecordSettings(), World())[0]) as dataset:
        dataset.schema = dataclasses.replace(dataset.schema, **schema)
        spec = dataclasses.replace(TINY, class_num=dataset.class_num)
        weights = initial_weights(spec, 0)
        features, store = filling.load(model_dir, dataset, spec, weights, World())
        found = features.done
        list(filling.fill(features, store, dataset, Network.frozen(spec, weights), World(), 1))
    return found


def test_labels_that_are_read_otherwise_are_not_taken_from_the_cache(shapes, tmp_path):
    assert [cached(tmp_path, shapes), cached(tmp_path, shapes)] == [0, 44]
    assert cached(tmp_path, shapes, ignores_unlisted=True) == 0


def test_a_mended_record_is_read_again(shapes, tmp_path):
    data_dir = shutil.copytree(shapes, tmp_path / "data")
    shard = next(data_dir.glob("train/*.tfrecords"))
    sound = shard.read_bytes()
    shard.write_bytes(sound[:100] + bytes(20) + sound[120:])
    assert [cached(tmp_path, data_dir), cached(tmp_path, data_dir)] == [0, 44]
    shard.write_bytes(sound)
    assert [cached(tmp_path, data_dir), cached(tmp_path, data_dir)] == [0, 44]


def test_features_take_no_more_than_the_job_may(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert filling.most_records(TINY, World()) == 0


def test_a_digest_follows_imports_and_ignores_places(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_kit").mkdir()
    for name, text in {"a.py": "import numpy, own_kit.x", "own_kit/x.py": "import own_far", "own_far.py": ""}.items():
        (tmp_path / name).write_text(text)
    first = digest_of(tmp_path / "a.py")
    assert digest_of((tmp_path / "a.py").rename(tmp_path / "b.py")) == first
    (tmp_path / "own_far.py").write_text("SCALE = 2")
    assert digest_of(tmp_path / "b.py") != first


@pytest.mark.slow
def test_evaluate_agrees_with_the_network_after_a_change_of_precision_or_code(shapes, tmp_path):
    (tmp_path / "mine.py").write_text(BACKBONE)
    (tmp_path / "options.py").write_text("CLIPS = False")
    options, run = {"cwd": tmp_path}, tmp_path / "run"
    settings = {"architecture": "mine", "plugins": "mine.py", "cache_features": True, "max_iter": 2, "loss": "bce"}
    run_resnet("train", *flags(shapes, run, **settings, precision="bfloat16"), **options)
    assert json.loads((run / "settings.json").read_text())["precision"] == "float32"

    def scores(*more, folder="evaluation"):
        run_resnet("evaluate", f"--model_dir={run}", "--plugins=mine.py", "--bootstrap=0", *more, **options)
        return (run / folder / "scores.csv").read_text()

    first = scores()
    assert scores("--precision=bfloat16", folder="evaluation/precision=bfloat16") != first
    (tmp_path / "options.py").write_text("CLIPS = True")
    assert scores() != first
