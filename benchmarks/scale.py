"""What changes with the number of ranks: rank 0's cost at 2 and 8, overlap on a Horovod timeline, and a projection."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

from resnet.comm import local_ranks
from resnet.comm.runtime import start_tensorflow
from resnet.config.model import ModelSpec
from resnet.model.variables import MOVING_STATISTICS, kind_of, variable_shapes
from resnet.prepare.synthetic import make_dataset

SMALL = ("--resnet_size=18", "--width=8", "--image_size=32", "--batch_size=4", "--max_iter=20", "--snapshot=10")
# The network model: a ring allreduce, whose 2 (N - 1) hops each cost the latency and move 1 / N of the message.
NODES, LATENCY_SECONDS, BYTES_PER_SECOND = 256, 2e-6, 8e9
ASSUMED_STEP_SECONDS = {"batch 4": 4 / 60, "batch 16": 16 / 110}  # of one P100: an assumption, not a measurement


def start(ranks: int, *flags: str, **settings: str) -> subprocess.Popen[bytes]:
    command = [*local_ranks.launcher_command(ranks), sys.executable, "-m", "resnet", "train", *flags]
    return subprocess.Popen(command, env=local_ranks.environment() | settings, stderr=subprocess.DEVNULL)


def cost_of_ranks(data: Path, model: Path, ranks: int) -> None:
    job = start(ranks, f"--data_dir={data}", f"--model_dir={model}", *SMALL)
    seen: dict[int, tuple[float, float]] = {}
    while job.poll() is None:
        try:
            for child in psutil.Process(job.pid).children(recursive=True):
                if rank := child.environ().get("OMPI_COMM_WORLD_RANK"):
                    megabytes = max(child.memory_info().rss / 1e6, seen.get(int(rank), (0, 0))[0])
                    seen[int(rank)] = (megabytes, child.cpu_times().user)
            job.wait(0.5)
        except (psutil.Error, subprocess.TimeoutExpired):
            continue
    if job.returncode:
        sys.exit(f"the run of {ranks} ranks failed")
    others = tuple(np.median([seen[rank] for rank in range(1, ranks)], axis=0))
    for who, (megabytes, seconds) in {"rank 0": seen[0], "the others' median": others}.items():
        print(f"{ranks} ranks, {who}: {megabytes:.0f} MB, {seconds:.1f} CPU seconds")


def overlap(data: Path, work: Path) -> None:
    """The last bucket holds the stem's gradient, so it is announced when the backward pass ends."""
    timeline = work / "timeline.json"
    flags = (
        f"--data_dir={data}",
        f"--model_dir={work / 'overlap'}",
        "--resnet_size=50",
        "--batch_size=2",
        "--max_iter=2",
    )
    if start(2, *flags, HOROVOD_TIMELINE=os.fspath(timeline)).wait():
        sys.exit("the run with a timeline failed")
    events = json.loads(timeline.read_text().rstrip().rstrip(",]") + "]")
    names = {event["pid"]: event["args"].get("name", "") for event in events if event.get("name") == "process_name"}
    gradients = [event for event in events if "gradients_" in names.get(event.get("pid"), "") and "ts" in event]
    announced = {event["pid"]: event["ts"] for event in gradients if event.get("name") == "NEGOTIATE_ALLREDUCE"}
    finished = {event["pid"]: event["ts"] for event in gradients}
    end = max(announced.values())
    early = sum(moment < end for moment in finished.values())
    print(f"{early} of {len(finished)} gradient buckets were reduced before the backward pass ended;")
    print(f"the first was announced {(end - min(announced.values())) / 1e6:.2f} s before the last")


def projection() -> None:
    start_tensorflow()
    from resnet.comm import buckets

    shapes = variable_shapes(ModelSpec(class_num=11166))
    sizes = {name: int(np.prod(shapes[name])) for name in reversed(shapes) if kind_of(name) not in MOVING_STATISTICS}
    elements = [sum(sizes[name] for name in bucket) for bucket in buckets.fill(sizes)]
    print(f"ResNet-101 sends {4 * sum(elements) / 1e6:.0f} MB in {len(elements)} messages. Projected, {NODES} nodes:")
    for compression, width in (("none", 4), ("fp16", 2)):
        allreduce = sum(2 * (NODES - 1) * (LATENCY_SECONDS + width * n / NODES / BYTES_PER_SECOND) for n in elements)
        for batch, compute in ASSUMED_STEP_SECONDS.items():
            apart, hidden = compute / (compute + allreduce), compute / max(compute, compute / 3 + allreduce)
            print(f"  {batch}, compression {compression}: allreduce {allreduce * 1e3:.0f} ms;", end=" ")
            print(f"efficiency {apart:.0%} without overlap, {hidden:.0%} behind the backward pass")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        data = make_dataset(work / "data")
        for ranks in (2, 8):
            cost_of_ranks(data, work / f"{ranks}-ranks", ranks)
        overlap(data / "train", work)
    projection()


if __name__ == "__main__":
    main()
