"""How `fit` chooses among backbones: its plans for made-up machines, and the command with tiny candidates."""

import csv
import dataclasses
import json
import re

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import resnet
from resnet.cli import fit, models
from resnet.config.model import shape_of
from resnet.config.train import load_recipe
from resnet.evaluation.cache.backbones import Backbone
from resnet.fitting import arithmetic, backbones, costs, measuring, rules
from resnet.fitting.survey import BASE, CANDIDATES, SIGLIP, SMALL, Extractor
from resnet.model.kernels import library
from resnet.model.pretrained import hub
from tests.fit.test_rules import USUAL, first_choices
from tests.model import source_outputs
from tests.support import read_metrics
from tests.weights import write_siglip

COLOURS = ("red", "green", "blue")


def planned(seconds, flags=None, **facts):
    survey, flags = dataclasses.replace(USUAL, budget=seconds, seconds_per_work=1.3e-4, **facts), flags or {}
    frozen, _ = first_choices(survey, flags)

    def fits(extractor):
        return rules.sees_all(extractor, frozen, flags, survey, seconds)

    return backbones.plan_trial(list(CANDIDATES), frozen, survey, seconds, fits), frozen, survey


def test_more_time_brings_more_candidates_to_the_trial():
    tried = [[each.sources for each in planned(seconds)[0].extractors] for seconds in (120, 600, 7200)]
    assert tried[:2] == [[], [(SMALL,), (SIGLIP,)]]
    assert tried[2] == [(SMALL,), (SIGLIP,), (BASE,), (SIGLIP, SMALL), (SIGLIP, BASE)]


