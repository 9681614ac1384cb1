"""Time input, compute and allreduce apart and together, with the real pipeline and the real step."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import MODEL
from resnet.comm.collectives import Collectives, SingleRank, connect
from resnet.comm.runtime import Runtime
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
from resnet.config.resolved import Run
from resnet.inputs.augmentation import batched_draws
from resnet.inputs.pipeline import READY_BATCHES, Batch, Sampler, create_loader
from resnet.model.variables import initial_weights
from resnet.parts.samplers import SAMPLERS, UNIFORM
from resnet.records import Dataset
from resnet.training.loss import present_classes
from resnet.training.state import TrainState
from resnet.training.stopping import TRACING_SECONDS
from resnet.training.trainer import Trainer
from resnet.training.update import footprint

_LEAST_INPUT_SECONDS = 2.0
_UPDATES_IN_A_ROW = 20
TARGET_EFFICIENCY = 0.9
_BACKWARD_SHARE = 2 / 3  # Only this share of the computation can hide an allreduce.
_LEAST_GROWING_SHARE = 0.1  # This keeps noise in two timings from giving an absurd batch.


def frozen_trainer(run: Run, ranks: Collectives) -> Trainer:
    """At a rate of 0 an update does all its work, and noise cannot make it diverge."""
    run = dataclasses.replace(run, settings=dataclasses.replace(run.settings, lr=0, warmup=0))
    weights = initial_weights(run.spec, run.settings.random_seed)
    return Trainer(run, {MODEL + name: weights.pop(name) for name in list(weights)}, TrainState(), ranks)


def noise_batch(run: Run, size: int, seed: int) -> Batch:
    """Make random pixels, with one class for each image."""
    spec, generator = run.spec, np.random.default_rng(seed)
    pixels = generator.integers(0, 256, (size, *spec.shape, 3), np.uint8)
    labels = np.zeros((size, spec.class_num), np.float32)
    labels[np.arange(size), generator.integers(0, spec.class_num, size)] = 1
    return Batch(tf.identity(pixels), labels, np.arange(size), {}, draws=batched_draws(run.inputs, np.arange(size)))


def take_updates(trainer: Trainer, steps: Iterable[Sequence[Batch]], present: np.ndarray) -> None:
    """As in the loop, each step starts before the host has the result of the one before."""
    last = None
    for batches in steps:
        started = trainer.start(batches, present, after=last)
        if last:
            trainer.finish(last)
        last = started
    trainer.finish(started)


@dataclasses.dataclass(frozen=True)
class Bench:
    """All ranks call every method. Times are seconds for one update, on the slowest rank, with all ranks busy."""

    run: Run
    dataset: Dataset | None
    world: World
    runtime: Runtime
    watchdog: Watchdog
    repeats: int

    def measure(self) -> dict[str, object]:
        settings, batches, world = self.run.settings, self.run.batch, self.world
        ranks = connect(world, settings.comm, waits_often=settings.sync_bn or self.runtime.gpu is not None)
        world.together(lambda: footprint.check(self.run, self.runtime.gpu_memory))
        size, present = batches.batch_size, self._present()
        self.watchdog.enter("loading", TRACING_SECONDS)
        trainer = frozen_trainer(self.run, SingleRank())
        seconds = {"compute": self._time_updates(trainer, size, present)}
        columns = trainer.allreduce.columns_for(trainer.class_weights(present, trainer.state, trainer.counters)[1])
        messages = [bucket.blank(columns) for bucket in trainer.allreduce.buckets]
        del trainer
        together, batch = seconds["compute"], size
        if world.size > 1:
            together = self._time_updates(frozen_trainer(self.run, ranks), size, present)
            seconds["allreduce"] = self._time_allreduce(messages, ranks)
        if seconds["compute"] < TARGET_EFFICIENCY * together:
            other = size // 4 * 2 or 2 * size  # Mixup needs an even size, and memory may not hold a larger one.
            compute = {other: self._time_updates(frozen_trainer(self.run, SingleRank()), other, present)}
            compute[size] = seconds["compute"]
            batch = batch_for_target(compute, size, seconds["allreduce"], together, batches.accumulation_steps)
        cores = None
        if self.dataset is not None:
            seconds["input"], cpu_seconds = self._time_input()
            # One more core starts the steps.
            cores = math.ceil(cpu_seconds / together) + 1 if self.runtime.gpu else None
        return {
            "world_size": world.size,
            "device": str(self.runtime),
            "averaging": ranks.description,
            "global_batch": batches.global_batch_size,
            "batch_size": size,
            "message_bytes": [message.nbytes for message in messages],
            "seconds": seconds | {"compute_with_allreduce": together},
            "images_per_second": batches.global_batch_size / max(together, seconds.get("input", 0)),
            "scaling_efficiency": seconds["compute"] / together,
            "batch_size_for_90_percent": batch,
            "cores_for_a_gpu": cores,
            "limited_by": max(seconds, key=seconds.__getitem__),
        }

    def _present(self) -> np.ndarray:
        """Mark the classes of a global batch, which decide how much of the head travels."""
        run = self.run
        if self.dataset is None:
            labels = noise_batch(self.run, run.batch.batch_size, self.world.rank).labels
        else:
            with self._reading() as batches:
                labels = np.concatenate(
                    [batch.labels for batch in itertools.islice(batches, run.batch.accumulation_steps)]
                )
        return np.asarray(self.world.sum(present_classes(labels, run.settings.mask_thres).astype(np.float32)) > 0)

    def _slowest(self, action: Callable[[], object], activity: str) -> float:
        self.watchdog.enter(activity, TRACING_SECONDS)
        action()
        times = []
        for _ in range(self.repeats):
            self.world.barrier()
            self.watchdog.enter(activity)
            began = time.perf_counter()
            action()
            times.append(time.perf_counter() - began)
        self.watchdog.enter("loading", TRACING_SECONDS)
        return max(self.world.allgather(statistics.median(times)))

    def _time_updates(self, trainer: Trainer, size: int, present: np.ndarray) -> float:
        batches = [noise_batch(self.run, size, self.world.rank)] * self.run.batch.accumulation_steps
        count = _UPDATES_IN_A_ROW if self.runtime.gpu else 1  # A GPU works on one while its host starts the next.
        return self._slowest(lambda: take_updates(trainer, [batches] * count, present), "computing a step") / count

    def _time_allreduce(self, messages: list[np.ndarray], ranks: Collectives) -> float:
        tensors = [tf.identity(message) for message in messages]

        @tf.function(autograph=False)
        def reduce(tensors: list[tf.Tensor]) -> tf.Tensor:
            totals = [ranks.sum(tensor, f"bench_{number}") for number, tensor in enumerate(tensors)]
            return tf.add_n([tf.cast(total[0], tf.float32) for total in totals])

        return self._slowest(lambda: float(reduce(tensors)), "summing gradients")

    def _reading(self) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        assert self.dataset is not None
        sampler = Sampler(0, self.run.batch.batch_size, self.world.rank, self.world.size)
        self.watchdog.enter("waiting for input", TRACING_SECONDS)
        # It reads at the size whose steps are timed. A sampler's pass over all labels would change no time.
        inputs = dataclasses.replace(self.run.inputs, growth=(), sampler=SAMPLERS.choose(UNIFORM, {}))
        return contextlib.closing(create_loader(self.dataset, inputs, sampler))

    def _time_input(self) -> tuple[float, float]:
        """Return a step's wall time and CPU time. Every picture is decoded, as in a set too large to keep."""
        with self._reading() as batches:
            self.world.barrier()
            # These are drawn first, so that none of the timed batches was made beforehand.
            buffered = self.run.inputs.num_preprocess_threads + READY_BATCHES
            for _ in itertools.islice(batches, buffered):
                pass
            began, cpu_began, count = time.perf_counter(), time.process_time(), 0
            while count < 4 * buffered or time.perf_counter() - began < _LEAST_INPUT_SECONDS:
                self.watchdog.enter("waiting for input")
                next(batches)
                count += 1
            updates = count / self.run.batch.accumulation_steps
            seconds = (time.perf_counter() - began) / updates, (time.process_time() - cpu_began) / updates
        self.watchdog.enter("loading", TRACING_SECONDS)
        by_clock, of_threads = np.max(self.world.allgather(seconds), axis=0).tolist()
        return by_clock, of_threads


def batch_for_target(
    compute: Mapping[int, float], batch: int, allreduce: float, together: float, accumulation_steps: int
) -> int:
    """Estimate the batch at which communication stops mattering. `compute` has a step's seconds at two sizes.

    Computation is taken to grow in a straight line with the batch, and to hide the same share of itself as now.
    """
    now = compute[batch]
    if now >= TARGET_EFFICIENCY * together:
        return batch
    exposed = together - now
    hidden_share = min(max(allreduce - exposed, 0) / now, _BACKWARD_SHARE / accumulation_steps)
    waiting_share = 1 / TARGET_EFFICIENCY - 1
    needed = (exposed + hidden_share * now) / (waiting_share + hidden_share)
    [other] = compute.keys() - {batch}
    per_image = max((now - compute[other]) / (batch - other), _LEAST_GROWING_SHARE * now / batch)
    return batch + math.ceil((needed - now) / per_image)
