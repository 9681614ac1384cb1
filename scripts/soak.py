"""Kill a two-rank run again and again, and check that it ends bit-identical to an undisturbed one.

usage: python scripts/soak.py [--kills=20] [--seed=0] [--folder=DIR]
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from resnet.checkpoints import folder
from resnet.comm import local_ranks
from resnet.prepare.synthetic import make_dataset

STEPS_PER_KILL = 8
JOB_END_SECONDS = 30
FLAGS = (
    *("--resnet_size=18", "--width=16", "--image_size=32", "--batch_size=4", "--ema_decay=0.9"),
    *("--snapshot=2", "--max_to_keep=3", "--test_interval=7", "--log_interval=1"),
)


def start(data: Path, model: Path, steps: int) -> subprocess.Popen[bytes]:
    own = (f"--data_dir={data}", f"--model_dir={model}", f"--max_iter={steps}")
    command = [*local_ranks.launcher_command(2), sys.executable, "-m", "resnet", "train", *own, *FLAGS]
    with model.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(
            command, env=local_ranks.environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )


def finish(data: Path, model: Path, steps: int) -> None:
    if start(data, model, steps).wait():
        sys.exit(f"training failed; see {model.with_suffix('.log')}")


def wait_until(condition: Callable[[], object], job: subprocess.Popen[bytes]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"the job ended with status {job.returncode} before it was killed")
        time.sleep(0.001)


def kill_once(data: Path, model: Path, steps: int, during_save: bool, chance: random.Random) -> bool:
    """Returns whether the kill left a half-written checkpoint."""
    before = folder.newest(model)
    job = start(data, model, steps)
    wait_until(lambda: folder.newest(model) != before, job)
    ranks = [
        child for child in psutil.Process(job.pid).children(recursive=True) if child.cmdline()[1:3] == ["-m", "resnet"]
    ]
    if during_save:
        wait_until(lambda: any(model.glob(".step-*")), job)
    else:
        time.sleep(chance.uniform(0, 0.15))
    for victim in ranks if during_save else [chance.choice(ranks)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    if job.wait(JOB_END_SECONDS) == 0:
        sys.exit("the job reported success although a rank was killed")
    psutil.wait_procs(ranks, JOB_END_SECONDS)
    return any(model.glob(".step-*"))


def outcome(model: Path) -> tuple[object, ...]:
    checkpoint = folder.read_newest(model)
    assert checkpoint is not None
    lines = map(json.loads, (model / "metrics.jsonl").read_text().splitlines())
    history = [(line["step"], line.get("loss"), line.get("val/mAP")) for line in lines]
    return checkpoint.step, {name: tensor.tobytes() for name, tensor in checkpoint.tensors.items()}, history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder; default: a new temporary one")
    options = parser.parse_args()
    work = options.folder or Path(tempfile.mkdtemp(prefix="soak-"))
    data, steps = make_dataset(work / "data", train=44, val=9), STEPS_PER_KILL * options.kills + 20
    chance = random.Random(options.seed)

    cut_saves = 0
    for number in range(options.kills):
        cut_saves += kill_once(data, work / "killed", steps, number % 2 == 0, chance)
        print(f"kill {number + 1}: the newest checkpoint is {folder.newest(work / 'killed')}", flush=True)
    finish(data, work / "killed", steps)
    finish(data, work / "calm", steps)
    if outcome(work / "killed") != outcome(work / "calm"):
        sys.exit(f"the runs differ; they are in {work}")
    print(f"bit-identical after {options.kills} kills in {steps} steps; {cut_saves} cut a save short")


if __name__ == "__main__":
    main()
