"""The real MLflow and W&B clients, offline."""

import logging
import sys
from types import SimpleNamespace

import pytest

from resnet.training.reporting import profiling, trackers
from resnet.training.reporting.trackers import Trackers


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (variables | {"HOME": str(tmp_path), "MY_TOKEN": "hunter2hunter2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 180)
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)


def run_twice(name, folder):
    for step, rate in ((1, 0.1), (2, 0.2)):
        tracker = Trackers([name], folder, {"lr": rate})
        tracker.log(step, {"val/mAP": step / 4, "note": "no number"})
        tracker.close()
    assert not [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


@pytest.mark.slow
def test_mlflow_continues_one_run_wherever_the_folder_is(tmp_path, caplog):
    folder = tmp_path / "artifacts/50%25 #1?/run"
    folder.mkdir(parents=True)
    (folder / "mlflow-run-id").write_text("0123456789abcdef" * 2)  # of a run that MLflow no longer has
    run_twice("mlflow", folder)
    assert not caplog.text
    [metric] = folder.glob("mlruns/*/*/metrics/val/mAP")
    assert [line.split()[1:3] for line in metric.read_text().splitlines()] == [["0.25", "1"], ["0.5", "2"]]
    run = metric.parents[2]
    assert ((run / "params/lr").read_text(), (run / "tags/resumed.lr").read_text()) == ("0.1", "0.2")


@pytest.mark.slow
def test_wandb_continues_one_run(tmp_path, caplog):
    run_twice("wandb", tmp_path)
    assert not caplog.text
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(tmp_path / 'wandb-run-id').read_text().strip()}.wandb"}
    stored = b"".join(file.read_bytes() for file in files)
    assert all(text in stored for text in (b"val/mAP", b"0.25", b"0.5"))


@pytest.mark.slow
def test_a_failing_client_is_one_warning_without_secrets(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nosuch://me:swordfish@nowhere/hunter2hunter2")
    tracker = Trackers(["mlflow"], tmp_path, {})
    tracker.log(1, {"loss": 1.0})
    tracker.close()
    assert caplog.text.count("mlflow is missing metrics") == 1
    assert "nosuch://***@nowhere/***" in caplog.text


def test_a_hanging_client_blocks_nothing(tmp_path, caplog, monkeypatch):
    (tmp_path / "hang.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setattr(trackers, "_CLIENT", tmp_path / "hang.py")
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.1)
    tracker = Trackers(["json"], tmp_path, {})
    for step in range(30_000):
        tracker.log(step, {"loss": 1.0})
    tracker.close()
    assert "does not keep up" in caplog.text


def test_a_missing_extra_names_its_install_command(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    Trackers(["wandb"], tmp_path, {}).close()
    assert "pip install '.[wandb]'" in caplog.text


def test_system_use_keeps_what_a_gpu_does_report(monkeypatch):
    def unsupported(gpu):
        raise LookupError

    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUtilizationRates=unsupported,
        nvmlDeviceGetMemoryInfo=lambda gpu: SimpleNamespace(used=2**31),
        nvmlDeviceGetPowerUsage=lambda gpu: 250_000,
    )
    assert 0 < profiling.system_use()["system/host_memory_percent"] < 100
    monkeypatch.setattr(profiling, "_started_nvml", lambda: nvml)
    values = profiling.system_use()
    assert {k: v for k, v in values.items() if "gpu" in k} == {"system/gpu0_memory_gib": 2, "system/gpu0_watts": 250}
