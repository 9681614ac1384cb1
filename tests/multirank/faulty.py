"""`resnet train` with faults. usage: faulty.py FAULT:RANK:STEP[,...] [train flags]

A fault strikes on that rank once that many updates are made. The trainer itself is unchanged.
"""

import dataclasses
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
        Path(loop.plan.config.model_dir, "STOP").touch()
        time.sleep(0.6)
    elif name == "drift":
        bias = loop.learner.network.variables["logits/dense/bias"]
        bias.assign(bias + 1e-6)
    elif name == "nan":
        return dataclasses.replace(batch, labels=batch.labels * float("inf"))
    return batch


def with_faults(loop, batches):
    for batch in batches:
        step = loop.learner.progress.step
        for fault in [fault for fault in OWN if fault[1] == step and fault[0] != "slow"]:
            OWN.remove(fault)
            batch = strike(fault[0], loop, batch)
        if any(name == "slow" and step >= first for name, first in OWN):
            time.sleep(0.5)
        yield batch


def assemble(*arguments, real=run.assemble):
    loop = real(*arguments)
    loop.batches = with_faults(loop, loop.batches)
    return loop


run.assemble = assemble
main(["train", *sys.argv[2:]])
