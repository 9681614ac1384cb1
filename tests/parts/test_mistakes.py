"""A faulty part or plugin is refused before the first step, in one line that names the cure."""

import itertools
import re
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf

import resnet
from resnet import TrainConfig, UserError
from resnet.checkpoints import folder
from resnet.config.resolved import DataFacts
from resnet.parts import losses
from resnet.parts.plugins import copy_plugins, load_plugins
from resnet.training.setup.plugins import overruled_flags, try_parts
from resnet.training.setup.resolve import resolve
from tests.learners import make_learner, random_batch, update
from tests.runs import flags, train_command
from tests.support import ROOT, read_metrics, run

NAMES = (f"faulty{number}" for number in itertools.count())


def check(flag, register, function, **declared):
    name = next(NAMES)
    register(name, **declared)(function)
    try_parts(resolve(TrainConfig(**{flag: name}, resnet_size=18, width=4, image_size=32), DataFacts(9, 5), 1))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x, y: tf.reduce_sum(x * y, 1), r"returns the shape \[6\] .* without a sum or mean"),
        (lambda x, y: tf.reduce_sum(x * y, 1, keepdims=True), r"returns the shape \[6, 1\]"),
        (lambda x, y: None, "returns None; return one float32 tensor"),
        (lambda x, y: x * tf.random.uniform([]), "uses RandomUniform, whose state"),
        (lambda x, y: x.numpy(), r"fails with AttributeError.*test_mistakes.py, line \d+"),
        (lambda x, y, gama: x, "asks for gama, which is no setting"),
        (lambda x: x, r"must take \(logits, labels\) first"),
        (lambda labels, logits: logits, r"takes labels first, as Keras does; take \(logits, labels\)"),
    ],
)
def test_losses(loss, message):
    with pytest.raises(UserError, match=message):
        check("loss", resnet.register_loss, loss)


@pytest.mark.parametrize(
    ("augmentation", "message"),
    [
        (lambda image, random: image / 255, r"returns float64 \[32, 32, 3\]; return a NumPy array of uint8"),
        (lambda image, random: image[1:], r"returns uint8 \[31, 32, 3\]"),
        (lambda image, random: None, "returns NoneType"),
        (lambda image, random: np.random.permutation(image), "two results for one sample.* from its argument `random`"),
        (lambda image, random: random.integers(3), "fails with AttributeError"),
    ],
)
def test_augmentations(augmentation, message):
    with pytest.raises(UserError, match=message):
        check("augmentations", resnet.register_augmentation, augmentation)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (lambda layers, x, n: layers.dense("a", layers.mean(x), 4), "one logit for each of the 5 classes"),
        (lambda layers, x, n: layers.dense("a", x, n), r"result is \[batch, 1, 1, 5\]; it must be a vector"),
        (lambda layers, x, n: tf.reduce_max(x, [1, 2]), "put TensorFlow's ops in layers.apply"),
        (lambda layers, x, n: layers.dense("a", layers.dense("a", layers.mean(x), 3), n), "two layers are called a"),
        (lambda layers, x, n: layers.apply(lambda x: tf.nn.dropout(x, 0.5), x), "layers.dropout"),
        (lambda layers, x, n: layers.apply(lambda x: tf.reduce_sum(x, 0), x), "return a map"),
        (lambda layers, x, n: layers.conv("a", x, n, 2), "use an odd size"),
        (lambda layers, x, n: layers.dense("a b", layers.mean(x), n), "cannot name a layer"),
        (lambda layers, x, n: layers.add(x, layers.mean(x)), "give both the same shape"),
        (lambda layers, x, n: layers.apply(tf.multiply, x, 2.0), "put constants inside its function"),
        (lambda layers, x, n, lr: x, "asks for lr"),
    ],
)
def test_heads(head, message):
    with pytest.raises(UserError, match=message):
        check("head", resnet.register_head, head)


@pytest.mark.parametrize(("stages", "message"), [(["stem/*"], "in none of the stages"), (["*", "b*"], "in 2 of the")])
def test_every_variable_is_in_exactly_one_stage(stages, message):
    with pytest.raises(UserError, match=f"block/kernel is {message}"):
        check("backbone", resnet.register_backbone, lambda layers, x: layers.conv("block", x, 4, 3), stages=stages)


def test_more_stages_than_there_are_cannot_be_frozen():
    with pytest.raises(UserError, match="v1.5 has 4 after its stem"):
        try_parts(resolve(TrainConfig(backbone="v1.5", freeze_stages=5), DataFacts(9, 5), 1))


