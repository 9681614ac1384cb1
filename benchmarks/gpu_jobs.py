"""The jobs that the GPU benchmarks count and time, and our update of each on a batch that is already on the device."""

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from resnet.comm.runtime import Runtime
    from resnet.config.resolved import Run


class Job(NamedTuple):
    title: str
    classes: int
    flags: dict[str, Any]


_ML_IMAGES = {"architecture": "mlimages", "resnet_size": 101, "width": 64, "image_size": 224, "optimizer": "mom"}
_FINE_TUNING = _ML_IMAGES | {"loss": "bce", "optimizer": "adamw", "precision": "bfloat16"}
_FINE_TUNING |= {"view": "crop", "rotate": True, "color_jitter": True}  # the peer's augmentation
_RESNET_50 = {**_FINE_TUNING, "architecture": "v1.5", "resnet_size": 50}
JOBS = {
    "mlimages4": Job("ML-Images, float32, batch 4", 11166, _ML_IMAGES | {"batch_size": 4, "precision": "float32"}),
    "mlimages64": Job("ML-Images, bfloat16, batch 64", 11166, _ML_IMAGES | {"batch_size": 64, "precision": "bfloat16"}),
    "resnet50": Job("ResNet-50, bfloat16, batch 128", 80, _RESNET_50 | {"batch_size": 128}),
    "resnext50": Job(
        "ResNeXt-50, bfloat16, batch 64",
        80,
        _RESNET_50 | {"architecture": "resnext_32x4d", "batch_size": 64},
    ),
    "dinov2": Job(
        "DINOv2-small, bfloat16, batch 64",
        80,
        _FINE_TUNING | {"architecture": "dinov2", "resnet_size": 12, "width": 384, "batch_size": 64},
    ),
}
FED_JOB, FED_TASK = "resnet50", "training from JPEGs"
_TINY = {"width": 16, "image_size": 32, "batch_size": 2}


def job_named(name: str, is_tiny: bool = False) -> Job:
    job = JOBS[name]
    depth = 1 if job.flags["architecture"] == "dinov2" else 26
    return Job(f"A tiny stand-in for {name}", 20, job.flags | _TINY | {"resnet_size": depth}) if is_tiny else job


def resolved(job: Job, runtime: "Runtime", ranks: int = 1) -> "Run":
    from resnet.config.resolved import DataFacts
    from resnet.config.train import TrainConfig
    from resnet.training.setup.resolve import resolve

    return resolve(TrainConfig(**job.flags, xla=True), DataFacts(100_000, job.classes), ranks, runtime)


def updates(run: "Run", ranks: int = 1) -> Callable[..., None]:
    """A function that takes so many updates and waits for the last, on noise or on the batches that it is given.

    As one of several `ranks`, it finds every sum done at once.
    """
    from resnet.comm.collectives import SingleRank
    from resnet.training.bench import frozen_trainer, noise_batch, take_updates

    others = SingleRank()
    others.size = ranks
    trainer, noise = frozen_trainer(run, others), noise_batch(run, run.batch.batch_size, 0)
    present = np.asarray(noise.labels.any(axis=0))

    def take(count: int, batches: Iterator[Any] | None = None) -> None:
        take_updates(trainer, ([next(batches) if batches else noise] for _ in range(count)), present)
        if trainer.state.skipped:
            sys.exit("an update was skipped, so its time would mean nothing")

    return take
