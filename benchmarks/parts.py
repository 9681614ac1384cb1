"""Measurements made inside one process. usage: parts.py PART [ARGUMENT...]; prints JSON."""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from resnet.checkpoints import uncached
from resnet.checkpoints.file import MODEL
from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.inputs import InputConfig
from resnet.config.resolved import DataFacts
from resnet.config.train import TrainConfig
from resnet.files import atomic_writer
from resnet.model.variables import initial_weights
from resnet.records import open_splits
from resnet.training.setup.resolve import resolve
from resnet.training.state import TrainState

BATCH = 128
INPUT_SECONDS = 3
REPEATS = 4
SAMPLES_A_SECOND, SPY_SECONDS = 500, 6
CHECKPOINT_REPEATS = 8  # the cost is a small difference of noisy times


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def images_per_second(
    items: Iterator[object], images_per_item: int, seconds: float = INPUT_SECONDS, rest: float = 1
) -> float:
    time.sleep(rest)  # for the last contender's threads to fill their buffers, and rest
    for _ in itertools.islice(items, len(os.sched_getaffinity(0)) + 6):  # past what is buffered
        pass
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        next(items)
        count += images_per_item
    return count / (time.perf_counter() - began)


def feeds(records: str, threads: int) -> dict[str, Iterator[Any]]:
    """Ours reads records from disk. Bare decoding has the files in memory and does nothing else."""
    import tensorflow as tf

    from resnet.inputs.pipeline import Sampler, create_loader

    def ours(for_gpu: bool, spare_memory: float = 0) -> Iterator[Any]:
        inputs = InputConfig.of(config, 0, threads, is_compiled=for_gpu)
        return create_loader(dataset, inputs, Sampler(0, BATCH), None, lambda: spare_memory)

    config = TrainConfig()
    dataset, _ = open_splits(records, config, World())
    files = tf.data.Dataset.from_tensor_slices(
        [dataset.read(number).image for number in range(min(len(dataset), 1000))]
    )
    bare = files.repeat().map(lambda data: tf.io.decode_jpeg(data, 3)[0, 0], threads).batch(BATCH).prefetch(2)
    return {
        "ours": ours(for_gpu=True),
        "with augmentation": ours(for_gpu=False),
        "decoded only once": ours(for_gpu=True, spare_memory=math.inf),
        "bare decoding": iter(bare),
    }


def input_speed(records: str) -> dict[str, dict[str, float]]:
    """Ours is the host's part beside a GPU, for a set too large to keep in memory."""
    contenders = feeds(records, start_tensorflow().threads)
    turns = [[images_per_second(items, BATCH) for items in contenders.values()] for _ in range(REPEATS)]
    return {name: {"images/s": rate} for name, rate in zip(contenders, np.median(turns, axis=0), strict=True)}


def serial_input_time(records: str) -> dict[str, dict[str, float]]:
    """The time for which some thread holds Python's lock, which no number of cores shortens. It needs py-spy."""
    start_tensorflow()
    figures = {}
    for name, items in list(feeds(records, 1).items())[:3]:
        images_per_second(items, BATCH)
        with tempfile.NamedTemporaryFile("r") as stacks:
            options = (
                "--gil",
                "--nonblocking",
                "--format=raw",
                f"--rate={SAMPLES_A_SECOND}",
                f"--duration={SPY_SECONDS}",
            )
            spying = ["py-spy", "record", *options, f"--output={stacks.name}", f"--pid={os.getpid()}"]
            with subprocess.Popen(spying, stdout=subprocess.DEVNULL):
                rate = images_per_second(items, BATCH, SPY_SECONDS + 1, rest=0)
            held = sum(int(line.split()[-1]) for line in stacks) / SAMPLES_A_SECOND / SPY_SECONDS
        figures[name] = {"ms a picture": 1e3 * held / rate}
    return figures


def checkpoint_cost() -> dict[str, dict[str, float]]:
    """Seconds added to three steps of ResNet-101 by one save, in the background and waited for.

    The bare write sends as many bytes to the disk, with no weights to read, check or sum: no save can cost less.
    """
    start_tensorflow()
    from resnet.comm.collectives import SingleRank
    from resnet.comm.signals import Caught
    from resnet.comm.watchdog import Watchdog
    from resnet.inputs.pipeline import Batch
    from resnet.training.callbacks import Callbacks
    from resnet.training.saver import CheckpointSaver
    from resnet.training.setup.start import Start
    from resnet.training.stopping import StopRequests
    from resnet.training.trainer import Trainer

    with tempfile.TemporaryDirectory() as folder:
        run = resolve(TrainConfig(model_dir=folder, batch_size=2, lr=0, max_to_keep=1), DataFacts(1, 11166), 1)
        weights = {MODEL + name: value for name, value in initial_weights(run.spec, 0).items()}
        trainer = Trainer(run, weights, TrainState(), SingleRank())
        world, start, requests = World(), Start(run, trainer.state, {}, False), StopRequests(Caught(), None, 0, 0)
        saver = CheckpointSaver(start, trainer, world, Watchdog(world, 0), requests, None, Callbacks((), world))
        pixels = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
        batch = Batch(pixels, np.zeros((2, 11166), np.float32), np.arange(2), {})

        def train() -> None:
            for _ in range(3):
                trainer.finish(trainer.start([batch], batch.labels[0] > 0))
            saver.wait()

        def train_beside_bare_write() -> None:
            size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
            with ThreadPoolExecutor(1) as pool:
                writing = pool.submit(bare_write, Path(folder, "bare"), size)
                train()
            writing.result()

        # Train alone; start a save and train beside it; start a save and wait for it. The first turn warms up.
        actions = (train, saver.save, train, saver.save, saver.wait, train_beside_bare_write)
        turns = [[seconds_of(action) for action in actions] for _ in range(1 + CHECKPOINT_REPEATS)]
    alone, blocked, beside, started, waited, beside_bare = np.array(turns[1:]).T
    synchronous = np.median(started + waited)
    return {
        "ours": {"s lost": np.median(blocked + beside - alone), "s blocked": np.median(blocked)},
        "synchronous save": {"s lost": synchronous, "s blocked": synchronous},
        "bare write": {"s lost": np.median(beside_bare - alone)},
    }


def bare_write(path: Path, size: int) -> None:
    piece = memoryview(np.random.default_rng(0).bytes(1 << 18))
    with atomic_writer(path) as file:
        uncached.write(file.fileno(), itertools.repeat(piece, size // len(piece)))


def matmul_rate() -> dict[str, dict[str, float]]:
    start_tensorflow()
    import tensorflow as tf

    matrix = tf.random.normal([2048, 2048])
    times = [seconds_of(lambda: float(tf.matmul(matrix, matrix)[0, 0])) for _ in range(8)]
    return {"matrix product": {"GFLOP/s": 2 * 2048**3 / min(times) / 1e9}}


def kernels_in_use() -> str:
    start_tensorflow()
    from resnet.model.kernels import library

    return library.describe(library.load())


if __name__ == "__main__":
    parts = {
        "input": input_speed,
        "serial": serial_input_time,
        "checkpoint": checkpoint_cost,
        "matmul": matmul_rate,
        "kernels": kernels_in_use,
    }
    print(json.dumps(parts[sys.argv[1]](*sys.argv[2:])), flush=True)  # type: ignore[operator]
