"""Whole runs of one rank, through the Python API."""

import errno
import json
import logging
import os
import re
import resource
import shutil
import signal
import struct

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resnet
from resnet import UserError, version
from resnet.checkpoints import file, folder
from resnet.checkpoints.lock import FolderLock
from resnet.comm.runtime import Runtime
from resnet.comm.signals import STOP_SIGNALS, catching_signals
from resnet.config.resolved import DataFacts
from resnet.inputs.sampling import records_at
from resnet.model.network import Network
from resnet.prepare.synthetic import CLASS_NAMES, make_dataset
from resnet.records import Dataset
from resnet.training.evaluator import Evaluator
from resnet.training.setup.start import find_start
from resnet.training.trainer import Trainer
from tests.runs import SMALL, assert_same_checkpoint, train_here
from tests.support import ROOT, read_metrics

pytestmark = pytest.mark.slow
SETTINGS = {"max_iter": 6, "snapshot": 2, "test_interval": 3, "optimizer": "adamw", "clip_grad_norm": 1, "loss": "asl"}


@pytest.fixture(autouse=True)
def _all_logs(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)
    caplog.set_level(logging.INFO, "resnet")


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("finished")
    train_here(shapes, model_dir, **SETTINGS, profile_steps="2,2", log_system=True)
    return model_dir


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def steps_saved(model_dir):
    return [file.read(path).step for path in folder.oldest_first(model_dir)]


def test_what_a_run_leaves(finished):
    assert steps_saved(finished) == [2, 4, 6]
    assert json.loads((finished / "settings.json").read_text())["class_num"] == 8
    code = {"after_step": 0, "version": version.VERSION, "commit": version.commit()}
    assert json.loads((finished / "versions.json").read_text()) == [code]
    lines = read_metrics(finished)
    assert {"step", "loss", "lr", "images_per_second", "world_size"} <= lines[0].keys()
    assert [(line["step"], line["val/images"]) for line in read_metrics(finished, "val/mAP")] == [(3, 21), (6, 21)]
    events = EventAccumulator(str(finished)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])
    assert folder.read_newest(finished).spec.class_names[0] == "red disc"
    assert list(finished.glob("plugins/profile/*/*.xplane.pb"))


def test_log_system_adds_the_hosts_memory_to_each_line(finished):
    total = psutil.virtual_memory().total / 2**30
    lines = read_metrics(finished)
    for line in lines:
        assert 0.1 < line["system/process_memory_gib"] < total
        assert line["system/host_memory_gib"] / total == pytest.approx(
            line["system/host_memory_percent"] / 100, abs=0.01
        )
    assert len(lines) == len(EventAccumulator(str(finished)).Reload().Scalars("system/host_memory_gib")) == 6


def test_keep_top_k_saves_each_evaluation_and_keeps_the_best_across_a_resume(shapes, tmp_path, monkeypatch):
    def scripted(*arguments, real=Evaluator.evaluate):
        scores, bad = real(*arguments)
        return {**scores, "mAP": next(script)}, bad

    script = iter([0.2, 0.9, 0.1, 0.6, 0.3, 0.7, 0.4])
    monkeypatch.setattr(Evaluator, "evaluate", scripted)
    settings = {"test_interval": 1, "snapshot": 100, "max_to_keep": 1, "keep_top_k": 2}
    train_here(shapes, tmp_path, **settings, max_iter=5)
    assert steps_saved(tmp_path) == [2, 4, 5]
    train_here(shapes, tmp_path, **settings, max_iter=7)
    assert steps_saved(tmp_path) == [2, 6, 7]
    assert not read_metrics(tmp_path, "system/host_memory_gib")


@pytest.mark.parametrize(("architecture", "depth", "blocks"), [("mlimages", 18, 8), ("v1.5", 50, 16)])
def test_zero_init_residual_starts_each_block_as_its_shortcut(tmp_path, architecture, depth, blocks):
    def start(**more):
        settings = SMALL | {"resnet_size": depth, "architecture": architecture}
        found = find_start(
            resnet.TrainConfig(**settings, model_dir=tmp_path, **more), DataFacts(44, 8), 1, Runtime(1), list
        )
        return found.run.spec, {name.removeprefix(file.MODEL): value for name, value in found.tensors.items()}

    (spec, plain), (_, zeroed) = start(), start(zero_init_residual=True)
    changed = [name for name in plain if not np.array_equal(plain[name], zeroed[name])]
    assert len(changed) == blocks
    assert not any(zeroed[name].any() for name in changed)
    # With the branches shut, what their first convolutions hold cannot matter.
    inside = {name: -value for name, value in plain.items() if re.search(r"(conv1_b2/conv2d|\.conv1)/kernel", name)}
    assert len(inside) == blocks
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    for weights, is_shut in ((zeroed, True), (plain, False)):
        one, other = (Network(spec, weights | change).infer(images)[1] for change in ({}, inside))
        assert np.array_equal(one, other) == is_shut


