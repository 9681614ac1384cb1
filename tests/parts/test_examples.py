"""The examples of docs/extending.md keep what our own parts offer."""

import json
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import tensorflow as tf
from PIL import Image

import resnet
from resnet import UserError
from resnet.checkpoints import folder
from resnet.config.inputs import AugmentSettings, InputConfig
from resnet.config.model import ModelSpec
from resnet.inputs.augmentation import augment
from resnet.model.layers import BatchStatistics
from resnet.model.network import Network
from resnet.model.variables import initial_weights, trainable_names
from tests.learners import Clones, make_learner, random_batch, update, values_of
from tests.runs import assert_same_checkpoint, flags, train_command, train_here
from tests.support import read_metrics, run, run_resnet

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("examples")]
PARTS = {"loss": "focal3", "augmentations": "cutout", "head": "mlp", "backbone": "tiny", "max_iter": 6}


@pytest.fixture(scope="module")
def trained(shapes, examples, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("trained")
    train_command(flags(shapes, model_dir, **PARTS, plugins=examples))
    return model_dir


def test_a_plugged_in_loss_equals_ours(shapes, tmp_path):
    for loss in ("mine", "bce"):
        train_here(shapes, tmp_path / loss, loss=loss, label_smoothing=0.1, max_iter=2, lr=0.001, width=8)
    mine, ours = ([line["loss"] for line in read_metrics(tmp_path / loss)] for loss in ("mine", "bce"))
    assert mine == pytest.approx(ours, rel=1e-4)
    assert_same_checkpoint(tmp_path / "mine", tmp_path / "bce", tolerance=1e-3)


def test_two_ranks_resume_exactly_from_a_recipe(shapes, examples, trained, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(PARTS | {"plugins": [str(examples)], "augmentations": ["cutout"]}))
    arguments = flags(shapes, tmp_path / "run", config=recipe)
    log = train_command(arguments, faults="SIGUSR1:1:3", status=75).stderr
    assert "backbone tiny with head mlp at 32 px in float32, focal3 loss" in log
    train_command(arguments)
    assert_same_checkpoint(tmp_path / "run", trained)


def test_a_checkpoint_names_its_parts_and_loads_no_code(shapes, examples, trained):
    picture = shapes / "pictures/val/00000.jpg"
    for command in (["predict", f"--model_dir={trained}", picture], ["train", *flags(shapes, trained)]):
        [line] = run_resnet(*command, status=2).stderr.splitlines()
        assert "needs the backbone tiny, which is not registered" in line
        assert f"the run had --plugins={examples}" in line
    run_resnet("evaluate", f"--model_dir={trained}", f"--plugins={examples}", ranks=2)
    scores = json.loads((trained / "evaluation/metrics.json").read_text())
    assert json.dumps(read_metrics(trained, "val/mAP")[-1]["val/mAP"])[:6] in json.dumps(scores)


def test_changed_parts_are_refused_on_resume(shapes, examples, trained, tmp_path):
    copy = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(UserError, match="--head from mlp to gem, --loss from focal3 to focal1"):
        train_here(shapes, copy, head="gem", loss="focal1")
    (tmp_path / "edited.py").write_text(examples.read_text().replace("256", "128"))
    done = run_resnet("train", *flags(shapes, copy, **PARTS, plugins=tmp_path / "edited.py"), "--check_only", status=2)
    assert "head/hidden/kernel is [16, 256], not [16, 128]" in done.stderr


def test_exports_agree_with_prediction(shapes, examples, trained, tmp_path):
    picture = shapes / "pictures/val/00000.jpg"
    expected = resnet.load_model(trained, plugins=examples).scores(picture)
    run_resnet("export", f"--model_dir={trained}", f"--plugins={examples}", f"--output={tmp_path / 'm.onnx'}")
    pixels = np.asarray(Image.open(picture))[None]
    [found] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["scores"], {"images": pixels})
    np.testing.assert_allclose(found, expected, atol=5e-3)


def test_a_new_head_with_tensorflows_ops_on_pretrained_weights(shapes, examples, trained, tmp_path):
    model_dir, picture = tmp_path / "run", shapes / "pictures/val/00000.jpg"
    train_here(shapes, model_dir, pretrain_ckpt=trained, head="gem", head_bias="frequency", freeze_stages=1, max_iter=2)
    before, after = (folder.read_newest(each).model_weights() for each in (trained, model_dir))
    kept = [name for name in after if name.endswith("kernel") and np.array_equal(after[name], before.get(name))]
    assert kept == ["stage1.branch.conv/kernel", "stage1.down.conv/kernel", "stem.conv/kernel"]
    assert after["head/power/value"] == pytest.approx(3, abs=0.1)
    assert after["head/power/value"] != 3

    export = ["export", f"--model_dir={model_dir}", f"--plugins={examples}"]
    assert "export a SavedModel" in run_resnet(*export, f"--output={tmp_path / 'm.onnx'}", status=2).stderr
    run_resnet(*export, f"--output={tmp_path / 'saved'}")
    found = tf.saved_model.load(tmp_path / "saved")([picture.read_bytes()])["scores"]
    np.testing.assert_allclose(found, resnet.load_model(model_dir).scores(picture), atol=1e-5)


