"""`resnet train` with faults. usage: faulty.py FAULT:RANK:STEP[,...] [train flags]

A fault strikes on that rank as it takes the batch that follows that many steps. The trainer itself is unchanged.
"""

import dataclasses
import itertools
import os
import signal
import sys
import time
from pathlib import Path

from resnet.cli.main import main
from resnet.comm import launcher
from resnet.training import run

FAULTS = [entry.split(":") for entry in sys.argv[1].split(",")]
OWN = [(name, int(step)) for name, rank, step in FAULTS if int(rank) == launcher.detect().rank]


def strike(name, loop, batch):
    if name.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, name))
        time.sleep(0.3)
    elif name == "raise":
        raise RuntimeError("a planted fault")
    elif name == "hang":
        time.sleep(600)
    elif name == "stopfile":
        Path(loop.trainer.run.settings.model_dir, "STOP").touch()
        time.sleep(0.6)
    elif name == "drift":
        bias = loop.trainer.network.variables["logits/dense/bias"]
        bias.assign(bias + 1e-6)
    elif name == "nan":
        return dataclasses.replace(batch, labels=batch.labels * float("inf"))
    return batch


def with_faults(loop, batches):
    for step, batch in zip(itertools.count(loop.state.step), batches):
        for fault in [fault for fault in OWN if fault[1] == step and fault[0] != "slow"]:
            OWN.remove(fault)
            batch = strike(fault[0], loop, batch)
        if any(name == "slow" and step >= first for name, first in OWN):
            time.sleep(0.5)
        yield batch


def start_device(*arguments, real=run._start_device):
    runtime = real(*arguments)
    from resnet.training.loop import Loop  # only now may TensorFlow be imported

    def run_with_faults(loop, real=Loop.run):
        loop.loader = with_faults(loop, loop.loader)
        return real(loop)

    Loop.run = run_with_faults
    return runtime


run._start_device = start_device
main(["train", *sys.argv[2:]])
