"""A GPU's own step trains records on two separate hosts: XLA in segments, float16 on the wire, work prepared ahead."""

import sys

import pytest

from resnet.checkpoints import folder
from resnet.prepare import BuildSettings, build
from resnet.prepare.synthetic import draw_pictures
from tests.cluster.hosts import separate_hosts
from tests.runs import assert_same_checkpoint, flags
from tests.support import BIN, ROOT, read_metrics, run

pytestmark = [pytest.mark.slow, pytest.mark.cluster]
MPIEXEC = [BIN / "mpiexec", "-np", 2, "-H", "h1,h2", "--map-by", "node"]
SETTINGS = {"xla": True, "max_iter": 40, "test_interval": 10, "snapshot": 5, "head_bias": "frequency"}


def test_it_learns_skips_stops_and_resumes_exactly(tmp_path):
    records = tmp_path / "records"
    for seed, (split, count) in enumerate({"train": 44, "val": 21}.items()):  # enough classes for a sparse head
        listing = draw_pictures(tmp_path, split, count, seed)
        build(BuildSettings(list=str(listing), images=str(tmp_path), class_num=600, output=str(records / split)))

    def train(name, faults, status=0, **settings):
        launcher = [*hosts.on("h1"), *MPIEXEC, "-x", "PYTHONPATH", "-x", "RESNET_CACHE_DIR"]
        trainer = [sys.executable, ROOT / "tests/multirank/faulty.py", faults]
        arguments = flags(records, tmp_path / name, **SETTINGS, **settings)
        return run([*launcher, *trainer, *arguments], status, env={"PYTHONPATH": ROOT}).stderr

    with separate_hosts(2) as hosts:
        log = train("calm", "nan:1:0", compression="fp16")
        train("rough", "nan:1:0,SIGUSR1:1:13", 75, compression="fp16")
        assert folder.read_newest(tmp_path / "rough").step == 12  # 13 batches, of which one was skipped
        train("rough", "none:0:0")  # it keeps its compression

    assert "2 on 2 host(s)" in log
    assert "Skipped a batch at step 0" in log
    assert_same_checkpoint(tmp_path / "calm", tmp_path / "rough")
    calm, rough = (
        [(line["step"], line["val/loss"]) for line in read_metrics(tmp_path / name, "val/loss")]
        for name in ("calm", "rough")
    )
    assert calm == rough
    assert calm[-1][1] < calm[0][1]
