"""Plant wrong results, and see what the self-check makes of them. On a CPU, --xla is the fast path that it checks."""

import contextlib
import dataclasses
import sys

import numpy as np
import pytest

from resnet.checkpoints import folder
from resnet.comm import self_check
from resnet.comm.devices import Gpu
from resnet.comm.world import SharedError, World
from resnet.config.execution import PLAIN, FastPaths
from tests.support import TINY_MODEL, launch_prefix, run, run_resnet

RIGHT = {"the loss": np.array([5.0, 4.0]), "the gradient of stem/kernel": np.arange(100.0)}
H100 = Gpu(0, "H100", None, 90)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """`card.fault(paths)` gives the numbers of a trial on the card, or why there are none."""

    @contextlib.contextmanager
    def start_trial(device, local_rank, trial, paths):
        card.trials += [paths] * (device == "gpu")
        yield lambda: card.fault(paths) or RIGHT if device == "gpu" else RIGHT

    def card(fault, gpu=H100, **flags):
        card.fault, card.trials = fault, []
        return self_check.sound_paths(World(), gpu, self_check.Trial(**{"precision": "bfloat16", **flags}))[0]

    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(self_check, "_start_trial", start_trial)
    monkeypatch.setattr(self_check, "_key", lambda *facts: str(hash(facts)))
    return card


@pytest.mark.parametrize(
    "broken, kept",
    [
        ("fused_attention", FastPaths(fused_attention=False)),
        ("cuda_graphs", FastPaths(cuda_graphs=False)),
        ("xla", dataclasses.replace(PLAIN, tf32=True)),
    ],
)
def test_only_the_path_that_fails_is_dropped_and_only_once_tried(card, caplog, broken, kept):
    assert card(lambda paths: getattr(paths, broken) and "it crashed") == kept
    assert "failed the self-check: it crashed; to check again, delete" in caplog.text
    caplog.clear()
    assert (card(lambda paths: None), card.trials) == (kept, [])
    assert "going without" in caplog.text


def test_the_key_of_compiled_programs_is_secret_even_if_no_verdict_can_be_kept(card, monkeypatch, tmp_path):
    def two_keys():
        return {self_check.sound_paths(World(), H100, self_check.Trial("bfloat16"))[1] for _ in range(2)}

    card(lambda paths: None)
    assert len(two_keys()) == 1
    (tmp_path / "file").touch()
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "file/cache"))
    assert len(two_keys()) == 2


def test_a_card_is_offered_only_what_suits_it_and_the_run(card):
    assert card(lambda paths: None, precision="float32") == FastPaths(fused_attention=False)
    assert card(lambda paths: None, deterministic=True) == FastPaths(fused_attention=False)
    assert card(lambda paths: None, precision="float32", xla=False) == dataclasses.replace(PLAIN, tf32=True)
    assert card(lambda paths: None, Gpu(0, "V100", None, 70)) == dataclasses.replace(PLAIN, xla=True)


@pytest.mark.parametrize(
    "name, change",
    [
        ("the loss", lambda x: x * 1.05),
        ("the loss", lambda x: x * np.nan),
        ("the gradient of stem/kernel", lambda x: x * 0.8),
        ("the gradient of stem/kernel", lambda x: x[::-1]),
        ("the gradient of stem/kernel", np.zeros_like),
    ],
)
def test_a_card_whose_plain_step_is_wrong_stops_the_job_and_is_tried_again(card, name, change):
    with pytest.raises(SharedError, match=f"fails the self-check even with plain ops: {name} differs"):
        card(lambda paths: RIGHT | {name: change(RIGHT[name])})
    assert card(lambda paths: None).xla


def test_a_card_that_is_busy_is_not_condemned(card, caplog):
    def busy(paths):
        raise self_check._Unavailable("the card's memory is full")

    assert card(busy) == FastPaths(cuda_graphs=False, fused_attention=False)
    assert "could not run (the card's memory is full)" in caplog.text
    assert card(lambda paths: None).cuda_graphs


WRONG_POOLING = """
import sys
if "resnet.training.trial" in sys.orig_argv and '"xla": true, "cuda' in sys.orig_argv[-2]:
    from resnet.training.setup import resolve
    real = resolve.resolve
    def planting(*arguments):
        import tensorflow as tf
        from resnet.model.fused import gradients
        right = gradients.max_pool
        gradients.max_pool = tf.custom_gradient(lambda x: (right(x), lambda dy: tf.zeros_like(x)))
        return real(*arguments)
    resolve.resolve = planting
"""


@pytest.mark.slow
def test_a_wrong_gradient_under_xla_makes_the_run_go_without(shapes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_POOLING)
    variables = {"PYTHONPATH": tmp_path, "RESNET_CACHE_DIR": tmp_path / "cache"}
    flags = f"--data_dir={shapes / 'train'}", f"--model_dir={tmp_path / 'run'}", *TINY_MODEL, "--max_iter=1", "--xla"
    log = run_resnet("train", *flags, env=variables).stderr
    assert "going without XLA, since the CPU failed the self-check: the gradient of stem/kernel differs" in log
    assert folder.read_newest(tmp_path / "run").state["settings"]["xla"] is False


WRONG_SUMS = """
from resnet.comm import collectives, world
ranks = world.join()
for kind in (collectives._Horovod, collectives._Mpi4py):
    def wrong(self, tensor, name, right=kind.sum):
        return right(self, tensor, name) * (1 + ranks.rank * (tensor.dtype == "float16"))
    kind.sum = wrong
    try:
        found = collectives.connect(ranks).description
    except world.SharedError as error:
        found = error
    ranks.is_root and print(found, flush=True)
world.leave()
"""


@pytest.mark.slow
def test_a_wrong_sum_gives_way_to_mpi4py_and_then_stops_the_job():
    pytest.importorskip("horovod")
    done = run([*launch_prefix(2), sys.executable, "-c", WRONG_SUMS])
    assert "Horovod failed a test (a sum of float16 gave 2 instead of 1 on rank 1" in done.stderr
    assert "averaging through mpi4py (Horovod failed its test)" in done.stdout
    assert "MPI failed a test: a sum of float16 gave 2 instead of 1 on rank 1" in done.stdout
