import functools

import numpy as np
import pytest

from resnet import TrainConfig, UserError
from resnet.comm.runtime import Runtime
from resnet.config.resolved import DataFacts
from resnet.training.agreement import find_stragglers
from resnet.training.schedules import learning_rate
from resnet.training.setup.resolve import cautions, resolve, split_batch
from resnet.training.setup.weights import frequency_bias

DATA = DataFacts(count=1000, class_num=10)


def rates(config, ranks=1):
    return functools.partial(learning_rate, resolve(config, DATA, ranks))


@pytest.mark.parametrize(
    ("settings", "ranks", "expected"),
    [
        ({"batch_size": 4}, 256, (4, 1)),
        ({"batch_size": 4, "global_batch_size": 4096}, 256, (4, 4)),
        ({"batch_size": 32, "global_batch_size": 96}, 2, (24, 2)),
        ({"batch_size": 32, "global_batch_size": 8}, 4, (2, 1)),
        ({"batch_size": 4, "global_batch_size": 6, "mixup": 0.2}, 1, (2, 3)),
    ],
)
def test_the_batch_of_a_rank_follows_from_the_global_batch(settings, ranks, expected):
    batch = split_batch(TrainConfig(**settings), ranks)
    assert (batch.batch_size, batch.accumulation_steps) == expected


def test_a_global_batch_that_does_not_divide_is_refused():
    with pytest.raises(UserError, match=r"start 2 rank\(s\), or use --global_batch_size=9"):
        split_batch(TrainConfig(global_batch_size=8), 3)


def test_lengths_in_epochs():
    run = resolve(TrainConfig(batch_size=10, max_iter="3epochs", warmup="0.5ep", snapshot="1e"), DATA, ranks=2)
    assert (run.settings.max_iter, run.settings.warmup, run.settings.snapshot) == (150, 25, 50)
    assert not resolve(TrainConfig(max_iter=-1), DATA, 1).is_last(10**9)


def test_the_default_schedule_reaches_its_rate_and_does_not_depend_on_the_length():
    short, long = (rates(TrainConfig(max_iter=length)) for length in (50, 5000))
    assert [short(step) for step in range(50)] == [long(step) for step in range(50)]
    assert [long(step) for step in (0, 31, 2000, 2001)] == pytest.approx([0.001, 0.01, 0.01, 0.001])


def test_cosine_with_a_rate_scaled_by_the_batch():
    config = TrainConfig(lr_schedule="cosine", lr=0.1, lr_base_batch=256, batch_size=128, warmup=10, max_iter=110)
    rate = rates(config, ranks=8)
    assert [rate(step) for step in (0, 5, 10, 35, 60, 110)] == pytest.approx(
        [0.04, 0.22, 0.4, 0.2 + 0.2 * 0.5**0.5, 0.2, 0]
    )


def test_the_decay_factor_is_heeded():
    rate = rates(TrainConfig(lr=1, warmup=0, lr_decay_step=10, lr_decay_factor=0.5))
    assert [rate(step) for step in (10, 11, 21, 1000)] == [1, 0.5, 0.25, 0.0625]


def test_single_labels_bring_the_original_fine_tuning():
    run = resolve(TrainConfig(), DataFacts(1000, 10, single_label=True), 1)
    assert tuple(map(vars(run.settings).get, ("loss", "crop_min_area", "bn_weight_decay", "lr_schedule"))) == (
        "softmax",
        0.05,
        0.1,
        "staircase",
    )
    assert run.spec.activation == "softmax"


@pytest.mark.parametrize(
    ("settings", "caution"),
    [
        ({"warmup": 500, "lr_warmup_decay_step": 10, "lr_warmup_decay_factor": 1.297}, "far above --lr"),
        ({"global_batch_size": 37}, "only 1 image"),
        (
            {"loss": "mlimages"},
            "learns 10 badly; use `resnet fit`, which chooses settings to suit the data, or --loss=bce",
        ),
        ({"keep_top_k": 1}, "keeps nothing"),
        ({"batch_size": 4, "max_iter": "30epochs"}, "never drops"),
    ],
)
def test_settings_that_are_seldom_meant_get_a_caution(settings, caution):
    config = TrainConfig(**{"loss": "bce", **settings})
    [found] = cautions(config, resolve(config, DATA, 1), has_validation=False)
    assert caution in found


def test_a_warm_up_that_cannot_rise_is_refused():
    with pytest.raises(UserError, match="cannot rise"):
        resolve(TrainConfig(lr_warmup=0, lr_warmup_decay_step=5), DATA, 1)


def test_a_bias_from_frequency_predicts_the_frequency():
    counts = np.array([0, 100, 900])
    assert 1 / (1 + np.exp(-frequency_bias(counts, 1000, "sigmoid"))) == pytest.approx(counts / 1000, abs=1e-3)
    assert np.exp(frequency_bias(counts, 1000, "softmax")) == pytest.approx(counts / 1000, abs=1e-3)


def test_only_a_rank_that_is_slow_step_after_step_is_named():
    seconds = np.tile([0.01, 0.5], (20, 4, 1))
    seconds[:, 1, 0] += 0.4
    seconds[:, 2, 1] += 0.4
    seconds[::2, 3, 1] += 5
    found = find_stragglers(np.concatenate([seconds, np.tile([0.01, 0.5], (20, 3, 1))], axis=1))
    assert {rank: text.split(",")[0] for rank, text in found.items()} == {
        1: "it waits for input",
        2: "it waits for compute",
    }


@pytest.mark.parametrize(
    ("gpu", "asked", "used"), [("GPU:0", None, "fp16"), ("GPU:0", "none", "none"), (None, None, "none")]
)
def test_gradients_travel_as_float16_on_a_gpu(gpu, asked, used):
    run = resolve(TrainConfig(compression=asked), DataFacts(100, 5), 2, Runtime(1, gpu))
    assert run.settings.compression == used