def test_a_gpus_step_learns_what_a_cpus_does():
    settings = {"backbone": "tiny", "head": "gem", "loss": "focal", "image_size": 48}
    gpu, cpu = make_learner(xla=True, data_format="NCHW", ranks=Clones(2), **settings), make_learner(**settings)
    assert update(gpu, random_batch(0)).cost == pytest.approx(update(cpu, random_batch(0)).cost, rel=1e-4)
    for name, value in values_of(cpu).items():
        np.testing.assert_allclose(values_of(gpu)[name], value, atol=2e-4, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("settings", [{"xla": True}, {"precision": "bfloat16"}], ids=["xla", "bfloat16"])
def test_dropout_follows_the_position(settings):
    learner = make_learner(backbone="tiny", head="mlp", loss="bce", lr=0, ranks=Clones(2), **settings)
    costs = [update(learner, random_batch(0, position=position)).cost for position in (0, 4, 0)]
    assert costs[0] == costs[2] != costs[1]


def test_dropout_keeps_the_mean_and_is_off_in_prediction():
    resnet.register_head("dropped")(lambda layers, x, _: layers.dropout(layers.mean(x), 0.25))
    spec = ModelSpec(architecture="tiny", head="dropped", width=16, class_num=64, image_size=16)
    network, images = Network(spec, initial_weights(spec, 0)), np.random.default_rng(0).normal(size=(200, 16, 16, 3))
    features, dropped = network.apply(images, BatchStatistics(), dropout_seed=tf.constant([1, 2]))
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.02)
    assert np.mean(dropped) == pytest.approx(np.mean(features), rel=0.03)
    np.testing.assert_array_equal(*network.apply(images))


def test_a_backbone_reads_pytorchs_weights_by_its_own_names(shapes, tmp_path):
    spec = ModelSpec(architecture="tiny", width=4, class_num=8)
    ours = {name: value + 1 for name, value in initial_weights(spec, 7).items() if "logits" not in name}
    kinds = {"kernel": "weight", "gamma": "weight", "beta": "bias", "moving_mean": "running_mean"}
    theirs = {"classifier.weight": np.ones((3, 16), np.float32), "stem.bn.num_batches_tracked": np.array([5])}
    for name, value in ours.items():
        layer, kind = name.split("/")
        array = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value
        theirs[f"{layer}.{kinds.get(kind, 'running_var')}"] = np.ascontiguousarray(array)
    safetensors.numpy.save_file(theirs, tmp_path / "tiny.safetensors")
    settings = {"backbone": "tiny", "pretrain_ckpt": tmp_path / "tiny.safetensors", "max_iter": 1}
    train_here(shapes, tmp_path / "run", **settings, freeze_stages=2, freeze_bn=True)
    saved = folder.read_newest(tmp_path / "run")
    np.testing.assert_equal({name: saved.model_weights()[name] for name in ours}, ours)
    assert saved.spec.mean == (0.485, 0.456, 0.406)
    assert trainable_names(spec, freeze_stages=2) == ["logits/dense/kernel", "logits/dense/bias"]
    with pytest.raises(UserError, match="does not fit the backbone tiny: .* of another shape"):
        train_here(shapes, tmp_path / "wider", **settings, width=8)


def test_an_augmentation_moves_no_others_draws():
    def augmented(names):
        config = InputConfig.of(AugmentSettings(image_size=16, augmentations=names), seed=1, threads=1)
        return augment(
            config,
            [np.random.default_rng(0).integers(1, 256, (20, 20, 3), np.uint8)] * 50,
            [(20, 20)] * 50,
            np.arange(50),
        )

    resnet.register_augmentation("draws_only")(lambda image, random: random.random_sample() and image)
    plain, cut = augmented(""), augmented("cutout")
    np.testing.assert_array_equal(augmented("draws_only,cutout"), cut)
    assert not cut[cut != plain].any()
    assert 10 < (cut != plain).any(axis=3).sum(axis=(1, 2)).mean() <= 16
    assert not np.array_equal(augmented("cutout,color_jitter"), cut)


def test_the_contact_sheet_shows_an_augmentation(shapes, examples, tmp_path):
    plain = ["data", "stats", shapes, f"--plugins={examples}", "--image_size=32"]
    run_resnet(*plain, f"--contact_sheet={tmp_path / 'plain.png'}")
    run_resnet(*plain, f"--contact_sheet={tmp_path / 'cut.png'}", "--augmentations=cutout")
    before, after = (np.asarray(Image.open(tmp_path / name)) for name in ("plain.png", "cut.png"))
    assert (after != before).any()
    assert not after[after != before].any()


def test_the_script_stops_early_on_two_ranks(shapes, example_script, tmp_path):
    (tmp_path / "records").symlink_to(shapes)
    small = "epochs=30, width=4, image_size=32, batch_size=4, test_interval=1"
    (tmp_path / "script.py").write_text(example_script.replace("epochs=30", small))
    printed = run(["mpiexec", "-np", 2, sys.executable, "script.py"], cwd=tmp_path).stdout
    *rising, last = [line["val/mAP"] for line in read_metrics(tmp_path / "run", "val/mAP")]
    assert rising == sorted(rising)
    assert last < rising[-1]
    assert folder.read_newest(tmp_path / "run").step == len(rising) + 1
    assert printed.count("callback") == 2
