"""Cached features are used only if computing them again would give the same."""

import dataclasses
import json

import numpy as np
import pytest

from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.evaluation.cache import filling, keys
from resnet.model.structure import structure_of
from resnet.parts.backbones import BACKBONES
from resnet.parts.backbones.transformers import Transformer
from resnet.parts.sources import digest_of
from resnet.parts.views import VIEWS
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


OTHER_FEATURES = {
    "architecture": "mlimages",
    "depth": 34,
    "width": 4,
    "transformer": Transformer._make(1 for _ in Transformer._fields),
    "batch_norm_epsilon": 1e-3,
    "image_size": "48x32",
    "eval_size": 40,
    "view": "squash",
    "eval_crop": 0.9,
    "interpolation": "bicubic",
    "mean": (0.5, 0.5, 0.4),
    "std": (0.5, 0.5, 0.4),
    "head": "csra",  # It needs whole maps.
}
SAME_FEATURES = [
    {"head": "kernel", "prototypes": 7, "random_features": True},
    {"head": "max", "head_dropout": 0.5, "activation": "softmax"},
    {"class_num": 2, "class_names": ("a", "b")},
    {"eval_flips": "both"},
    {"image_size": 64, "eval_size": 32},
    {"conversion": RgbConversion(bands=(3, 2, 1))},  # A build has done it, so it shows in the pictures' bytes.
]


def key_of(pending=AS_FILES_SAY, changed=None, **fields):
    spec = dataclasses.replace(TINY, **fields)
    weights = {name: np.ones(shape, np.float32) for name, shape in structure_of(spec).shapes.items()}
    if changed:
        weights[changed].flat[-1] = np.nextafter(np.float32(1), np.float32(2))
    return keys.backbone_key(spec, weights, pending)


def test_whatever_changes_the_features_changes_the_key():
    found = [key_of(), *(key_of(**{name: value}) for name, value in OTHER_FEATURES.items())]
    found += [key_of(RgbConversion(bands=(3, 2, 1))), key_of(RgbConversion(ranges=(("uint16", (0, 4095)),)))]
    assert len(set(found)) == len(found)


def test_labels_heads_and_flips_do_not():
    assert {key_of(**fields) for fields in SAME_FEATURES} == {key_of()}


def test_the_last_bit_of_each_weight_counts_but_for_the_heads():
    structure, plain = structure_of(TINY), key_of()
    assert [name for name in structure.shapes if key_of(changed=name) == plain] == structure.head


def test_code_and_libraries_change_the_key(monkeypatch, tmp_path):
    def afresh():
        keys.code_digest.cache_clear()
        return key_of()

    assert all(list(keys.PACKAGE.glob(pattern)) for pattern in keys._CODE)
    found = [key_of()]
    with monkeypatch.context() as patch:
        patch.setattr(keys, "PACKAGE", tmp_path)
        (tmp_path / "images").mkdir()
        for change in (
            lambda: (tmp_path / "images/views.py").write_text("A = 1"),
            lambda: (tmp_path / "images/views.py").write_text("A = 2"),
            lambda: patch.setattr(keys, "_version_of", lambda library: "0"),
            lambda: patch.setattr(keys.tf, "__version__", "0"),
            lambda: patch.setattr(keys, "plugin_digests", lambda: ["edited"]),
            lambda: patch.setitem(BACKBONES.digests, TINY.architecture, "edited"),
            lambda: patch.setitem(VIEWS.digests, TINY.view, "edited"),
        ):
            change()
            found.append(afresh())
    assert afresh() == found[0] and len(set(found)) == len(found)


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
