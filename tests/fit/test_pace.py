"""Features and steps on made-up machines, by a clock that only the work advances."""

import dataclasses
import math
from types import SimpleNamespace

import pytest

from resnet.comm.world import World
from resnet.config.model import shape_of
from resnet.fitting import backbones, costs, rules, stages
from resnet.fitting.choices import Choices
from resnet.fitting.survey import BASE, Extractor, record_counts
from resnet.training.run import TrainResult
from resnet.training.stopping import margin_of
from tests.fit.test_rules import H100, USUAL, first_choices

PICTURES = 1680
TWO_CORES = dataclasses.replace(
    USUAL, train_count=1285, val_count=395, aspect=1, budget=120, decoding_seconds=1e-4, seconds_per_work=1.1e-4
)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stages, "elapsed", lambda: clock.now)
    return clock


def compute(clock, real=TWO_CORES, load=lambda now: 1, flags=None, compiling=0, winner=None, **guessed):
    """Returns the last extractor, its pictures, and the pace. The first timing gave `guessed`."""
    survey, flags, clock.now = dataclasses.replace(real, **guessed), flags or {}, 0
    choices, extractors = first_choices(survey, flags)
    if winner:
        extractors += backbones.ladder(Extractor(winner, 224, "none"), 224, choices, survey)
        rules.choose_extractor(
            choices, rules.best_extractor(extractors, {}, choices, {}, survey, survey.budget), survey
        )

    def time_host(survey):
        return dataclasses.replace(survey, load=load(clock.now), inverse_seconds=real.inverse_seconds * load(clock.now))

    pace = stages.FeaturePace(choices, flags, survey, extractors, time_host)
    total = sum(record_counts(choices, survey))
    while True:
        extractor, stop, batches = Extractor.of(choices), None, 0
        done = pace.cached.get(extractor, 0)
        while done < total and not stop:
            count, batches = min(16, total - done), batches + 1
            is_quick = real.train_time_share < 1 and batches % round(total / real.val_count) != 2
            each = real.pass_seconds(extractor, real.train_time_share if is_quick else 1)
            seconds = count * each * load(clock.now) + compiling * (batches == 2)
            clock.now, done = clock.now + seconds, done + count
            stop = pace.after_batch(
                done, (count, count * real.decoding_seconds, seconds), "int8" if is_quick else "float32"
            )
        pace.end_pass(done, done == total)
        if stop == stages.DEADLINE or (done == total and pace.best() == extractor):
            return extractor, done, pace
        rules.choose_extractor(choices, pace.best(), pace.survey)


def test_a_right_guess_is_never_revised(clock):
    extractor, done, pace = compute(clock)
    assert (extractor.size, done, list(pace.cached)) == (224, PICTURES, [extractor])


def test_a_quicker_arithmetic_buys_size_and_its_mix_with_float32_revises_nothing(clock):
    slow = dataclasses.replace(TWO_CORES, seconds_per_work=4 * TWO_CORES.seconds_per_work)
    usual = compute(clock, slow)[0]
    extractor, done, pace = compute(clock, dataclasses.replace(slow, train_time_share=0.4))
    assert (done, list(pace.cached)) == (PICTURES, [extractor]) and clock.now < slow.budget
    assert slow.work(extractor) > 1.4 * slow.work(usual)
    assert pace.survey.seconds_per_work == pytest.approx(slow.seconds_per_work)


@pytest.mark.parametrize("guessed", [{"seconds_per_work": 1e-2}, {"decoding_seconds": 2}, {"inverse_seconds": 1e-6}])
def test_a_slow_guess_costs_neither_pictures_nor_size(clock, guessed):
    extractor, done, _ = compute(clock, **guessed)
    assert (extractor.size, done) == (224, PICTURES)
    assert clock.now < 70


def test_the_real_rate_decides_on_the_larger_backbone_both_ways(clock):
    real = dataclasses.replace(TWO_CORES, budget=400)
    assert compute(clock, real, winner=BASE, seconds_per_work=1e-3)[0].weights == BASE
    extractor, done, pace = compute(clock, real, load=lambda now: 3, winner=BASE)
    assert [each.weights == BASE for each in (next(iter(pace.cached)), extractor)] == [True, False]
    assert done == PICTURES


