"""Whole runs through TensorFlow's real GPU runtime and XLA's real GPU compiler, on a card that computes nothing."""

import json
import os
import re
import sys

import pytest

from tests.gpu import null_gpu
from tests.support import ROOT, run, run_resnet

pytestmark = pytest.mark.slow
TRANSFORMER = ("--architecture=dinov2", "--resnet_size=1", "--width=64", "--image_size=28")


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    pytest.importorskip("nvidia.cuda_nvcc", reason="run scripts/setup.sh --test")
    return null_gpu.build(tmp_path_factory.mktemp("null")) | {"PYTHONPATH": ROOT}


@pytest.fixture
def train(card, shapes, tmp_path):
    def train(*flags, seconds_per_kernel=0, status=0, **variables):
        dumps = {"XLA_FLAGS": f"{card['XLA_FLAGS']} --xla_dump_to={tmp_path}/dumps --xla_dump_hlo_as_text"}
        usual = f"--data_dir={shapes}", f"--model_dir={tmp_path}/run", "--batch_size=4", "--max_iter=2", "--loss=bce"
        command = [sys.executable, ROOT / "tests/gpu/on_null_gpu.py", seconds_per_kernel, *usual, *flags]
        done = run(command, status, env=card | dumps | variables)
        programs = {path.name: path.read_text() for path in tmp_path.glob("dumps/*gpu_after_optimizations.txt")}
        return done.stderr, list(map(json.loads, done.stdout.splitlines())), programs

    return train


def test_a_transformers_update_is_one_graph_that_starts_while_the_last_one_runs(train):
    _, steps, programs = train(*TRANSFORMER, "--precision=bfloat16", "--max_iter=10", seconds_per_kernel=1e-3)
    counts = {name: steps[8][name] - steps[2][name] for name in steps[0]}
    assert counts["launches"] == counts["graph_launches"] == pytest.approx(6, abs=1)  # one may be on its way
    assert counts["launches_while_busy"] > 0  # a host that waits for each result has none
    [step] = (text for name, text in programs.items() if "train_step" in name)
    assert re.findall(r'target="__cudnn\$(\w+)', step) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


def test_a_deterministic_resnet_trains_in_tf32_and_is_scored_without(train):
    network = "--architecture=resnext_32x4d", "--resnet_size=26", "--width=16", "--image_size=32"
    log, _, programs = train(*network, "--deterministic")
    assert "trains the backbone's float32 in TF32" in log
    [step], scoring = ([text for name, text in programs.items() if kind in name] for kind in ("train_step", "predict"))
    convolutions = [re.findall(r".*__cudnn\$conv.*", text) for text in (step, *scoring)]
    assert not any("HIGHEST" in line.upper() for line in convolutions[0])
    assert sum("feature_group_count=32" in line for line in convolutions[0]) == 3 * 8
    assert scoring
    assert all("HIGHEST" in line.upper() for lines in convolutions[1:] for line in lines)


def test_a_batch_that_cannot_fit_is_a_mistake_before_anything_compiles(train):
    log, _, programs = train("--image_size=448", "--batch_size=512", status=2)
    assert re.search(r"error: a step with --batch_size=512 needs .*; use --batch_size=\d+ --global_batch_size=512", log)
    assert not programs


def test_running_out_of_memory_all_the_same_is_one_line(train):
    flags = *TRANSFORMER, "--plugins=tests/gpu/greedy_head.py", "--head=greedy"
    log, _, _ = train(*flags, status=2, MOCK_MEGABYTES=3000)
    assert "Traceback" not in log
    assert "--batch_size=4 does not fit in memory; use --batch_size=2 --global_batch_size=4" in log


def test_a_card_that_gives_wrong_numbers_stops_the_job(card, shapes, tmp_path):
    flags = f"--data_dir={shapes}", f"--model_dir={tmp_path}", *TRANSFORMER, "--noxla", "--precision=float16"
    log = run_resnet("train", *flags, status=2, env=card).stderr
    assert "fails the self-check even with plain ops: the loss differs from the CPU's by 100.0%" in log


@pytest.mark.skipif(not os.environ.get("RESNET_TEST_PEERS_PYTHON"), reason="set RESNET_TEST_PEERS_PYTHON")
def test_the_gpu_benchmark_runs_on_a_cpu(shapes, tmp_path):
    from resnet.prepare.synthetic import draw_pictures

    draw_pictures(tmp_path, "photos", 4, 0)
    options = "--tiny", "--only", "resnet50", "dinov2", "--peers=eager", "--rounds=1", f"--photos={tmp_path / 'photos'}"
    peer = f"--torch_python={os.environ['RESNET_TEST_PEERS_PYTHON']}"
    printed = run([sys.executable, ROOT / "benchmarks/gpu.py", *options, peer], timeout=800).stdout
    assert len(re.findall(r": ok$", printed, re.MULTILINE)) == 4
    assert len(re.findall(r"\| [\d,]+ \| [\d,]+ \|  \|  \| \d+\.\d\d \(", printed)) == 5
