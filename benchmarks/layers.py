"""What training on a CPU gains from each form of the layers, for an install that has no compiled kernels."""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np
from run import report

FORMS = ("ours", "plain", "compiled")  # ours is CpuLayers
NETWORKS = {"mlimages": 101, "v1.5": 50}
STEPS = 3


def measure(form: str, architecture: str, batch_size: int) -> dict[str, float]:
    from resnet.comm.runtime import start_tensorflow

    start_tensorflow()
    from resnet.comm.collectives import SingleRank
    from resnet.config.resolved import DataFacts
    from resnet.config.train import TrainConfig
    from resnet.model import layers, network
    from resnet.training.bench import frozen_trainer, noise_batch
    from resnet.training.setup.resolve import resolve

    if form == "plain":
        network.CpuLayers = layers.PlainLayers  # type: ignore[misc, assignment]
    kernels = "auto" if form == "compiled" else "tensorflow"
    config = TrainConfig(architecture=architecture, resnet_size=NETWORKS[architecture], cpu_kernels=kernels)
    run = resolve(config, DataFacts(1, 1000), ranks=1)
    trainer, batch = frozen_trainer(run, SingleRank()), noise_batch(run, batch_size, seed=0)
    times = []
    for _ in range(1 + STEPS):
        began = time.perf_counter()
        trainer.finish(trainer.start([batch], batch.labels.sum(axis=0) > 0))
        times.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"images/s": batch_size / float(np.median(times[1:])), "peak GB": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=2, metavar=("FORM", "ARCHITECTURE"), help="measure once, in this process")
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[0], options.one[1], options.batch_size)))
        return
    for architecture in NETWORKS:
        command = [sys.executable, __file__, f"--batch_size={options.batch_size}", "--one"]
        rounds = [
            {form: json.loads(subprocess.check_output([*command, form, architecture])) for form in FORMS}
            for _ in range(options.rounds)
        ]
        report(architecture, rounds)


if __name__ == "__main__":
    main()
