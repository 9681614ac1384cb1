"""The number of ranks, and what averages among them, must not change what is learnt."""

import json

import numpy as np
import pytest

from resnet import UserError
from resnet.checkpoints import file
from resnet.config.model import ModelSpec
from resnet.model.kernels import library
from resnet.model.variables import initial_weights
from tests.runs import assert_same_checkpoint, flags, train_command, train_here
from tests.support import read_metrics, run_resnet, shared_data

pytestmark = pytest.mark.slow
SETTINGS = {"sync_bn": True, "image_size": 48, "lr": 0.001, "warmup": 0, "max_iter": 7, "neg_select": 0.5}
SETTINGS |= {"loss": "mlimages", "view": "crop", "rotate": True, "color_jitter": True}  # most for ranks to agree on


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """The start is clear of ReLU's corner, where one rounding changes a small network's gradient by percents."""
    spec = ModelSpec(depth=18, width=4, class_num=8)
    weights = {
        file.MODEL + name: value + 5 * (name.startswith("stages") and name.endswith("/beta"))
        for name, value in initial_weights(spec, 0).items()
    }
    start = tmp_path_factory.mktemp("start") / "start.safetensors"
    file.write(start, file.Checkpoint(spec, 0, weights))
    return SETTINGS | {"pretrain_ckpt": start}


@pytest.fixture(scope="module")
def one_rank(shapes, settings, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("one_rank")
    train_here(shapes, model_dir, **settings, batch_size=8)
    return model_dir


def assert_same_run(one, other):
    for key in ("loss", "val/loss", "val/images"):
        expected = {line["step"]: line[key] for line in read_metrics(other, key)}
        found = {line["step"]: line[key] for line in read_metrics(one, key)}
        assert {step: found[step] for step in expected} == pytest.approx(expected, rel=1e-3)
    assert_same_checkpoint(one, other, tolerance=5e-3)


def test_two_ranks_of_four_then_one_of_eight_equal_one_of_eight(shapes, settings, one_rank, tmp_path):
    train_command(flags(shapes, tmp_path, **settings | {"max_iter": 4}))
    with pytest.raises(UserError, match="from 8 to 4; add --global_batch_size=8"):
        train_here(shapes, tmp_path, **settings)
    train_here(shapes, tmp_path, **settings, global_batch_size=8, batch_size=8)
    assert [line["world_size"] for line in read_metrics(tmp_path)] == [2] * 4 + [1] * 3
    assert_same_run(tmp_path, one_rank)


def test_without_horovod_mpi4py_averages(shapes, settings, one_rank, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['horovod'] = None\n")
    done = run_resnet("train", *flags(shapes, tmp_path / "run", **settings), ranks=2, env={"PYTHONPATH": tmp_path})
    assert "averaging through mpi4py (Horovod is not installed)" in done.stderr
    assert_same_run(tmp_path / "run", one_rank)


def test_accumulation_under_xla_with_compression_equals_plain_training(shapes, settings, tmp_path):
    """The GPU's split, on a CPU. Each pass normalises the same four samples in both runs."""
    settings = settings | {"sync_bn": False, "global_batch_size": 16, "max_iter": 2}
    timeline = tmp_path / "timeline.json"
    arguments = flags(shapes, tmp_path / "two", **settings, xla=True, compression="fp16")
    train_command(arguments, env={"HOROVOD_TIMELINE": timeline})
    train_here(shapes, tmp_path / "one", **settings)
    assert_same_run(tmp_path / "two", tmp_path / "one")
    events = json.loads(timeline.read_text().rstrip().rstrip(",]") + "]")
    # Two sums of known values. Then two steps of two passes, with the statistics, the head and two other buckets.
    assert sum(event.get("name") == "ALLREDUCE" for event in events) == 2 + 2 * 4


ORIGINAL_FLAGS = """--image_size=224 --class_num=11166 --resnet_size=101 --mask_thres=0.7 --neg_select=0.1
    --batch_size=4 --with_bbox=FALSE --batch_norm_decay=0.997 --batch_norm_epsilon=1e-5 --lr=0.08 --lr_decay_step=110000
    --lr_decay_factor=0.1 --weight_decay=0.0001 --max_iter=440000 --snapshot=4400 --warmup=35200 --lr_warmup=0.01
    --lr_warmup_decay_step=4400 --lr_warmup_decay_factor=1.297 --log_interval=100 --data_format=NCHW"""


def test_the_original_flag_line_trains_on_the_original_records(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split).symlink_to(shared_data("foreign-tfrecords/ml-images"))
    own = [f"--data_dir={tmp_path}", f"--model_dir={tmp_path / 'model'}", "--max_iter=2", "--keep_copies"]
    log = train_command([*ORIGINAL_FLAGS.split(), *own]).stderr
    assert "runs as NHWC" in log
    [line] = read_metrics(tmp_path / "model")
    assert (line["step"], line["lr"], line["world_size"]) == (2, 0.01, 2)
    assert np.isfinite(line["loss"])
    assert read_metrics(tmp_path / "model", "val/mAP")[0]["val/images"] == 4


def test_doctor_under_a_launcher():
    report = run_resnet("doctor", ranks=2, launcher="horovodrun").stdout
    for finding in ("MPI_THREAD_MULTIPLE", "2 on 1 host", "rank 1 on", "correct, averaging through Horovod"):
        assert finding in report
    assert f"on 2 rank(s), {library.describe(library.load())}" in report


def test_a_split_world_is_refused_before_anything_is_written(shapes, tmp_path):
    as_under_srun = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}
    done = run_resnet("train", *flags(shapes, tmp_path / "model"), env=as_under_srun, status=2)
    assert "srun started 2 ranks, but Open MPI sees a world of 1; use srun --mpi=pmix" in done.stderr
    done = run_resnet("train", *flags(shapes, tmp_path / "model"), env={"ALPS_APP_PE": 0}, status=2)
    assert "aprun started several ranks" in done.stderr
    assert not (tmp_path / "model").exists()


def test_bench_times_each_part(shapes, tmp_path):
    done = run_resnet(
        "bench", *flags(shapes, tmp_path / "model"), "--steps=2", f"--json={tmp_path / 'f.json'}", ranks=2
    )
    figures = json.loads((tmp_path / "f.json").read_text())
    assert figures["seconds"].keys() == {"input", "compute", "allreduce", "compute_with_allreduce"}
    assert (figures["world_size"], figures["global_batch"]) == (2, 8)
    assert (figures["batch_size_for_90_percent"] > 4) == (figures["scaling_efficiency"] < 0.9)
    assert f"--batch_size={figures['batch_size_for_90_percent']}" in done.stdout
    assert f"limited by {figures['limited_by']}" in done.stdout
    assert not (tmp_path / "model").exists()


def test_a_bench_that_outlasts_the_stall_timeout_is_no_stall(shapes, tmp_path):
    """Timing the input alone takes two seconds, and tracing longer."""
    done = run_resnet("bench", *flags(shapes, tmp_path / "model"), "--steps=300", "--stall_timeout=2")
    assert "limited by" in done.stdout
