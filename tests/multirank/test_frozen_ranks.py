"""Real ranks, of which one is stopped, stuck or merely slow."""

import sys

import numpy as np
import pytest
from PIL import Image

from resnet.config.model import ModelSpec
from tests.learners import formula_weights
from tests.support import launch_prefix, run
from tests.weights import write_checkpoint

pytestmark = pytest.mark.slow

# Runs a command after planting a fault in the n-th call of a function on one rank.
PLANTED = """
import itertools, os, pkgutil, signal, sys, time
from resnet.cli.main import main
from resnet.comm import launcher, watchdog
owner, name, rank, nth, fault, *command = sys.argv[1:]
watchdog._LEAST_BATCH_SECONDS, watchdog.LEAST_SILENCE_SECONDS = 3, 4
owner, calls = pkgutil.resolve_name(owner), itertools.count(1)
sound = getattr(owner, name)
def faulty(*arguments, **options):
    if launcher.detect().rank == int(rank) and next(calls) == int(nth):
        os.kill(os.getpid(), signal.SIGSTOP) if fault == "stop" else time.sleep(float(fault))
    return sound(*arguments, **options)
setattr(owner, name, faulty)
main(command)
"""


def planted(function, rank, nth, fault, *command, ranks=2):
    words = [*function.rsplit(".", 1), rank, nth, fault, *command]
    return run([*launch_prefix(ranks), sys.executable, "-c", PLANTED, *words], status=None, timeout=200)


@pytest.fixture
def pictures(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(12):
        path = tmp_path / "pictures" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (32, 32, 3), np.uint8)).save(path)
    return tmp_path / "pictures"


@pytest.fixture
def model(tmp_path):
    spec = ModelSpec(architecture="v1.5", depth=18, width=4, class_num=2, image_size=32)
    return write_checkpoint(tmp_path / "model", spec, formula_weights(spec))


@pytest.fixture
def predict(pictures, model):
    return ["predict", f"--model_dir={model}", "--batch_size=1", "--stall_timeout=1", pictures]


def test_predict_names_a_stopped_rank(predict):
    done = planted("resnet.predict.formats:Format.rows", 1, 2, "stop", *predict)
    assert done.returncode not in (0, 2, 75)
    assert "rank 1 on" in next(line for line in done.stderr.splitlines() if "is frozen" in line)


def test_fit_names_a_rank_that_stops_in_the_pass_for_features(pictures, model, tmp_path):
    flags = [f"--images={pictures}", f"--pretrain_ckpt={model}", f"--model_dir={tmp_path / 'run'}", "--image_size=32"]
    done = planted("resnet.evaluation.cache.filling.fill", 1, 1, "stop", "fit", *flags, "--stall_timeout=8")
    assert done.returncode not in (0, 2, 75)
    assert "rank 1 on" in next(line for line in done.stderr.splitlines() if "is frozen" in line)


def test_predict_ends_when_a_picture_never_comes(predict):
    done = planted("resnet.inference.engine.read_file", 0, 8, 1000, *predict, ranks=1)
    assert done.returncode == 1
    assert "(--stall_timeout) while predicting" in done.stderr


def test_a_build_waits_for_a_slow_rank_but_not_for_a_stopped_one(pictures, tmp_path):
    build = ["data", "build", f"--images={pictures}", "--shards=2", "--stall_timeout=1"]
    done = planted("resnet.prepare._finish", 0, 1, "stop", *build, f"--output={tmp_path / 'stopped'}")
    assert done.returncode not in (0, 2, 75)
    assert "rank 0 on" in next(line for line in done.stderr.splitlines() if "is frozen" in line)

    done = planted("resnet.prepare._finish", 0, 1, 6, *build, f"--output={tmp_path / 'slow'}")
    assert done.returncode == 0, done.stderr
