"""Each sum must start before the next segment of the backward pass. This file is also the process that shows it."""

import collections
import json
import sys
import types

import pytest

from tests.gpu import null_gpu
from tests.support import ROOT, run

SEGMENTS, STEPS = 5, 300


@pytest.mark.slow
def test_each_message_leaves_a_gpu_before_the_next_segment_is_launched(tmp_path):
    pytest.importorskip("nvidia.cuda_nvcc", reason="run scripts/setup.sh --test")
    steps = run([sys.executable, __file__], env=null_gpu.build(tmp_path) | {"PYTHONPATH": ROOT}).stdout
    # A segment is one kernel, so the first copy has one before it, the second two, and so on.
    assert json.loads(steps) == {str(sum(range(SEGMENTS + 1))): STEPS}


def count_steps_by_kernels_before_their_copies():
    from resnet.comm.runtime import start_tensorflow
    from resnet.config.execution import FastPaths

    start_tensorflow(paths=FastPaths())
    import tensorflow as tf

    from resnet.comm.collectives import _on_host
    from resnet.config.resolved import DataFacts
    from resnet.config.train import TrainConfig
    from resnet.model.packing import Packing
    from resnet.training.setup.resolve import resolve
    from resnet.training.update.allreduce import Allreduce

    shapes = {str(number): (1 << 20,) for number in range(SEGMENTS - 1)}
    exchange = Allreduce(resolve(TrainConfig(), DataFacts(1, 2), 2), Packing(shapes), list(shapes), None, {}, 2)
    segment = tf.function(lambda x: x * x, jit_compile=True, autograph=False)

    def sum_on_host(tensor, name):
        copy = _on_host(tensor)
        with tf.device("CPU"):
            return tf.reduce_sum(copy)

    @tf.function(autograph=False)
    def step(x):
        ranks = types.SimpleNamespace(sum=sum_on_host, overlaps=True)
        return exchange.sum((x := segment(x) for _ in range(SEGMENTS)), None, ranks)

    counters, found, values = null_gpu.counters(), collections.Counter(), tf.ones([64])
    step(values)
    for _ in range(STEPS):
        counters.kernels = counters.kernels_before_reads = 0
        step(values)
        found[int(counters.kernels_before_reads)] += 1
    return found


if __name__ == "__main__":
    print(json.dumps(count_steps_by_kernels_before_their_copies()))
