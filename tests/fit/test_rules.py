"""The choices for made-up data sets and machines."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.config.build import BuildSettings
from resnet.config.declare import declarations
from resnet.config.fit import FitRequest
from resnet.config.model import ModelSpec, Transformer, shape_of
from resnet.config.recipes import load_recipe
from resnet.config.train import TrainConfig
from resnet.fit import rules, stages
from resnet.fit.choices import RECIPE_FILE
from resnet.fit.survey import Survey

SHAPE = Transformer(14, 37, 6, 1536, 1e-6)
DINO = ModelSpec(architecture="dinov2", depth=12, width=384, class_num=20, transformer=SHAPE)
USUAL = Survey(DINO, 4500, 0, False, 160, 1.5, 1, 1e-3, 4e-4, 3e-11, lambda spec: 10**6)


def plan(seconds=600, flags=None, **facts):
    survey, flags = dataclasses.replace(USUAL, **facts), flags or {}
    frozen = rules.choose_network(flags)
    rules.choose_frozen_run(frozen, flags, survey, seconds)
    return frozen, rules.choose_unfrozen_run(frozen, flags, survey, seconds, "frozen")[0], survey


@given(
    seconds=st.floats(60, 1e5),
    train_count=st.integers(2, 10**7),
    val_count=st.sampled_from([0, 1, 400, 10**5]),
    side=st.floats(16, 5000),
    aspect=st.floats(0.05, 20),
    ranks=st.sampled_from([1, 2, 256]),
    seconds_per_work=st.floats(1e-6, 1e-3),
    single_label=st.booleans(),
)
def test_any_plan_is_sound_and_fits_the_time(seconds, **facts):
    frozen, unfrozen, survey = plan(seconds, **facts)
    for choices in filter(None, (frozen, unfrozen)):
        TrainConfig(**choices.settings)
    assert all(side % 14 == 0 for side in shape_of(frozen["image_size"]))
    assert rules.frozen_seconds(frozen, survey) < seconds


def test_more_time_buys_all_records_then_size_then_unfreezing():
    short, usual, long = (plan(seconds) for seconds in (90, 600, 36_000))
    assert short[0]["max_train_records"] < usual[0]["max_train_records"] == 4230
    widths = [shape_of(frozen["image_size"])[1] for frozen, _, _ in (short, usual, long)]
    assert widths == sorted(set(widths))
    assert [bool(unfrozen) for _, unfrozen, _ in (short, usual, long)] == [False, False, True]


def test_the_larger_backbone_needs_time_for_the_full_size_and_no_flag_against_it():
    assert [rules.affords_larger({}, USUAL, seconds) for seconds in (600, 3600)] == [False, True]
    assert rules.affords_larger({"image_size": 98}, USUAL, 600)
    assert not any(rules.affords_larger(flags, USUAL, 3600) for flags in ({"pretrain_ckpt": "mine"}, {"lr": 0.1}))


def test_groups_are_split_by_the_build_and_a_tiny_set_is_used_whole():
    assert FitRequest.of({"list": "l.csv", "group_column": "scene"}).build.val_fraction > 0
    assert FitRequest.of({"list": "l.csv", "group_column": "scene", "folds": 3}).build.val_fraction == 0
    assert plan(17, train_count=120, seconds_per_work=3e-4)[0]["max_train_records"] == 96


def test_the_size_has_the_pictures_shape():
    height, width = shape_of(plan(aspect=2)[0]["image_size"])
    assert width / height == pytest.approx(2, abs=0.25)


def test_flags_override_and_those_of_steps_bring_steps():
    frozen, unfrozen, _ = plan(flags={"image_size": 56, "view": "pad", "lr": 0.5, "loss": "asl"})
    assert [unfrozen[name] for name in ("image_size", "view", "lr", "loss")] == [56, "pad", 0.5, "asl"]
    assert (frozen["image_size"], frozen["max_iter"]) == (56, 0)
    frozen, unfrozen, _ = plan(flags={"freeze_stages": "all", "loss": "asl"})
    assert (frozen["head"], frozen["loss"], unfrozen) == ("linear", "asl", None)
    assert frozen["max_iter"] > 0


def test_the_recipe_has_every_choice_and_its_reason(tmp_path):
    frozen, _, _ = plan(flags={"data_dir": "/a ${b}: #c"})
    frozen.save(tmp_path)
    assert load_recipe(str(tmp_path / RECIPE_FILE), {}).settings == frozen.settings
    assert all(f"# {reason}\n" in (tmp_path / RECIPE_FILE).read_text() for reason in frozen.reasons.values())


def test_slow_steps_shorten_the_schedule(monkeypatch):
    pace = stages.Pace(steps=1000, deadline=100)
    for step in range(1, 1000):
        monkeypatch.setattr(stages, "elapsed", lambda seconds=step: seconds)
        if pace.on_step(step, {}):
            break
    assert step < pace.steps < 100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "give --list"),
        ({"data_dir": "records", "images": "photos"}, "--images is for building"),
        ({"data_dir": "records", "architecture": "v1.5"}, "--pretrain_ckpt"),
        ({"data_dir": "records", "restore": False}, "pretrained weights"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        rules.choose_network(FitRequest.of(flags).given)


def test_flags_that_the_build_and_the_trainer_share_have_been_thought_about():
    """The build gets them when there is one."""
    shared = declarations(BuildSettings).keys() & declarations(TrainConfig).keys()
    stored_in_records = {"class_num", "label_offset", "label_kind", "minus_one", "unlisted", "bands", "pixel_range"}
    assert shared == {"val_fraction", *stored_in_records}