def test_a_layer_that_would_never_learn_is_named():
    @resnet.register_head("idle")
    def idle(layers, x, class_num):
        layers.dense("idle", layers.mean(x), 3)
        return layers.dense("used", layers.mean(x), class_num)

    with pytest.raises(UserError, match="no gradient of the loss reaches idle/kernel"):
        update(make_learner(head="idle"), random_batch(0))


def test_a_loss_without_a_gradient_is_named():
    resnet.register_loss("hard")(lambda logits, labels: tf.cast(logits > labels, tf.float32))
    with pytest.raises(UserError, match="the loss hard has no gradient"):
        update(make_learner(loss="hard"), random_batch(0))


def test_a_flag_that_a_default_overrules_gets_a_caution():
    resnet.register_loss("stubborn")(lambda logits, labels, asl_margin=0.2, asl_gamma_neg=4: logits)
    asked = TrainConfig(loss="stubborn", asl_margin=0.1)
    [caution] = overruled_flags(asked, resolve(asked, DataFacts(9, 5), 1))
    assert caution.startswith("--asl_margin does not reach the loss stubborn")


@pytest.mark.slow
def test_an_augmentation_that_fails_later_costs_no_step(shapes, tmp_path):
    (tmp_path / "rare.py").write_text(
        "import resnet\n"
        "resnet.register_augmentation('rare')(lambda image, random: image if random.rand() > 0.02 else 1 / 0)\n"
    )
    arguments = flags(shapes, tmp_path, plugins=tmp_path / "rare.py", augmentations="rare")
    log = train_command(arguments, ranks=1, status=2).stderr
    assert re.search(r"the augmentation rare fails with ZeroDivisionError.*rare.py, line 2", log.splitlines()[-1])
    assert "Traceback" not in log
    assert folder.read_newest(tmp_path).step == read_metrics(tmp_path)[-1]["step"] > 0


def test_names():
    with pytest.raises(UserError, match="for RGB from 0 to 1"):
        resnet.register_backbone("bytes", stages=["*"], mean=(123.7, 116.3, 103.5))
    with pytest.raises(UserError, match="already has a loss called bce"):
        resnet.register_loss("bce")(lambda x, y: x)
    with pytest.raises(UserError, match=r'as in @resnet.register_loss\("mine"\)'):
        resnet.register_loss(lambda x, y: x)
    with pytest.raises(UserError, match="--loss=zzz: there is no loss called zzz; use one of asl, bce.* --plugins"):
        TrainConfig(loss="zzz")
    assert TrainConfig(loss="zzz", plugins=["a.py", "b"]).plugins == "a.py,b"


def test_plugins_that_do_not_load(tmp_path):
    (tmp_path / "broken.py").write_text("import resnet\n\nimport no_such_thing\n")
    (tmp_path / "script.py").write_text("import resnet\nresnet.train(resnet.TrainConfig())\n")
    for plugin, message in {
        tmp_path / "script.py": "script.py trains when imported",
        tmp_path / "broken.py": r"ModuleNotFoundError: .*no_such_thing.*broken.py, line 3",
        tmp_path / "absent.py": "is not a Python file",
        tmp_path: "is not a Python file",
        "no_such.module": "no such module here or on PYTHONPATH",
    }.items():
        with pytest.raises(UserError, match=message):
            load_plugins(str(plugin))


def test_a_job_copies_files_and_its_users_packages_but_not_installed_ones(tmp_path, monkeypatch):
    for name in ("a/mine.py", "b/mine.py", "lab_parts/__init__.py", "lab_parts/deep/loss.py", "lab_parts/big.npy"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"raise SystemExit('{name} was run')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = tmp_path / "code"
    plugins = copy_plugins("a/mine.py,b/mine.py,lab_parts.deep.loss,yaml", code)
    assert plugins == f"{code}/plugins/0/mine.py,{code}/plugins/1/mine.py,lab_parts.deep.loss,yaml"
    copied = sorted(str(path.relative_to(code)) for path in code.rglob("*") if path.is_file())
    assert copied == ["lab_parts/__init__.py", "lab_parts/deep/loss.py", "plugins/0/mine.py", "plugins/1/mine.py"]


def test_a_part_of_our_own_is_one_new_file(tmp_path):
    shutil.copytree(ROOT / "resnet", tmp_path / "resnet")
    source = (ROOT / "resnet/parts/losses/bce.py").read_text()
    (tmp_path / "resnet/parts/losses/hinge.py").write_text(source.replace('"bce"', '"hinge"'))
    printed = run([sys.executable, "-m", "resnet", "train", "--help"], cwd=tmp_path).stdout
    assert f"Built in: {', '.join(sorted(['hinge', *losses.LOSSES.built_in()]))}." in " ".join(printed.split())
