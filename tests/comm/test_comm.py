import signal
import subprocess
import sys
import time
from subprocess import PIPE

import numpy as np
import pytest
import tensorflow as tf

from resnet.comm import buckets, launcher
from resnet.comm.runtime import gpu_index
from resnet.comm.threads import share_of_cores
from resnet.comm.watchdog import WAITING, culprits

ALL = set(range(16))


@pytest.mark.parametrize(
    ("own", "on_host", "environment", "threads"),
    [
        (ALL, [ALL] * 4, {}, 4),
        (ALL, [ALL] * 3, {}, 5),
        ({0, 1}, [{0, 1}] * 4, {}, 1),
        ({0, 1, 2}, [{0, 1, 2}, {3, 4, 5}], {}, 3),
        (ALL, [ALL] * 4, {"OMP_NUM_THREADS": "6,2"}, 6),
        ({0}, [{0}], {"OMP_NUM_THREADS": "6"}, 1),
        (ALL, [ALL], {"SLURM_CPUS_PER_TASK": "2", "OMP_NUM_THREADS": ""}, 2),
    ],
)
def test_threads(own, on_host, environment, threads):
    assert share_of_cores(own, on_host, environment) == threads


def test_a_rank_that_sees_only_its_own_gpu_takes_it():
    assert [gpu_index(3, visible) for visible in (4, 1)] == [3, 0]


def test_mpirun_is_trusted_over_the_slurm_job_around_it():
    inside = {
        "SLURM_PROCID": "0",
        "SLURM_STEP_NUM_TASKS": "1",
        "OMPI_COMM_WORLD_RANK": "1",
        "OMPI_COMM_WORLD_SIZE": "4",
    }
    assert (launcher.detect(inside).rank, launcher.detect(inside).size) == (1, 4)
    assert launcher.detect({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).name is None  # a batch script, without srun


def test_who_is_blamed_for_a_stall():
    assert list(culprits({0: "computing a step", 2: "computing a step"}, 3)) == [1]
    assert list(culprits({0: WAITING, 1: "waiting for input", 2: WAITING}, 3)) == [1]
    assert not culprits({0: "computing a step", 1: "computing a step"}, 2)


class Clones:
    """Ranks that all hold the same values, added one by one in the type that they travel in."""

    size = 256

    def sum(self, tensor, name):
        return np.add.accumulate(np.tile(tensor, (self.size, 1)))[-1]


def test_buckets_keep_order_and_shapes(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ELEMENTS", 10)
    assert buckets.fill({"a": 30, "b": 4, "c": 6, "d": 1}) == [["a"], ["b", "c"], ["d"]]
    tensors = {"a": tf.ones([5, 6]), "b": tf.constant(2.0), "c": tf.range(6.0)}
    for name, total in buckets.sum_in_buckets(Clones(), tensors, "x").items():
        np.testing.assert_array_equal(total, tensors[name] * 256, strict=True)


@pytest.mark.parametrize("norm", [1e-9, 1.0, 1e12])
def test_compression_neither_overflows_nor_underflows(norm):
    shares = tf.constant([norm, -norm * 1e-4, norm * 1e9]) / 256
    total = buckets.sum_in_buckets(Clones(), {"g": shares}, "x", buckets.scale_for_half(norm))["g"].numpy()
    assert total[:2] == pytest.approx([norm, -norm * 1e-4], rel=0.06)
    assert np.isfinite(total[2])


def test_time_spent_suspended_is_no_stall_but_a_hang_is():
    script = """
import time
from resnet.comm.watchdog import Watchdog
from resnet.comm.world import World
with Watchdog(World(), 2) as watchdog:
    print(flush=True)
    input()
    time.sleep(0.6)
    watchdog.enter("sleeping")
    time.sleep(60)
"""
    job = subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True)
    job.stdout.readline()
    job.send_signal(signal.SIGSTOP)
    time.sleep(2.5)
    job.send_signal(signal.SIGCONT)
    assert "no progress for 2 s (--stall_timeout) while sleeping" in job.communicate("\n", timeout=50)[1]
    assert job.returncode == 1
