"""The choices for made-up data sets and machines."""

import dataclasses
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.config.build import BuildSettings
from resnet.config.declare import declarations
from resnet.config.fit import FitRequest
from resnet.config.model import ModelSpec, Transformer, shape_of
from resnet.config.train import TrainConfig, load_recipe
from resnet.fitting import costs, rules
from resnet.fitting.choices import RECIPE_FILE
from resnet.fitting.survey import Survey, step_precision

SHAPE = Transformer(14, 37, 6, 1536, 1e-6)
DINO = ModelSpec(architecture="dinov2", depth=12, width=384, class_num=20, transformer=SHAPE)
USUAL = Survey(DINO, 4230, 270, False, 160, 1.5, 1, 600, None, 1e-3, 4e-4, 3e-11)
H100 = {"gpu_architecture": 90, "decoding_seconds": 2e-4, "seconds_per_work": 1e-6}


def first_choices(survey, flags, capacity=lambda extractor: 10**6):
    frozen = rules.choose_network(flags)
    extractors = rules.choose_frozen_run(frozen, flags, survey, capacity)
    rules.choose_extractor(frozen, rules.best_extractor(extractors, {}, frozen, flags, survey, survey.budget), survey)
    return frozen, extractors


def plan(seconds=600, flags=None, fits=lambda choices: True, **facts):
    survey, flags = dataclasses.replace(USUAL, budget=seconds, **facts), flags or {}
    frozen, _ = first_choices(survey, flags)
    left = seconds - costs.frozen_seconds(frozen, survey)
    return frozen, rules.choose_unfrozen_run(frozen, flags, survey, left, "frozen", fits)[0], survey


@given(
    seconds=st.floats(60, 1e5),
    train_count=st.integers(2, 10**7),
    val_count=st.sampled_from([1, 400, 10**5]),
    side=st.floats(16, 5000),
    aspect=st.floats(0.05, 20),
    ranks=st.sampled_from([1, 2, 256]),
    seconds_per_work=st.floats(1e-6, 1e-3),
    single_label=st.booleans(),
    gpu_architecture=st.sampled_from([None, 70, 90]),
)
def test_any_plan_is_sound_and_fits_the_time_unless_it_is_the_cheapest(seconds, **facts):
    frozen, unfrozen, survey = plan(seconds, **facts)
    for choices in filter(None, (frozen, unfrozen)):
        TrainConfig(**choices.settings)
    assert all(side % 14 == 0 for side in shape_of(frozen["image_size"]))
    cheapest = first_choices(survey, {})[1][0]
    assert costs.frozen_seconds(frozen, survey) < seconds or frozen["image_size"] == cheapest.size


def test_more_time_buys_size_then_unfreezing_and_no_timing_limits_the_records():
    short, usual, long = (plan(seconds) for seconds in (90, 600, 36_000))
    assert short[0]["max_train_records"] == usual[0]["max_train_records"] == 4230
    widths = [shape_of(frozen["image_size"])[1] for frozen, _, _ in (short, usual, long)]
    assert widths == sorted(set(widths))
    assert [bool(unfrozen) for _, unfrozen, _ in (short, usual, long)] == [False, False, True]


def test_memory_goes_to_pictures_before_size():
    survey = dataclasses.replace(USUAL, budget=36_000)
    frozen, _ = first_choices(survey, {}, lambda each: 6000 if each.flips == "none" else 3000)
    assert (frozen["max_train_records"], frozen["eval_flips"]) == (4230, "none")
    frozen, _ = first_choices(survey, {}, lambda each: 2812.5)
    assert (frozen["max_train_records"], frozen["max_val_records"]) == (2115, 135)


def test_prototypes_are_dropped_only_if_the_inverse_stays_slow():
    def prototypes(*rates):
        frozen, _, survey = plan(inverse_seconds=3e-8)
        later = iter(rates)
        rules.choose_prototypes(frozen, {}, survey, 60, lambda side: next(later, rates[-1]))
        return frozen["prototypes"]

    assert prototypes(3e-11) == prototypes(1e-8, 1e-8, 3e-11) == 65_536
    assert 2048 < prototypes(3e-10) < 4000
    assert prototypes(1e-8) == 2048


def test_a_gpu_gets_bfloat16_and_the_largest_batch_that_fits_with_a_higher_rate():
    frozen, unfrozen, _ = plan(**H100)
    assert "precision" not in frozen.settings
    assert [unfrozen[name] for name in ("precision", "batch_size", "max_iter")] == ["bfloat16", 128, 331]
    assert unfrozen["lr"] == pytest.approx(2e-5 * math.sqrt(128 / 16), rel=0.02)
    assert plan(fits=lambda choices: choices["batch_size"] < 50, **H100)[1]["batch_size"] == 32
    assert plan(fits=lambda choices: False, **H100)[1] is None
    assert plan(train_count=1400, **H100)[1]["batch_size"] == 64
    assert plan(ranks=8, **H100)[1]["global_batch_size"] == 256


def test_an_old_card_or_a_flag_keeps_float32():
    assert "precision" not in plan(**H100 | {"gpu_architecture": 70})[1].settings
    assert plan(flags={"precision": "float32"}, **H100)[1]["precision"] == "float32"
    assert step_precision({"freeze_stages": "all"}, 90) == step_precision({}, None) == "float32"


def test_unfreezing_on_a_gpu_needs_time_to_compile():
    small = {"pretrain_ckpt": "mine"}
    assert [bool(plan(seconds, small, **H100)[1]) for seconds in (120, 300)] == [False, True]


def test_the_size_has_the_pictures_shape():
    height, width = shape_of(plan(aspect=2)[0]["image_size"])
    assert width / height == pytest.approx(2, abs=0.25)


def test_photographs_are_seen_as_squares_and_in_the_view_for_their_shapes():
    frozen = plan(aspect=1.5, view="squash-landscape")[0]
    height, width = shape_of(frozen["image_size"])
    assert (frozen["view"], width) == ("squash-landscape", pytest.approx(height, abs=14))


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
    assert shared == {"val_fraction", "keep_copies", "max_rejects", *stored_in_records}


def test_many_classes_take_time_from_the_features_and_prototypes_from_the_head():
    def planned(classes):
        frozen, _, survey = plan(spec=dataclasses.replace(DINO, class_num=classes), train_count=19_000, val_count=1000)
        rules.choose_prototypes(frozen, {}, survey, 70, lambda side: survey.inverse_seconds)
        return frozen["prototypes"], costs.solving_seconds(4096, 19_000, classes, survey.inverse_seconds)

    (few_prototypes, long), (prototypes, short) = planned(11_166), planned(20)
    assert few_prototypes < min(prototypes, 5000)
    assert long > 1.5 * short