@pytest.mark.parametrize("load", [3, 4, 10])
@pytest.mark.parametrize("begins", [0, 20, 45])
def test_a_load_that_stays_ends_in_time_and_leaves_pictures_out_only_at_the_deadline(clock, load, begins):
    _, done, pace = compute(clock, load=lambda now: load if now >= begins else 1)
    ends = clock.now + costs.closing_seconds(pace.survey, 395)
    assert ends < 120 and done > 500
    assert done == PICTURES or ends + costs.head_seconds(pace.choices, pace.survey, done) > 110


def test_after_a_passing_load_the_first_size_goes_on_from_its_features(clock):
    extractor, done, pace = compute(clock, load=lambda now: 5 if 10 < now < 30 else 1)
    assert (extractor.size, done) == (224, PICTURES) and len(pace.cached) > 1


def test_too_many_pictures_fill_the_budget_at_the_least_size(clock):
    real = dataclasses.replace(TWO_CORES, train_count=10**6, val_count=10**5)
    extractor, done, _ = compute(clock, real, seconds_per_work=1e-2)
    assert shape_of(extractor.size) == (98, 98) and 90 < clock.now < 114
    assert 3 * compute(clock, real, flags={"lr": 1e-5})[1] < done  # these leave time for the steps


def test_a_small_set_is_used_whole_after_a_build_that_took_the_budget(clock):
    assert compute(clock, dataclasses.replace(TWO_CORES, train_count=500, budget=1))[1] == 895


def test_compiling_is_not_taken_for_the_rate(clock):
    real = dataclasses.replace(TWO_CORES, **H100)
    extractor, done, pace = compute(clock, real, compiling=20, winner=BASE)
    assert (extractor.weights, done, len(pace.cached)) == (BASE, PICTURES, 1)
    assert pace.survey.pass_seconds(extractor) == pytest.approx(real.pass_seconds(extractor))


def run_steps(clock, monkeypatch, folder, step_seconds, starting=2):
    """A stage of 400 steps in 600 s, whose scoring takes as long as 20. Returns its last step and why it stopped."""
    choices, state = Choices({}), SimpleNamespace(step=0)
    choices.choose("planned", max_iter=400, warmup=40)

    def train(config, callbacks):
        clock.now += starting * (state.step < config.max_iter)
        limit = config.time_limit - margin_of(config.time_limit) if config.time_limit else math.inf
        while state.step < config.max_iter:
            clock.now, state.step = clock.now + step_seconds(clock.now), state.step + 1
            if callbacks[0].on_step(state.step, {}):
                return TrainResult(state.step, "callback", folder, {})
        clock.now = min(clock.now + 20 * step_seconds(clock.now), limit)
        return TrainResult(state.step, "time_limit" if clock.now == limit else None, folder, {})

    monkeypatch.setattr(stages, "train", train)
    stopped_by = stages.run_stage(stages.Stage(choices, 15, 20, 20, is_optional=True), folder, 600, World())
    assert clock.now < 595 and (stopped_by or choices["max_iter"] == state.step)
    assert choices["warmup"] == choices["max_iter"] // 10
    return state.step, stopped_by


@pytest.mark.parametrize(
    ("step_seconds", "least", "most"),
    [
        (lambda now: 1, 400, 400),
        (lambda now: 4 if now < 100 else 1, 400, 400),
        (lambda now: 3, 140, 180),
        (lambda now: 1 if now < 300 else 4, 320, 360),
    ],
)
def test_slow_steps_shorten_the_schedule(clock, monkeypatch, tmp_path, step_seconds, least, most):
    step, stopped_by = run_steps(clock, monkeypatch, tmp_path, step_seconds)
    assert least <= step <= most and not stopped_by


def test_steps_that_compile_for_long_go_on_to_the_deadline(clock, monkeypatch, tmp_path):
    assert run_steps(clock, monkeypatch, tmp_path, lambda now: 1, starting=250) == (314, None)


def test_an_unfrozen_run_that_cannot_be_scored_in_time_is_given_up(clock, monkeypatch, tmp_path):
    assert run_steps(clock, monkeypatch, tmp_path, lambda now: 1 if now < 390 else 18)[1] == stages.DEADLINE
