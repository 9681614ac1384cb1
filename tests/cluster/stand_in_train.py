"""Takes the place of resnet/cli/train.py where a test is about the job script: real flags and MPI, no TensorFlow.

$RESNET_TEST_ACTS lists what each start does. Each rank appends what it saw to starts.jsonl in --model_dir.
"""

import errno
import json
import os
import signal
import socket
import time
from pathlib import Path

from resnet.cli import flags
from resnet.comm import outcome, world
from resnet.comm.allocation import gpu_allocation, select_gpus
from resnet.comm.launcher_pause import LauncherPause
from resnet.comm.outcome import Kind
from resnet.comm.signals import catching_signals
from resnet.comm.watchdog import WAITING, Watchdog
from resnet.config.train import TrainConfig
from resnet.errors import UserError


def main(argv):
    config = flags.parse(TrainConfig, argv, "")
    if config.check_only:
        if not Path(config.data_dir).is_dir():
            raise UserError(f"there is no {config.data_dir}")
        return 0
    ranks, folder = world.join(), Path(config.model_dir)
    signals = []
    signal.signal(signal.SIGUSR1, lambda number, _: signals.append(number))
    select_gpus(ranks.host, ranks.local_rank)
    seen = ranks.allgather(_seen(config, ranks))
    start = ranks.on_root(lambda: _record(folder / "starts.jsonl", seen))
    act, _, host = [*os.environ.get("RESNET_TEST_ACTS", "finish").split(), *["finish"] * 9][start].partition("@")
    is_chosen = ranks.host == host if host else ranks.rank == ranks.size - 1
    print(f"rank {ranks.rank} does {act}", flush=True)
    if act.startswith("save+"):
        act = act.removeprefix("save+")
        ranks.on_root(lambda: (folder / f"step-{start:08}.safetensors").touch())
    if act == "bad":
        raise world.BadNodes(f"{host} lack their GPUs", host.split(","))
    if act == "vanish":  # the launcher exits with 0, and nobody has said that training is finished
        return 0
    if act in ("pause", "pause_for_ever"):
        return _save_with_the_launcher_paused(ranks, 0.5 if act == "pause" else 400)
    if act == "stall":
        _step_until_stalled(ranks, config.stall_timeout)
    if act in ("crash", "die", "eio") and not is_chosen:
        time.sleep(60)
    if act == "crash":
        raise RuntimeError(f"planned crash {start}")
    if act == "eio":
        raise OSError(errno.EIO, "planned")
    if act == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "mistake":
        raise world.SharedError("planned")
    if act == "hang":
        time.sleep(400)
    if act not in ("wait", "idle"):
        outcome.write(Kind.FINISHED)
        return 0
    reason = _wait_for_a_stop(ranks, folder, signals, config.time_limit) if act == "wait" else "time_limit"
    if ranks.is_root:
        if act == "wait":
            (folder / f"step-{start:08}.safetensors").touch()
        (folder / "STOP").unlink(missing_ok=True)
        outcome.write(Kind.STOPPED, reason=reason)
    return 75


def _step_until_stalled(ranks, timeout):
    with Watchdog(ranks, timeout) as watchdog:
        while True:
            watchdog.enter(WAITING)
            ranks.barrier()
            time.sleep(0.1)


def _save_with_the_launcher_paused(ranks, seconds):
    with catching_signals() as caught, LauncherPause(ranks, caught, str):
        print(f"rank {ranks.rank} can pause", flush=True)
        while not any(ranks.allgather(caught.is_set())):
            time.sleep(0.05)
        time.sleep(seconds)
    if ranks.is_root:
        outcome.write(Kind.STOPPED, reason="signal")
    return 75


def _seen(config, ranks):
    return {
        "code": __file__,
        "pid": os.getpid(),
        "size": ranks.size,
        "host": socket.gethostname(),
        "settings": vars(config),
        "data": sorted(path.name for path in Path(config.data_dir).iterdir()),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "allocation": gpu_allocation(),
        "in_container": Path("/in-container").exists(),
        "shm_bytes": os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize,
        "env": {
            k: v for k, v in os.environ.items() if k.startswith(("PROBE", "OMP_NUM", "SLURM_RESTART", "RESTARTED"))
        },
    }


def _record(file, seen):
    earlier = file.read_text() if file.exists() else ""
    file.with_suffix(".new").write_text(earlier + json.dumps(seen) + "\n")
    file.with_suffix(".new").replace(file)
    return earlier.count("\n")


def _wait_for_a_stop(ranks, folder, signals, time_limit):
    end = time.monotonic() + (time_limit or 1e9)
    while True:
        due = {"stop_file": (folder / "STOP").exists(), "signal": signals, "time_limit": time.monotonic() > end}
        for reasons in ranks.allgather([reason for reason, is_due in due.items() if is_due]):
            if reasons:
                return reasons[0]
        time.sleep(0.2)
