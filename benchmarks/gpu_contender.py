"""One contender of gpu.py, as a process: gpu_contender.py WHO JOB IS_TINY RECORDS PHOTO...

It compiles and prints a line. Then, for each line that it is given, it times all its tasks and prints their rates.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from gpu_jobs import FED_JOB, FED_TASK, Job, job_named, resolved, updates

from resnet.config.model import ModelSpec

Tasks = dict[str, Callable[..., None]]  # by "task/mode"; each takes so many steps and waits for the device
_SECONDS_A_ROUND = 0.5


def our_tasks(job: Job, records: str) -> Tasks:
    from resnet.comm.runtime import start_for_training
    from resnet.comm.self_check import Trial
    from resnet.comm.world import World
    from resnet.config.execution import InferenceSettings
    from resnet.config.train import TrainConfig
    from resnet.model.variables import initial_weights
    from resnet.records import open_splits

    runtime = start_for_training(World(), "auto", Trial(job.flags["precision"], xla=True))
    from resnet.inputs.pipeline import Sampler, create_loader
    from resnet.model.network import Network

    run, size = resolved(job, runtime), job.flags["batch_size"]
    settings = InferenceSettings(precision=job.flags["precision"], xla=True)
    predictor, take = Network.frozen(run.spec, initial_weights(run.spec, 0), settings), updates(run)
    pixels = np.random.default_rng(0).integers(0, 256, (size, *run.spec.shape, 3), np.uint8)

    def predict(count: int) -> None:
        for _ in range(count):
            predictor.infer(pixels)

    tasks: Tasks = {"training/ours": take, "prediction/ours": predict}
    if records:
        dataset = open_splits(records, TrainConfig(), World())[0]
        batches = create_loader(dataset, run.inputs, Sampler(0, size), runtime.gpu and "/GPU:0")
        tasks[f"{FED_TASK}/ours"] = partial(take, batches=batches)
    return tasks


def peers_tasks(job: Job, modes: list[str], photos: list[Path]) -> Tasks:
    from peer_gpu import Peer

    flags = job.flags
    tasks: Tasks = {}
    shape = {name: flags[name] for name in ("architecture", "width", "image_size")}
    spec = ModelSpec(**shape, depth=flags["resnet_size"], class_num=job.classes)
    peer = Peer(spec, flags["precision"], flags["batch_size"], flags["optimizer"])
    for mode in modes:
        tasks |= {f"training/{mode}": peer.training(mode), f"prediction/{mode}": peer.prediction(mode)}
    if photos:
        tasks[f"{FED_TASK}/{modes[-1]}"] = partial(tasks[f"training/{modes[-1]}"], batches=peer.loader(photos))
    return tasks


def steps_a_second(name: str, steps: Callable[[int], None]) -> float:
    # A loader first hands out what its workers made while it waited.
    count = 3 * len(os.sched_getaffinity(0)) + 4 if name.startswith(FED_TASK) else 4
    steps(count)
    while True:
        began = time.perf_counter()
        steps(count)
        if (seconds := time.perf_counter() - began) >= _SECONDS_A_ROUND:
            return count / seconds
        count = int(1.2 * count * _SECONDS_A_ROUND / seconds) + 1


def main(who: str, name: str, is_tiny: str, records: str, *photos: str) -> None:
    job, is_fed = job_named(name, bool(is_tiny)), name == FED_JOB
    if who == "ours":
        tasks = our_tasks(job, records * is_fed)
    else:
        tasks = peers_tasks(job, who.split(","), list(map(Path, photos * is_fed)))
    for steps in tasks.values():
        steps(3)
    print("{}", flush=True)
    for _ in sys.stdin:
        rates = {name: job.flags["batch_size"] * steps_a_second(name, steps) for name, steps in tasks.items()}
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
