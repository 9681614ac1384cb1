"""A step that starts before the last one's result is known, and programs that are compiled only once."""

import dataclasses
import hmac
import shutil
import sys
import zipfile

import numpy as np
import pytest

from resnet.comm import xla_settings
from resnet.comm.world import World
from resnet.training.update.compile_cache import FOLDER, CompileCache
from tests.learners import Clones, make_learner, random_batch, update, values_of
from tests.runs import assert_same_checkpoint, flags
from tests.support import run, run_resnet


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starting_ahead_changes_no_bit_even_across_a_skipped_step(xla):
    settings = {"xla": xla, "compression": "fp16", "warmup": 5, "ema_decay": 0.5, "architecture": "dinov2"}
    ahead, waiting = (make_learner(ranks=Clones(2), resnet_size=1, width=8, **settings) for _ in range(2))
    batches = [random_batch(seed) for seed in range(4)]
    batches[2] = dataclasses.replace(batches[2], images=batches[2].images * np.nan)
    assert [update(waiting, batch).applied for batch in batches] == [True, True, False, True]

    ahead.compile(batches[:1])
    started = []
    for batch in batches:
        started.append(ahead.start([batch], batch.labels.any(axis=0), after=started[-1] if started else None))
    assert [ahead.finish(each).applied for each in started[:3]] == [True, True, False]
    assert np.isnan(started[3].job.result().gradient_norm)
    assert update(ahead, batches[3]).applied
    assert ahead.state == waiting.state
    np.testing.assert_equal(values_of(ahead), values_of(waiting))


def test_only_an_archive_that_this_user_signed_is_opened(tmp_path, monkeypatch):
    def start(name, key):
        monkeypatch.setattr(xla_settings, "_scratch", tmp_path / name)
        return CompileCache(tmp_path, key, World())

    with start("first", "key").compiling_once(lambda: None):
        (tmp_path / "first/program.pb").write_text("code")
    start("again", "key")
    assert (tmp_path / "again/program.pb").read_text() == "code"
    start("stranger", "another key")
    with zipfile.ZipFile(*(tmp_path / FOLDER).iterdir(), "w") as archive:
        archive.writestr("program.pb", "other code")
    start("changed", "key")
    assert not (tmp_path / "stranger").exists()
    assert not (tmp_path / "changed").exists()

    [archive] = (tmp_path / FOLDER).iterdir()
    archive.rename(archive.with_stem(hmac.new(b"", archive.read_bytes(), "sha256").hexdigest()))
    start("keyless", "")
    assert not (tmp_path / "keyless").exists()


def test_ranks_go_on_when_the_temporary_folder_is_cleaned(tmp_path, monkeypatch):
    monkeypatch.setattr(xla_settings, "_scratch", scratch := tmp_path / "scratch")
    world = World()
    cache = CompileCache(tmp_path, "key", world)
    monkeypatch.setattr(world, "size", 2)  # so that rank 0 packs its programs for the others
    with cache.compiling_once((scratch / "small.pb").touch):
        pass
    shutil.rmtree(scratch)
    with cache.compiling_once((scratch / "large.pb").touch):
        pass
    assert zipfile.ZipFile(*(tmp_path / FOLDER).iterdir()).namelist() == ["large.pb"]


@pytest.mark.slow
def test_a_process_that_has_trained_can_still_save_a_model(tmp_path):
    """Training names its functions in its own way, and a SavedModel takes only some names."""
    program = """
from resnet.comm import runtime, world
runtime.start_for_training(world.World(), "cpu", runtime.self_check.Trial("float32"))
import tensorflow as tf
module = tf.Module()
module.double = tf.function(lambda x: 2 * x, input_signature=[tf.TensorSpec([])])
tf.saved_model.save(module, "saved")
print(float(tf.saved_model.load("saved").double(3.0)))
"""
    assert run([sys.executable, "-c", program], cwd=tmp_path).stdout == "6.0\n"


@pytest.mark.slow
def test_one_rank_compiles_once_for_all_ranks_and_every_restart(shapes, tmp_path):
    def compiled(name, steps):
        """XLA dumps only what it compiles."""
        variables = {"XLA_FLAGS": f"--xla_dump_to={tmp_path}/dumps --xla_dump_hlo_as_text --xla_dump_include_timestamp"}
        settings = {"xla": True, "max_iter": steps, "deterministic": True, "recompute_bn": 0, "compression": "fp16"}
        run_resnet("train", *flags(shapes / "train", tmp_path / name, **settings), ranks=2, env=variables)
        dumps = list(tmp_path.glob("dumps/*update_from_buckets*before_optimizations.txt"))
        return len([path.unlink() for path in dumps])

    assert [compiled("resumed", 3), compiled("resumed", 6), compiled("straight", 6)] == [1, 0, 1]
    assert_same_checkpoint(tmp_path / "resumed", tmp_path / "straight")
