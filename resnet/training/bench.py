"""Time input, compute and allreduce apart and together, with the real pipeline and the real step."""

import contextlib
import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from resnet.checkpoints.file import MODEL
from resnet.comm import buckets
from resnet.comm.collectives import Alone, Collectives, connect
from resnet.comm.runtime import Runtime
from resnet.comm.world import World
from resnet.inputs.pipeline import Batch, Share, training_batches
from resnet.model.variables import initial_weights, variable_shapes
from resnet.records import Dataset
from resnet.training.learner import Learner
from resnet.training.plan import Plan
from resnet.training.progress import Progress
from resnet.training.step import trainable_names

_LEAST_INPUT_SECONDS = 2.0


def measure(plan: Plan, dataset: Dataset | None, world: World, runtime: Runtime, steps: int) -> dict[str, object]:
    """Collective. Times are seconds for one update, on the slowest rank, with all ranks busy."""
    config = plan.config
    ranks = connect(world, config.comm, waits_often=config.sync_bn or runtime.gpu is not None)
    shapes = variable_shapes(plan.spec)
    sizes = {name: int(np.prod(shapes[name])) for name in reversed(trainable_names(config, list(shapes)))}
    seconds = {"compute": _time_updates(plan, Alone(), world, steps)}
    if world.size > 1:
        seconds["allreduce"] = _time_allreduce(sizes, ranks, world, steps, config.compression == "fp16")
    together = _time_updates(plan, ranks, world, steps) if world.size > 1 else seconds["compute"]
    if dataset is not None:
        seconds["input"] = _time_input(plan, dataset, world, config.num_preprocess_threads or runtime.threads)
    step = max(together, seconds.get("input", 0))
    width = 2 if config.compression == "fp16" else 4
    return {
        "world_size": world.size,
        "device": str(runtime),
        "averaging": ranks.description,
        "global_batch": plan.global_batch,
        "message_bytes": [width * sum(sizes[name] for name in bucket) for bucket in buckets.fill(sizes)],
        "seconds": seconds | {"compute_with_allreduce": together},
        "images_per_second": plan.global_batch / step,
        "scaling_efficiency": seconds["compute"] / together,
        "limited_by": max(seconds, key=seconds.__getitem__),
    }


def _slowest(action: Callable[[], object], world: World, repeats: int) -> float:
    action()  # traces and compiles
    times = []
    for _ in range(repeats):
        world.barrier()
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return max(world.allgather(statistics.median(times)))


def _time_updates(plan: Plan, ranks: Collectives, world: World, steps: int) -> float:
    config, spec = plan.config, plan.spec
    generator = np.random.default_rng(world.rank)
    pixels = generator.integers(0, 256, (config.batch_size, spec.image_size, spec.image_size, 3), np.uint8)
    labels = np.zeros((config.batch_size, spec.class_num), np.float32)
    labels[np.arange(config.batch_size), generator.integers(0, spec.class_num, config.batch_size)] = 1
    batches = [Batch(tf.identity(pixels), labels, np.arange(config.batch_size), {})] * plan.passes
    # At a rate of 0 an update does all its work, and noise cannot make it diverge.
    still = dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, peak=0, warmup=0))
    weights = initial_weights(spec, config.random_seed)
    learner = Learner(still, {MODEL + name: weights.pop(name) for name in list(weights)}, Progress(), ranks)
    return _slowest(lambda: learner.update(batches, labels.sum(axis=0) > 0), world, steps)


def _time_allreduce(sizes: Mapping[str, int], ranks: Collectives, world: World, steps: int, in_half: bool) -> float:
    gradients = [tf.ones([size]) for size in sizes.values()]

    @tf.function(autograph=False)
    def reduce(gradients: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        named = dict(zip(sizes, gradients, strict=True))
        return buckets.sum_in_buckets(ranks, named, "bench", tf.constant(1.0) if in_half else None)

    return _slowest(lambda: float(next(iter(reduce(gradients).values()))[0]), world, steps)


def _time_input(plan: Plan, dataset: Dataset, world: World, threads: int) -> float:
    config = plan.config
    share = Share(0, config.batch_size, world.rank, world.size)
    with contextlib.closing(training_batches(dataset, config, config.random_seed, share, threads)) as batches:
        world.barrier()
        buffered = threads + 4  # drawn first, so that none of the timed batches was made beforehand
        for _ in itertools.islice(batches, buffered):
            pass
        began, count = time.perf_counter(), 0
        while count < 4 * buffered or time.perf_counter() - began < _LEAST_INPUT_SECONDS:
            next(batches)
            count += 1
        seconds = (time.perf_counter() - began) / count * plan.passes
    return max(world.allgather(seconds))
