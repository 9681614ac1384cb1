"""Small training runs, as commands and in this process."""

import sys

import numpy as np

import resnet
from resnet.checkpoints import folder
from tests.support import ROOT, launch_prefix, run

SMALL = {"resnet_size": 18, "width": 4, "image_size": 32, "batch_size": 4, "log_interval": 1}


def flags(data_dir, model_dir, **settings):
    settings = {**SMALL, "data_dir": data_dir, "model_dir": model_dir, **settings}
    return [f"--{name}={value}" for name, value in settings.items()]


def train_command(arguments, ranks=2, faults=None, launcher="horovodrun", **options):
    script = [ROOT / "tests/multirank/faulty.py", faults] if faults else [ROOT / "train.py"]
    return run([*launch_prefix(ranks, launcher), sys.executable, *script, *arguments], **options)


def train_here(data_dir, model_dir, **settings):
    return resnet.train(resnet.TrainConfig(**{**SMALL, **settings}, data_dir=data_dir, model_dir=model_dir))


def assert_same_checkpoint(one, other, tolerance=0):
    one, other = folder.read_newest(one), folder.read_newest(other)
    assert (one.step, one.state["position"]) == (other.step, other.state["position"])
    assert one.tensors.keys() == other.tensors.keys()
    for name, value in one.tensors.items():
        np.testing.assert_allclose(value, other.tensors[name], rtol=tolerance, atol=tolerance, err_msg=name)
