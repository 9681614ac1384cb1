import re

import pytest

from resnet import UserError
from resnet.comm.runtime import Runtime
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.training.setup.resolve import resolve
from resnet.training.update import footprint

RESNET_50 = {"architecture": "v1.5", "resnet_size": 50, "optimizer": "adamw", "precision": "bfloat16"}


def on_gpu(ranks=1, classes=80, **settings):
    return resolve(TrainConfig(**settings), DataFacts(10**6, classes), ranks, Runtime(1, "GPU:0"))


@pytest.mark.parametrize(
    "settings, gigabytes",
    [
        ({"classes": 11166, "batch_size": 64, "precision": "bfloat16"}, 4.8),
        (RESNET_50 | {"batch_size": 128}, 4.0),
        (RESNET_50 | {"architecture": "dinov2", "resnet_size": 12, "batch_size": 64}, 3.6),
    ],
)
def test_the_estimate_is_near_what_xla_holds(settings, gigabytes):
    """As benchmarks/gpu_counts.py prints it."""
    run = on_gpu(**settings)
    assert footprint.step_bytes(run, settings["batch_size"]) == pytest.approx(gigabytes * 1e9, rel=0.2)


def test_the_advice_for_too_large_a_batch_keeps_the_global_one_and_fits():
    with pytest.raises(UserError, match=r"--batch_size=512 needs about \d+ GB, and the GPU has 80 GB free") as caught:
        footprint.check(on_gpu(4, image_size=448, batch_size=512), 80e9)
    size, total, passes = map(int, re.findall(r"\d+", str(caught.value).partition("; use")[2]))
    run = on_gpu(4, image_size=448, batch_size=size, global_batch_size=total)
    assert (total, run.batch.accumulation_steps) == (2048, passes)
    assert footprint.fits(run, size, 80e9)
    assert not footprint.fits(run, 2 * size, 80e9)
    with pytest.raises(UserError, match="lower --image_size"):
        footprint.check(on_gpu(image_size=4096, batch_size=1), 16e9)


def test_frozen_stages_keep_nothing():
    footprint.check(on_gpu(**RESNET_50, batch_size=1024, freeze_stages=3), 16e9)
    with pytest.raises(UserError):
        footprint.check(on_gpu(**RESNET_50, batch_size=1024), 16e9)


def test_a_cpu_that_ran_out_is_offered_a_batch_that_its_memory_holds():
    run = resolve(TrainConfig(image_size=448, batch_size=512), DataFacts(10**6, 80), 1)
    assert "use --batch_size=16 --global_batch_size=512" in str(footprint.ran_out(run, 20e9))
