"""Disturb a two-rank run again and again, and check that it ends bit-identical to an undisturbed one.

usage: python scripts/soak.py [--kills=20 | --faults=N] [--seed=0] [--folder=DIR]

--kills kills ranks on this machine. --faults runs the job script on two separate hosts, and powers one off, cuts its
link, kills ranks and fails the storage. That needs root, a clone, and what tests/cluster needs.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from resnet.checkpoints import folder
from resnet.comm import launcher
from resnet.errors import EXIT_RESUMABLE
from resnet.prepare.synthetic import make_dataset

STEPS_PER_KILL = 8
JOB_END_SECONDS = 30
FLAGS = (
    *("--resnet_size=18", "--width=16", "--image_size=32", "--batch_size=4", "--ema_decay=0.9"),
    *("--snapshot=2", "--max_to_keep=3", "--test_interval=7", "--log_interval=1"),
)
JOB_FLAGS = (
    *("--resnet_size=18", "--width=4", "--image_size=32", "--batch_size=2", "--ema_decay=0.9"),
    *("--snapshot=3", "--max_to_keep=3", "--test_interval=100", "--log_interval=1", "--stall_timeout=2"),
)


def start(data: Path, model: Path, steps: int) -> subprocess.Popen[bytes]:
    own = (f"--data_dir={data}", f"--model_dir={model}", f"--max_iter={steps}")
    command = [*launcher.local_command(2), sys.executable, "-m", "resnet", "train", *own, *FLAGS]
    with model.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(
            command, env=launcher.local_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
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


def outcome(model: Path) -> tuple[int, object, object]:
    checkpoint = folder.read_newest(model)
    assert checkpoint is not None
    lines = map(json.loads, (model / "metrics.jsonl").read_text().splitlines())
    history = [(line["step"], line.get("loss"), line.get("val/mAP")) for line in lines]
    return checkpoint.step, {name: tensor.tobytes() for name, tensor in checkpoint.tensors.items()}, history


def soak_with_kills(data: Path, work: Path, kills: int, chance: random.Random) -> str:
    steps, cut_saves = STEPS_PER_KILL * kills + 20, 0
    for number in range(kills):
        cut_saves += kill_once(data, work / "killed", steps, number % 2 == 0, chance)
        print(f"kill {number + 1}: the newest checkpoint is {folder.newest(work / 'killed')}", flush=True)
    finish(data, work / "killed", steps)
    finish(data, work / "calm", steps)
    compare(work / "killed", work / "calm")
    return f"{kills} kills in {steps} steps; {cut_saves} cut a save short"


def soak_with_faults(data: Path, work: Path, count: int, chance: random.Random) -> str:
    """One job takes all the faults. It has no last step until they are over, so it cannot finish too early."""
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from tests.cluster.hosts import separate_hosts
    from tests.cluster.job_faults import FAULTS, Job

    faults = [fault for _ in range(0, count, len(FAULTS)) for fault in chance.sample(FAULTS, len(FAULTS))][:count]
    flags = [f"--data_dir={data}", *JOB_FLAGS]
    with separate_hosts(2) as hosts:
        job, calm = Job(hosts, work, "disturbed"), Job(hosts, work, "calm")
        job.start([*flags, "--max_iter=-1"])
        job.wait_for_progress()
        for number, fault in enumerate(faults, 1):
            began = time.monotonic()
            time.sleep(chance.uniform(0, 0.15))
            fault(job, chance)
            job.wait_for_progress()
            seconds = time.monotonic() - began
            print(f"fault {number}: {fault.__name__}, {seconds:.0f} s, {folder.newest(job.model)}", flush=True)
        (job.model / "STOP").touch()
        job.wait(EXIT_RESUMABLE)
        steps = outcome(job.model)[0] + 5
        for run in (job, calm):
            run.start([*flags, f"--max_iter={steps}", "--stall_timeout=600"])
            run.wait(0)
    if calm.count("resnet job: crashed"):
        sys.exit(f"the undisturbed run crashed; see {calm.model.parent}")
    compare(job.model, calm.model)
    kinds = ", ".join(f"{times} {name}" for name, times in sorted(Counter(f.__name__ for f in faults).items()))
    return f"{count} faults ({kinds}) and {job.count('resnet job: crashed')} retries in {steps} steps"


def compare(disturbed: Path, calm: Path) -> None:
    if outcome(disturbed) != outcome(calm):
        sys.exit(f"the runs in {disturbed} and {calm} differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--faults", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder; default: a new temporary one")
    options = parser.parse_args()
    work = (options.folder or Path(tempfile.mkdtemp(prefix="soak-"))).absolute()
    data, chance = make_dataset(work / "data", train=44, val=9), random.Random(options.seed)
    soak = soak_with_faults if options.faults else soak_with_kills
    print(f"bit-identical after {soak(data, work, options.faults or options.kills, chance)}")


if __name__ == "__main__":
    main()
