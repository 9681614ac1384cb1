"""The defaults that follow the data, and what a run that has begun keeps."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resnet
from resnet import TrainConfig, UserError
from resnet.checkpoints import folder
from resnet.checkpoints.file import Checkpoint
from resnet.cli.data import stats_command
from resnet.config.labels import ABOVE_ZERO
from resnet.config.model import ModelSpec
from resnet.config.resolved import DataFacts
from resnet.records.mirrors import UP_DOWN, mirror_pairs
from resnet.training.setup.input_cautions import unsuited_view
from resnet.training.setup.resolve import resolve
from resnet.training.setup.resume import upgrade
from tests.data_support import built, picture, save_pictures, write_shard
from tests.runs import assert_same_checkpoint, train_here

SHOWN = ("loss", "view", "random_crop", "rotate", "color_jitter")
OF_ML_IMAGES = ("mlimages", "crop", True, True, True)
ARROWS = DataFacts(100, 3, ("turn_left", "stop", "turn_right"))


def upgraded(settings):
    """Return the settings of a resumed run whose release stored only these."""
    checkpoint = Checkpoint(ModelSpec(class_num=3), 0, {}, {"settings": settings, "best_step": -1})
    return None if settings is None else upgrade(checkpoint, Path()).state["settings"]


def shown(data, begun=None, **settings):
    return tuple(map(vars(resolve(TrainConfig(**settings), data, 1, begun=upgraded(begun)).settings).get, SHOWN))


@pytest.mark.parametrize(
    ("classes", "is_single", "settings", "expected"),
    [
        (499, False, {}, ("bce", "squash", False, False, False)),
        (499, True, {}, ("softmax", "squash", False, False, False)),
        (500, False, {}, OF_ML_IMAGES),
        (500, True, {}, ("softmax", *OF_ML_IMAGES[1:])),
        (3, False, {"config": "ml-images", "class_num": 3}, OF_ML_IMAGES),
        (3, False, {"config": "ml-images-bf16", "class_num": 3}, OF_ML_IMAGES),
        (3, True, {"config": "imagenet-finetune", "pretrain_ckpt": "x"}, ("softmax", *OF_ML_IMAGES[1:])),
        (17, False, {"config": "ucmerced-scratch"}, ("bce", "crop", True, False, False)),
        (17, False, {"config": "ucmerced-finetune"}, ("bce", "crop", True, False, False)),
        (3, False, {"eval_crop": 0.875}, ("bce", "crop", True, False, False)),
        (3, False, {"crop_min_area": 0.9, "rotate": True}, ("bce", "squash", True, True, False)),
        (3, False, {"view": "pad"}, ("bce", "pad", False, False, False)),
    ],
)
def test_defaults_follow_the_classes_and_yield_to_flags_and_recipes(classes, is_single, settings, expected):
    assert shown(DataFacts(100, classes, single_label=is_single), **settings) == expected


def test_the_contact_sheet_of_a_small_set_shows_whole_pictures_in_their_own_colours(tmp_path):
    pixels = np.full((120, 160, 3), (200, 30, 30), np.uint8)
    pixels[:8, :8] = pixels[-8:, -8:] = (30, 30, 200)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "l.txt").write_text("a.png 0:1 2:1\n" * 12)
    built(tmp_path / "l.txt", tmp_path / "records", keep_repeats=True)
    stats_command([str(tmp_path / "records"), f"--contact_sheet={tmp_path}/sheet.png", "--image_size=160"])
    sheet = np.array(Image.open(tmp_path / "sheet.png")).astype(int)
    tiles = [sheet[6 + n // 5 * 210 :, 6 + n % 5 * 166 :][:160, :160] for n in range(12)]
    assert len({tile.tobytes() for tile in tiles}) > 6
    for tile in tiles:
        corners = sorted(tile[::159, ::159].reshape(4, 3).tolist())
        np.testing.assert_allclose(corners, [[30, 30, 200]] * 2 + [[200, 30, 30]] * 2, atol=15)
        np.testing.assert_allclose(tile[80, 80], [200, 30, 30], atol=3)


@pytest.mark.parametrize(
    ("settings", "begun", "chain"),
    [
        ({}, None, ["zoom_out", "flips"]),
        ({"random_crop": False}, None, ["flips"]),
        ({"config": "ucmerced-scratch"}, None, ["flips"]),
        ({}, {"rotate": False, "color_jitter": False}, ["flips"]),
    ],
)
def test_zooming_out_stands_in_only_for_a_new_runs_default_crop(settings, begun, chain):
    run = resolve(TrainConfig(**settings), DataFacts(99, 3), 1, begun=upgraded(begun))
    assert [each.name for each in run.inputs.augmentations] == chain


def test_a_run_resumes_with_the_defaults_that_it_began_with(shapes, tmp_path):
    former = dict(zip(SHOWN, OF_ML_IMAGES, strict=True)) | {"recompute_bn": 0}
    train_here(shapes / "val", tmp_path / "whole", max_iter=4, **former)
    train_here(shapes / "val", tmp_path / "resumed", max_iter=2, **former)
    train_here(shapes / "val", tmp_path / "resumed", max_iter=4)
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "resumed")


def test_a_run_from_before_there_were_views_keeps_its_crop():
    assert shown(ARROWS, begun={"loss": "mlimages"}) == OF_ML_IMAGES


def test_a_recipe_that_fit_wrote_keeps_its_crops(tmp_path):
    text = "loss: bce\nview: squash\nrotate: false\ncolor_jitter: false\n"
    (tmp_path / "own.yaml").write_text(text)
    (tmp_path / "fit.yaml").write_text("# Written by resnet fit. To train it again: resnet train\n" + text)
    assert [shown(DataFacts(9, 3), config=tmp_path / name)[2] for name in ("own.yaml", "fit.yaml")] == [False, True]


@pytest.mark.parametrize(
    ("theirs", "names", "skipped"),
    [
        ({"class_num": 11166}, (), {"view", "eval_crop"}),
        ({"class_num": 2}, (), set()),
        ({"class_num": 9, "eval_crop": 1.0, "eval_flips": "both"}, ("cat", "dog"), set()),
        ({"class_num": 2, "eval_flips": "horizontal"}, ("left", "right"), {"eval_flips"}),
        ({"class_num": 2, "eval_flips": "horizontal"}, ("up", "down"), set()),
        ({"class_num": 2, "eval_flips": "both"}, ("up", "down"), {"eval_flips"}),
    ],
)
def test_a_starting_model_hands_on_no_view_that_spoils_the_labels(theirs, names, skipped):
    assert unsuited_view(ModelSpec(**theirs), DataFacts(9, 2, names)) == skipped


@pytest.mark.parametrize(
    "names",
    [
        "turn_left|turn_right",
        "LeftArm|RightArm",
        "LArm|RArm",
        "leftarm|rightarm",
        "LEFT|Right",
        "L_knee|R_knee",
        "knee (l)|knee (r)",
        "L|R",
        "eastbound|westbound",
        "northeast|north-west",
        "NE|NW",
        "clockwise|anticlockwise",
        "Clockwise|Counter-Clockwise",
        "spin_cw|spin_ccw",
        "c1 texting - right|c3 texting - left",
        "left_to_right|right_to_left",
        "left turn|turn right",
        "side=left|side=right",
        "左折|右折",
        "←|→",
    ],
)
def test_names_of_mirror_images_are_found(names):
    assert set(next(mirror_pairs(["cat", *names.split("|")]))) == set(names.split("|"))


@pytest.mark.parametrize(
    "names",
    [
        "copyright|copyleft|bright|cleft",
        "right whale|blue whale",
        "left luggage|right whale",
        "eastern meadowlark|western meadowlark",
        "left and right|neither",
        "up|down",
        "j|k|l|m|n|o|p|q|r",
        "class 1|class 2",
        "yeast|west",
    ],
)
def test_other_names_are_no_mirror_images(names):
    assert not list(mirror_pairs(names.split("|")))


def test_names_of_upside_down_images_are_found():
    assert next(mirror_pairs(["thumbs_up", "left", "right", "thumbs_down"], UP_DOWN)) == ("thumbs_up", "thumbs_down")


@pytest.mark.parametrize("settings", [{}, {"config": "ml-images"}, {"flip_vertical": True}])
def test_a_default_flip_that_swaps_classes_is_refused(settings):
    with pytest.raises(UserError, match=r"'turn_left' and 'turn_right' .* --flip_horizontal=false"):
        resolve(TrainConfig(**settings), ARROWS, 1)


def test_a_flip_that_was_asked_for_or_has_no_effect_is_not_refused():
    for flips in (True, False):
        assert resolve(TrainConfig(flip_horizontal=flips), ARROWS, 1).settings.flip_horizontal == flips
    assert resolve(TrainConfig(cache_features=True), ARROWS, 1).spec.eval_flips == "none"
    assert resolve(TrainConfig(), ARROWS, 1, begun=upgraded({"flip_horizontal": True})).settings.flip_horizontal


@pytest.fixture
def soft(tmp_path):
    """Of 20 pictures, 10 have class 0, 2 have class 1, and 5 may have class 2."""
    rows = [(0.9 if n < 10 else 0.02, 0.7 if n < 2 else 0.02, 0.6 if n < 5 else 0.02) for n in range(20)]
    save_pictures(tmp_path, [f"{n}.jpg" for n in range(20)])
    (tmp_path / "l.txt").write_text("".join(f"{n}.jpg 0:{a} 1:{b} 2:{c}\n" for n, (a, b, c) in enumerate(rows)))
    built(tmp_path / "l.txt", tmp_path / "records", workers=1)
    return tmp_path / "records"


@pytest.mark.parametrize("manifest", ["new", "old", "none"])
@pytest.mark.parametrize(("threshold", "counts"), [(0.7, [10, 2, 0]), (0.5, [10, 2, 5])])
def test_soft_labels_are_counted_by_one_rule(soft, tmp_path, capsys, manifest, threshold, counts):
    content = json.loads((soft / "manifest.json").read_text())
    assert (content["label_counts"], content.pop("counted_from")) == ([10, 2, 0], 0.7)
    if manifest == "old":
        (soft / "manifest.json").write_text(json.dumps(content | {"label_counts": [20, 20, 20]}))
    elif manifest == "none":
        (soft / "manifest.json").unlink()
    train_here(soft, tmp_path / "run", max_iter=0, head_bias="frequency", mask_thres=threshold)
    bias = folder.read_newest(tmp_path / "run").tensors["model/logits/dense/bias"]
    assert 21 / (1 + np.exp(-bias)) - 0.5 == pytest.approx(counts, abs=1e-3)
    capsys.readouterr()
    stats_command([str(soft), "--json", f"--mask_thres={threshold}"])
    assert [split["images_by_class"] for split in json.loads(capsys.readouterr().out)["splits"].values()] == [counts]


@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        (None, 0.6),
        ({}, 0.6),
        ({"sampler": "balanced"}, ABOVE_ZERO),
        ({"class_weights": "sqrt"}, ABOVE_ZERO),
        ({"sampler": "balanced", "counted_from": 0.7}, 0.7),
    ],
)
def test_a_run_that_has_counted_keeps_its_counts(begun, expected):
    asked, asked_for = TrainConfig(mask_thres=0.6, class_weights="sqrt"), []
    run = resolve(
        asked, DataFacts(9, 2), 1, begun=upgraded(begun), label_counts=lambda x: asked_for.append(x) or np.ones(2)
    )
    assert [run.inputs.counted_from, *asked_for] == [expected, expected]


def test_a_new_run_on_shards_that_count_from_one_stops_and_a_begun_one_resumes(tmp_path):
    write_shard(tmp_path / "d/train-0", [{"image/encoded": picture(), "image/class/label": n} for n in (1, 2, 3, 3)])
    with pytest.raises(UserError, match="--label_offset=1"):
        train_here(tmp_path / "d", tmp_path / "run", max_iter=0)
    train_here(tmp_path / "d", tmp_path / "run", max_iter=0, class_num=4)
    assert train_here(tmp_path / "d", tmp_path / "run", max_iter=1).step == 1


@pytest.mark.parametrize("more", [{"objects/confidence": [10, 0]}, {"neg_category_ids": 1}])
def test_a_new_run_on_partly_labelled_records_asks_what_the_other_classes_mean(tmp_path, more):
    write_shard(tmp_path / "d/train-0", [{"image": picture(), "objects/label": [0, 2], **more}] * 4)
    config = TrainConfig(data_dir=tmp_path / "d", model_dir=tmp_path / "run", resnet_size=18, width=4, check_only=True)
    with pytest.raises(UserError, match="give --unlisted=ignore, or --unlisted=absent"):
        resnet.train(config)
    assert resnet.train(dataclasses.replace(config, unlisted="ignore")).stopped_by is None
