"""`fit` flips only if the pictures show that a mirror image keeps its labels."""

import numpy as np
import pytest
from PIL import Image

from resnet.cli import fit
from resnet.config.model import ModelSpec
from resnet.config.train import load_recipe
from resnet.evaluation.cache.backbones import Backbone
from resnet.evaluation.cache.labels import SparseLabels
from resnet.fitting import folders
from resnet.model.variables import initial_weights
from resnet.training.solving import mirrors
from tests.support import read_metrics
from tests.weights import write_checkpoint


def judged(counts, direction):
    """The last two classes look alike but for `direction`, which a mirror reverses."""
    random, classes = np.random.default_rng(0), np.repeat(np.arange(len(counts)), counts)
    looks = random.normal(size=(len(counts), 64))[classes.clip(max=len(counts) - 2)]
    side = np.r_[np.zeros(len(counts) - 2), direction, -direction][classes, None] * random.normal(size=64)
    pooled = np.stack([looks + side, looks - side], axis=1) + random.normal(0, 0.5, (len(classes), 2, 64))
    return mirrors.judge_mirrors(pooled, SparseLabels.from_dense(np.eye(len(counts))[classes]), 0.7)


def test_one_rare_pair_among_many_classes_is_found_in_a_sample(monkeypatch):
    monkeypatch.setattr(mirrors, "_MOST_PICTURES", 200)
    assert judged([100] * 20 + [4, 4], 0.5) == ([20, 21], False)


def test_a_pair_that_the_features_cannot_tell_apart_proves_nothing():
    assert judged([30] * 6, 0) == ([], False)
    assert judged([30] * 5 + [0], 0) == ([], True)


def test_a_class_that_the_sample_has_no_room_for_is_not_taken_to_be_safe(monkeypatch):
    monkeypatch.setattr(mirrors, "_MOST_PICTURES", 4)
    assert 4 in judged([30] * 5 + [0], 0).changed


def fitted(root, axis, *flags):
    """Two classes of ramps, which rise or fall along `axis`. Their names tell nothing."""
    random, ramp = np.random.default_rng(0), np.indices((32, 32, 3))[axis] * 6
    for number in range(60):
        pixels = random.integers(0, 40, ramp.shape) + (np.flip(ramp, axis) if number % 2 else ramp)
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{number}.png")
    (root / "labels.csv").write_text("image,tags\n" + "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(60)))
    spec = ModelSpec(architecture="v1.5", depth=18, width=4, class_num=7, image_size=32)
    weights = write_checkpoint(root / "weights", spec, initial_weights(spec, 0))
    given = [f"--list={root}/labels.csv", f"--pretrain_ckpt={weights}", "--budget=10h", "--image_size=32"]
    assert fit.main([*given, "--max_iter=1", f"--model_dir={root}/run", *flags]) == 0
    runs = (root / "run" / name for name in (folders.FROZEN, folders.UNFROZEN))
    return [load_recipe(str(run / "recipe.yaml"), {}).settings for run in runs]


@pytest.mark.slow
def test_mirrored_classes_get_no_flips_and_no_second_pass(tmp_path, monkeypatch):
    mirrors_seen, compute = [], Backbone.compute
    monkeypatch.setattr(Backbone, "compute", lambda b, *a: mirrors_seen.append(b.spec.eval_flips) or compute(b, *a))
    monkeypatch.setattr("resnet.fitting.unfamiliar.fit_unfamiliar", lambda *_: None)  # It needs the new weights.
    frozen, unfrozen = fitted(tmp_path, 1)
    assert mirrors_seen[-1] == "horizontal"
    assert frozen["eval_flips"] == unfrozen["eval_flips"] == "none"
    assert not any(unfrozen[name] for name in ("flip_horizontal", "random_crop", "zoom_out", "rotate", "color_jitter"))
    assert read_metrics(tmp_path / "run" / folders.FROZEN, "val/mAP")[-1]["val/mAP"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("eval_flips", [None, "none"])
def test_other_classes_get_flips_if_mirror_images_were_seen(tmp_path, eval_flips):
    frozen, unfrozen = fitted(tmp_path, 0, *([f"--eval_flips={eval_flips}"] if eval_flips else []))
    assert frozen["eval_flips"] == unfrozen["eval_flips"] == (eval_flips or "horizontal")
    assert unfrozen["flip_horizontal"] == (not eval_flips)