@pytest.mark.parametrize("seconds", [300, 600, 3600])
@pytest.mark.parametrize("count", [80, 500, 4230])
def test_a_trial_leaves_time_for_any_winner(seconds, count):
    trial, frozen, survey = planned(seconds, train_count=count, val_count=count // 10, names=260)
    singles = [each for each in trial.extractors if not each.second]
    trying = sum(trial.pictures * survey.pass_seconds(each) for each in singles)
    for winner in singles:
        cached = trial.pictures * survey.pass_seconds(winner)
        assert trying + costs.frozen_seconds(frozen, survey, winner) - cached < seconds
    assert singles or count == 4230


def test_flags_that_name_a_backbone_or_ask_for_steps_close_the_choice():
    assert backbones.is_open({"image_size": 112, "eval_flips": "none"})
    assert not any(map(backbones.is_open, ({"pretrain_ckpt": "mine"}, {"architecture": "vit"}, {"lr": 0.1})))


def test_a_size_that_a_candidates_patches_do_not_divide_leaves_it_out():
    assert {each.weights for each in planned(7200, {"image_size": 140})[0].extractors} == {SMALL, BASE}


def test_a_pair_must_beat_its_parts_and_only_a_clear_lead_is_worth_a_smaller_size():
    _, frozen, survey = planned(7200)
    small, siglip = Extractor(SMALL, 224, "none"), Extractor(SIGLIP, 224, "none")

    def better(*scores):
        tried = dict(zip((small, siglip, siglip._replace(second=SMALL)), scores, strict=True))
        return backbones.better_extractors(tried, frozen, survey)

    assert better(0.5, 0.4, 0.5) == []
    assert better(0.5, 0.51, 0.511) == [siglip, siglip._replace(flips="horizontal")]
    assert max(shape_of(better(0.5, 0.6, 0.6)[0].size)) < 224
    assert better(0.5, 0.6, 0.62)[-1] == Extractor(SIGLIP, 224, "horizontal", SMALL)


def test_many_names_get_only_a_share_of_the_time():
    def chosen(names):
        _, frozen, survey = planned(600, names=names)
        rules.choose_extractor(frozen, siglip := Extractor(SIGLIP, 224, "none"), survey)
        return frozen.settings.get("name_prior"), frozen.settings.get("max_names"), costs.naming_seconds(siglip, survey)

    assert chosen(0) == (None, None, 0)
    assert chosen(260)[:2] == (True, None)
    _, most, seconds = chosen(11_166)
    assert 1000 < most < 11_166 and seconds < 100


def _see_only(folder, channels):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (name,) = (name for name, value in tensors.items() if value.shape == (12, 3, 8, 8))
    tensors[name] = tensors[name] * np.isin(range(3), channels).astype(np.float32)[:, None, None]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def _write_dinov2(folder):
    stored = json.loads(source_outputs.STORED.read_text())["dinov2"]
    folder.mkdir()
    safetensors.numpy.save_file(source_outputs.seeded(stored["shapes"]), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(stored["config"]))
    return folder


@pytest.fixture
def at_hand(tmp_path, monkeypatch):
    """The hub has tiny candidates, of which each is blind to some colours. A test may take some away."""
    folders = {
        SMALL: _see_only(_write_dinov2(tmp_path / "small"), [0]),
        SIGLIP: _see_only(write_siglip(tmp_path / "siglip"), [1, 2]),
        BASE: _see_only(_write_dinov2(tmp_path / "base"), [1]),
    }

    def download_file(name, file):
        if f"hf:{name}" not in folders:
            raise hub.Absent(f"run `hf download {name}`")
        return folders[f"hf:{name}"] / file

    monkeypatch.setattr(hub, "download_file", download_file)
    for weights, known in CANDIDATES.items():
        monkeypatch.setitem(CANDIDATES, weights, known._replace(patch=8, width=12))
    return folders


@pytest.fixture
def run_fit(tmp_path, at_hand, caplog):
    """It fits 80 tinted pictures to some of their colours, and returns the recipe and the validation mAP."""
    caplog.set_level("INFO", "resnet")
    random = np.random.default_rng(0)
    tints = random.integers(0, 2, (80, 3))
    for number, tint in enumerate(tints):
        pixels = random.integers(0, 60, (32, 32, 3)) + 150 * tint
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{number}.png")

    def run(name, colours=COLOURS, *more):
        tags = ([each for each in np.compress(tint, COLOURS) if each in colours] for tint in tints)
        rows = "".join(f"{number}.png,{';'.join(own)}\n" for number, own in enumerate(tags))
        (tmp_path / f"{name}.csv").write_text("image,labels\n" + rows)
        flags = ["--image_size=32", "--eval_flips=none", "--freeze_stages=all", "--budget=10h", "--nosingle_label"]
        assert fit.main([f"--list={tmp_path}/{name}.csv", f"--model_dir={tmp_path / name}", *flags, *more]) == 0
        recipe = load_recipe(str(tmp_path / name / "recipe.yaml"), {}).settings
        return recipe, read_metrics(tmp_path / name, "val/mAP")[-1]["val/mAP"]

    return run


@pytest.mark.slow
def test_two_backbones_that_see_other_things_are_paired_and_a_refit_computes_nothing(run_fit, monkeypatch, caplog):
    recipe, score = run_fit("first")
    assert (recipe["pretrain_ckpt"], recipe["second_backbone"], recipe["name_prior"]) == (SIGLIP, SMALL, True)
    assert score > 0.95 and len(re.findall(r"at 32 px: mAP", caplog.text)) == 5
    monkeypatch.delattr(Backbone, "compute")
    monkeypatch.delattr(measuring, "_time_backbone")
    again, score = run_fit("second", ("red", "blue"))
    assert again["second_backbone"] == SMALL and score > 0.95


@pytest.mark.slow
def test_without_a_network_the_cached_weights_serve_and_the_log_says_why(run_fit, at_hand, caplog):
    del at_hand[SMALL], at_hand[BASE]
    recipe, score = run_fit("run", ("green", "blue"))
    assert recipe["pretrain_ckpt"] == SIGLIP and score > 0.95
    assert all(f"hf download {weights.removeprefix('hf:')}" in caplog.text for weights in (SMALL, BASE))
    at_hand.clear()
    with pytest.raises(resnet.UserError, match="hf download facebook/dinov2-small"):
        run_fit("none")


@pytest.fixture
def quick_int8(monkeypatch):
    """It seems twice as fast as float32, and worth a try on so few pictures."""
    if not library.runnable_sets():
        pytest.skip("needs a processor with AVX2")
    seconds = {"float32": 1e-3, "int8": 5e-4, "bfloat16": 1e-3}
    monkeypatch.setattr(measuring, "_time_backbone", lambda spec, precisions: [seconds[each] for each in precisions])
    monkeypatch.setattr(arithmetic, "_LEAST_PICTURES", 10)


@pytest.mark.slow
def test_only_training_pictures_get_int8_so_the_reported_scores_are_float32s(
    run_fit, quick_int8, tmp_path, monkeypatch
):
    recipe, score = run_fit("first", ("green", "blue"), f"--pretrain_ckpt={SIGLIP}")
    assert recipe["feature_precision"] == "int8" and score > 0.95
    _, *rows = csv.reader((tmp_path / "first/evaluation/scores.csv").read_text().splitlines())
    paths, reported = [tmp_path / row[0] for row in rows], np.array([row[1:3] for row in rows], float)
    gaps = [
        abs(resnet.load_model(tmp_path / "first", precision=each).scores(paths) - reported).max()
        for each in ("float32", "int8")
    ]
    assert gaps[0] < 1e-5 < gaps[1]

    monkeypatch.delattr(Backbone, "compute")
    assert run_fit("second", ("blue", "red"), f"--pretrain_ckpt={SIGLIP}")[0]["feature_precision"] == "int8"
    assert models.review_command([f"--model_dir={tmp_path}/second"]) == 0


@pytest.mark.slow
def test_a_precision_that_drowns_the_differences_between_pictures_is_dropped(run_fit, quick_int8, monkeypatch, caplog):
    monkeypatch.setattr(arithmetic, "MOST_NOISE", 1e-9)
    recipe, score = run_fit("run", ("green", "blue"), f"--pretrain_ckpt={SIGLIP}")
    assert "feature_precision" not in recipe and score > 0.95
    assert re.search(r"On 32 pictures, int8 adds .* so it is not used", caplog.text)


def test_the_noise_of_rounding_is_measured_against_the_spread_of_the_pictures():
    exact, noise = np.random.default_rng(0).normal(size=(2, 32, 500))
    assert arithmetic.noise_of(exact + 0.1 * noise, exact) == pytest.approx(0.01, rel=0.15)
    assert arithmetic.keeps_score("int8", 100 + exact + 0.1 * noise, 100 + exact)
    for rounded, alike in ((exact / 5 + 0.1 * noise, exact / 5), (exact * np.nan, exact), (exact * 0, exact * 0)):
        assert not arithmetic.keeps_score("int8", rounded, alike)


def test_a_sample_does_not_overstate_what_names_add_to_a_large_set():
    """These are leave-one-out mAPs on Corel5k's training set. SigLIP at 144 px leads DINOv2 only with few pictures."""
    plain, with_names, dinov2, tried = 0.2921, 0.4447, 0.3367, 290
    leads = [backbones.expected_score(plain, with_names, tried, count) > dinov2 for count in (600, 1200, 2400, 4042)]
    assert leads == [True, True, False, False]
    assert backbones.expected_score(0.2590, 0.4349, tried, 4042) < 0.2975
