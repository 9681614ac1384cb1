import contextlib
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import TrainConfig, UserError, register_resize_schedule
from resnet.config.inputs import MANY_CLASSES
from resnet.config.resolved import DataFacts
from resnet.inputs.pipeline import Sampler, create_loader
from resnet.training.setup.resolve import cautions, resolve
from tests.inputs.test_pipeline import Numbered, encode, noise
from tests.runs import assert_same_checkpoint, train_here


def config(**settings):
    return resolve(TrainConfig(**settings, random_seed=0), DataFacts(100, MANY_CLASSES), 1).inputs


def test_three_stages_lead_to_the_full_size():
    inputs = config(start_size=128, image_size=224, resize_length=6)
    assert [inputs.shape_at(step)[0] for step in range(8)] == [128, 128, 160, 160, 192, 192, 224, 224]


@given(st.integers(8, 300), st.integers(0, 300), st.integers(0, 300), st.integers(1, 50))
def test_sizes_only_grow_from_the_first_to_the_last(start, taller, wider, length):
    inputs = config(start_size=start, image_size=f"{start + wider}x{start + taller}", resize_length=length)
    shapes = [inputs.shape_at(step) for step in range(length + 1)]
    assert (shapes[0], shapes[-1]) == ((start, start), inputs.shape)
    assert all(list(sides) == sorted(sides) for sides in zip(*shapes, strict=True))


def test_all_passes_of_a_step_have_its_size():
    sampler = Sampler(100, 2, rank=1, ranks=3, steps_before=1, accumulation_steps=2)
    inputs = config(start_size=8, image_size=32, resize_length=3)
    with contextlib.closing(create_loader(Numbered([encode(noise(0))]), inputs, sampler)) as batches:
        assert [batch.images.shape[1] for batch in itertools.islice(batches, 6)] == [16, 16, 24, 24, 32, 32]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"start_size": 64}, "needs --resize_length"),
        ({"resize_length": 5}, "give that too"),
        ({"start_size": "256x64", "resize_length": 5}, "does not fit inside"),
        ({"start_size": "96x64", "resize_length": 5, "quarter_turns": True}, "needs a square"),
    ],
)
def test_mistakes_are_refused(settings, complaint):
    with pytest.raises(UserError, match=complaint):
        config(**settings)


def test_a_plugged_in_schedule_sets_the_stages():
    register_resize_schedule("mine")(lambda start, end: [start, end * 0.75])
    inputs = config(start_size=16, image_size="64x32", resize_length=4, resize_schedule="mine")
    assert [inputs.shape_at(step) for step in range(1, 5)] == [(16, 16), (24, 48), (24, 48), (32, 64)]
    register_resize_schedule("mine")(lambda start, end: [start / end])
    with pytest.raises(UserError, match="sides of at least"):
        config(start_size=16, resize_length=4, resize_schedule="mine")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"start_size": 64, "resize_length": "1epochs"}, []),
        ({"start_size": 64, "resize_length": "2epochs"}, ["the run ends before"]),
        ({"balance_power": 1}, ["--balance_power has no effect"]),
        ({"balance_power": 1, "sampler": "balanced"}, []),
        ({"randaugment_ops": 1}, ["--randaugment_ops has no effect"]),
        ({"randaugment_ops": 1, "augmentations": "randaugment"}, []),
        ({"mosaic": 0.5, "sampler": "balanced", "cache_features": True}, ["--mosaic has no effect with"]),
    ],
)
def test_flags_that_would_do_nothing_are_named(settings, expected):
    asked = TrainConfig(epochs=2, loss="bce", **settings)
    found = cautions(asked, resolve(asked, DataFacts(1000, 10), 1), has_validation=True)
    assert all(caution.startswith(start) for caution, start in zip(found, expected, strict=True))


@pytest.mark.slow
def test_a_growing_run_of_balanced_mosaics_resumes_exactly(shapes, tmp_path, caplog):
    settings = {"start_size": 24, "resize_length": 2, "sampler": "balanced", "mosaic": 0.5, "randaugment": True}
    settings |= {"global_batch_size": 8, "loss": "bce", "lr": 0.01, "recompute_bn": 0}
    caplog.set_level("INFO", "resnet")
    for folder, steps in (("whole", 3), ("parts", 1), ("parts", 3)):
        train_here(shapes, tmp_path / folder, max_iter=steps, **settings)
    assert caplog.text.count("From step 3 the images have 32x32 px") == 2
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(UserError, match="--sampler from balanced to uniform"):
        train_here(shapes, tmp_path / "parts", **settings | {"sampler": "uniform"})