def test_a_finished_run_trains_no_further(shapes, finished, copied):
    assert train_here(shapes, copied, **SETTINGS).step == 6
    assert read_metrics(copied, "step") == read_metrics(finished, "step")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(shapes, finished, copied, caplog):
    newest = folder.newest(copied)
    newest.write_bytes(newest.read_bytes()[:-9] + b"\x55" * 9)
    train_here(shapes, copied, **SETTINGS)
    assert "step-00000006.safetensors is damaged" in caplog.text
    assert_same_checkpoint(copied, finished)
    assert [line["step"] for line in read_metrics(copied)] == [1, 2, 3, 4, 5, 6]
    assert read_metrics(copied, "resumed_from")[0]["resumed_from"] == 4


def test_only_damaged_checkpoints_stop_the_run(shapes, copied):
    for path in folder.oldest_first(copied):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match="all 3 checkpoints .* are damaged"):
        train_here(shapes, copied, **SETTINGS)
    assert len(folder.oldest_first(copied)) == 3


@pytest.mark.parametrize(
    ("change", "named"),
    [({"resnet_size": 34}, "--resnet_size from 18 to 34"), ({"optimizer": "mom"}, "--optimizer from adamw to mom")],
)
def test_a_changed_model_is_refused(shapes, copied, change, named):
    with pytest.raises(UserError, match=named):
        train_here(shapes, copied, **SETTINGS | change)


def test_changed_data_is_refused_and_moved_data_is_not(shapes, copied, tmp_path, caplog):
    with pytest.raises(UserError, match="the data set .44 records before, 8 other"):
        train_here(make_dataset(tmp_path / "other", train=8, val=0), copied, **SETTINGS)
    train_here(shutil.copytree(shapes, tmp_path / "moved"), copied, **SETTINGS | {"max_iter": 7}, lr=0.5)
    assert "Changed since the checkpoint: --lr from 0.001 to 0.5" in caplog.text


def test_a_live_run_and_an_unwritable_folder_are_refused(shapes, tmp_path):
    lock = FolderLock(tmp_path)
    with pytest.raises(UserError, match=f"already live .* process {os.getpid()}"):
        train_here(shapes, tmp_path)
    lock.release()
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write in"):
        train_here(shapes, tmp_path / "file" / "model")


