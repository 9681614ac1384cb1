"""Measurements made inside one process. usage: parts.py input RECORDS | checkpoint | matmul; prints JSON."""

import contextlib
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

from resnet.checkpoints.file import MODEL
from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.train import TrainConfig
from resnet.model.variables import initial_weights
from resnet.records import open_splits
from resnet.training.plan import DataFacts, make_plan
from resnet.training.progress import Progress
from resnet.training.saving import Saver

BATCH = 16
INPUT_SECONDS = 1.5
REPEATS = 4


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def images_per_second(items: Iterator[object], images_per_item: int) -> float:
    for _ in itertools.islice(items, 8):  # past what is buffered
        pass
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < INPUT_SECONDS:
        next(items)
        count += images_per_item
    return count / (time.perf_counter() - began)


def input_speed(records: str) -> dict[str, dict[str, float]]:
    """Ours reads records from disk and augments. Bare decoding has the files in memory and does nothing else."""
    threads = start_tensorflow().threads
    import tensorflow as tf

    from resnet.inputs.pipeline import Share, training_batches

    config = TrainConfig()
    dataset, _ = open_splits(records, config, World())
    files = tf.data.Dataset.from_tensor_slices([dataset.read(number).image for number in range(len(dataset))])
    bare = files.repeat().map(lambda data: tf.io.decode_jpeg(data, 3)[0, 0], threads).batch(BATCH).prefetch(2)
    with contextlib.closing(training_batches(dataset, config, 0, Share(0, BATCH), threads)) as batches:
        turns = [[images_per_second(items, BATCH) for items in (batches, iter(bare))] for _ in range(REPEATS)]
    ours, decoding = np.median(turns, axis=0)
    return {"ours": {"images/s": ours}, "bare decoding": {"images/s": decoding}}


def checkpoint_cost() -> dict[str, dict[str, float]]:
    """Seconds added to three steps of ResNet-101 by one save, in the background and waited for."""
    start_tensorflow()
    from resnet.comm.collectives import Alone
    from resnet.inputs.pipeline import Batch
    from resnet.training.learner import Learner

    with tempfile.TemporaryDirectory() as folder:
        plan = make_plan(TrainConfig(model_dir=folder, batch_size=2, lr=0, max_to_keep=1), DataFacts(1, 11166), 1)
        weights = {MODEL + name: value for name, value in initial_weights(plan.spec, 0).items()}
        learner, saver = Learner(plan, weights, Progress(), Alone()), Saver(plan, World(), lambda: None)
        pixels = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
        batch = Batch(pixels, np.zeros((2, 11166), np.float32), np.arange(2), {})

        def save() -> None:
            saver.save(learner.snapshot(), learner.progress, None)

        def train() -> None:
            for _ in range(3):
                learner.update([batch], batch.labels[0] > 0)
            saver.wait()

        # Train alone; start a save and train beside it; start a save and wait for it. The first turn warms up.
        turns = [[seconds_of(action) for action in (train, save, train, save, saver.wait)] for _ in range(1 + REPEATS)]
    alone, blocked, beside, started, waited = np.array(turns[1:]).T
    synchronous = np.median(started + waited)
    return {
        "ours": {"s lost": np.median(blocked + beside - alone), "s blocked": np.median(blocked)},
        "synchronous save": {"s lost": synchronous, "s blocked": synchronous},
    }


def matmul_rate() -> dict[str, dict[str, float]]:
    start_tensorflow()
    import tensorflow as tf

    matrix = tf.random.normal([2048, 2048])
    times = [seconds_of(lambda: float(tf.matmul(matrix, matrix)[0, 0])) for _ in range(8)]
    return {"matrix product": {"GFLOP/s": 2 * 2048**3 / min(times) / 1e9}}


if __name__ == "__main__":
    parts = {"input": input_speed, "checkpoint": checkpoint_cost, "matmul": matmul_rate}
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])))  # type: ignore[operator]