def test_a_full_disk_leaves_earlier_checkpoints_whole(shapes, copied):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (folder.newest(copied).stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(UserError, match="earlier checkpoints are untouched; free some space"):
            train_here(shapes, copied, **SETTINGS | {"max_iter": 50, "max_to_keep": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_saved(copied) == [2, 4, 6]
    assert not list(copied.glob(".step*"))


def test_a_time_limit_stops_after_a_step_and_half_precision_resumes_exactly(shapes, tmp_path):
    settings = {"max_iter": 3, "precision": "float16", "optimizer": "lars", "image_size": 48}
    stopped = train_here(shapes / "train", tmp_path / "a", **settings, time_limit=1)
    assert stopped.stopped_by == "time_limit"
    assert train_here(shapes / "train", tmp_path / "a", **settings).stopped_by is None
    train_here(shapes / "train", tmp_path / "b", **settings)
    assert_same_checkpoint(tmp_path / "a", tmp_path / "b")
    assert 1 < read_metrics(tmp_path / "a")[-1]["loss_scale"] == read_metrics(tmp_path / "b")[-1]["loss_scale"]


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_each_signal_asks_for_a_stop(number):
    before = signal.getsignal(number)
    with catching_signals() as caught:
        os.kill(os.getpid(), number)
        assert caught.wait(10)
    assert signal.getsignal(number) == before


def test_a_diverged_run_stops_and_saves_nothing_broken(shapes, tmp_path):
    with pytest.raises(UserError, match="not finite in 3 steps in a row"):
        train_here(shapes / "train", tmp_path, lr=1e30, warmup=0, max_iter=50, snapshot=1, max_skipped_steps=3)
    for path in folder.oldest_first(tmp_path):
        assert all(np.isfinite(tensor).all() for tensor in file.read(path).tensors.values())


def test_one_infinite_number_is_never_saved(shapes, copied, monkeypatch):
    def with_infinity(learner):
        return snapshot(learner) | {"ema/last": np.append(np.ones(100_000), np.inf).astype(np.float32)}

    snapshot = Trainer.state_dict
    monkeypatch.setattr(Trainer, "state_dict", with_infinity)
    before = steps_saved(copied)
    with pytest.raises(UserError, match="ema/last is not finite at step 7, so nothing was saved"):
        train_here(shapes, copied, **SETTINGS | {"max_iter": 7})
    assert steps_saved(copied) == before


def test_bad_records_are_named_and_counted_up_to_a_limit(shapes, tmp_path, caplog):
    data = shutil.copytree(shapes / "train", tmp_path / "data")
    [shard] = data.glob("*.tfrecords")
    content, offset = bytearray(shard.read_bytes()), 0
    for _ in range(2):
        content[offset + 400] ^= 0xFF
        offset += struct.unpack_from("<Q", content, offset)[0] + 16
    shard.write_bytes(content)
    with pytest.raises(UserError, match="2 records are unreadable, more than --max_bad_records=1.*; step .* is saved"):
        train_here(data, tmp_path / "model", max_iter=23, max_bad_records=1)
    assert f"skipping {shard}, record" in caplog.text
    train_here(data, tmp_path / "model", max_iter=23, max_bad_records=2)
    assert read_metrics(tmp_path / "model")[-1]["bad_records"] == 2


def test_failing_storage_costs_no_finished_step(shapes, tmp_path, monkeypatch):
    real, broken = Dataset.read, set(records_at(np.array([13]), 44, 1234))

    def read(dataset, number):
        if number in broken or len(dataset) == 21:
            raise OSError(errno.EIO, "Input/output error")
        return real(dataset, number)

    monkeypatch.setattr(Dataset, "read", read)
    with pytest.raises(OSError, match="Input/output error at .*tfrecords, record"):
        train_here(shapes, tmp_path / "training")
    assert steps_saved(tmp_path / "training") == [3]
    broken.clear()
    with pytest.raises(OSError, match="val"):
        train_here(shapes, tmp_path / "evaluating", max_iter=2)
    assert steps_saved(tmp_path / "evaluating") == [2]


def test_another_global_batch_may_not_move_lengths_in_epochs(shapes, copied):
    with pytest.raises(UserError, match="give them in steps, as --max_iter=6 --warmup=11"):
        train_here(shapes, copied, **SETTINGS | {"max_iter": "3epochs"}, global_batch_size=8)


def test_fine_tuning_by_the_original_flags(shapes, finished, tmp_path, caplog):
    settings = {"pretrain_ckpt": finished, "restore": True, "FixBlock2": True, "loss": "softmax", "max_iter": 2}
    result = train_here(shapes, tmp_path, **settings, resnet_size=None, width=None)
    assert "The head is made anew" in caplog.text
    assert 0 <= result.scores["top1"] <= result.scores["top5"] <= 1
    before, after = folder.read_newest(finished).model_weights(), folder.read_newest(tmp_path).model_weights()
    for name in before:
        is_frozen = name.startswith(("init", "stages_0", "stages_1")) and "moving" not in name
        assert np.array_equal(before[name], after[name]) == is_frozen, name
    assert train_here(shapes, tmp_path, **settings | {"pretrain_ckpt": "gone"}).step == 2


def test_weights_that_do_not_fit_are_refused(shapes, finished, tmp_path):
    with pytest.raises(UserError, match="--resnet_size is 50 but the weights have 18, --width is 8 but"):
        train_here(shapes, tmp_path, pretrain_ckpt=finished, resnet_size=50, width=8)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_saved_in_each_format_resumes(tmp_path, version):
    """Both hold the same run."""
    fixture = ROOT / "tests/fixtures/run-v1"
    model_dir = shutil.copytree(ROOT / f"tests/fixtures/run-v{version}/model", tmp_path / "model")
    settings = json.loads((fixture / "flags.json").read_text())
    train_here(fixture / "data", model_dir, **settings | {"max_iter": 4})
    expected = json.loads((fixture / "later_losses.json").read_text())
    assert [line["loss"] for line in read_metrics(model_dir)] == pytest.approx(expected, rel=2e-3)


def test_the_python_api_trains_loads_and_predicts(shapes, finished):
    model = resnet.load_model(finished)
    [labels] = model.predict([shapes / "pictures/val/00000.jpg"], top_k=3)
    assert [label.score for label in labels] == sorted((label.score for label in labels), reverse=True)
    assert len({label.name for label in labels} & set(CLASS_NAMES)) == 3
    assert all(getattr(resnet, name) for name in resnet.__all__)


def test_a_resumed_run_keeps_its_compression_on_a_gpu(shapes, tmp_path):
    train_here(shapes, tmp_path, max_iter=1)
    state = folder.read_newest(tmp_path)
    data = DataFacts(44, 8, state.spec.class_names, fingerprint=state.state["data_fingerprint"])
    for asked, used in ((None, "none"), ("fp16", "fp16")):
        config = resnet.TrainConfig(**SMALL, model_dir=tmp_path, compression=asked)
        assert find_start(config, data, 1, Runtime(1, "GPU:0"), list).run.settings.compression == used


def test_timed_checkpoints_bound_the_loss_and_push_out_no_snapshot(shapes, tmp_path, monkeypatch):
    assert resnet.TrainConfig().snapshot_time == 15 * 60
    kept = []

    def noting(model_dir, *limits, real=folder.prune):
        real(model_dir, *limits)
        kept.append(steps_saved(model_dir))

    monkeypatch.setattr(folder, "prune", noting)
    train_here(shapes / "train", tmp_path, max_iter=8, snapshot=3, max_to_keep=2, snapshot_time="0.0001s")
    # The last step is saved before batch norm's statistics are measured, and again with them.
    assert kept == [[1], [2], [3], [3, 4], [3, 5], [3, 6], [3, 6, 7], [6, 8], [6, 8]]
