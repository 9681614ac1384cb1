import errno
import fcntl
import os
import socket
import threading

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.checkpoints import file, folder, lock, uncached
from resnet.config.model import ModelSpec
from tests.support import ROOT

SPEC = ModelSpec(class_num=2, class_names=("café", 'a "b"'), activation="softmax")
TENSORS = {"model/w": np.arange(6, dtype=np.float32).reshape(2, 3), "loss/pos_count": np.array([1, 2], np.int32)}


def save(model_dir, step, score=None):
    path = folder.path_for(model_dir, step)
    file.write(path, file.Checkpoint(SPEC, step, TENSORS, {folder.SCORE: score}))
    return path


def test_a_checkpoint_describes_itself_and_is_plain_safetensors(tmp_path):
    checkpoint = file.read(save(tmp_path, 7))
    assert (checkpoint.spec, checkpoint.step) == (SPEC, 7)
    np.testing.assert_equal(dict(checkpoint.tensors), TENSORS)
    np.testing.assert_equal(safetensors.numpy.load_file(folder.newest(tmp_path)), TENSORS)


@given(st.floats(0, 0.9999), st.integers(0, 7), st.booleans())
def test_any_flipped_bit_or_cut_is_noticed(tmp_path_factory, where, bit, cut):
    path = save(tmp_path_factory.mktemp("damage"), 1)
    content = bytearray(path.read_bytes())
    content[int(where * len(content))] ^= 1 << bit
    path.write_bytes(content[: int(where * len(content))] if cut else content)
    with pytest.raises(file.DamagedCheckpoint):
        file.read(path)


@pytest.mark.parametrize("version", [1, 2])
def test_each_stored_version_opens_whole_and_shows_damage(version, tmp_path):
    stored = folder.newest(ROOT / f"tests/fixtures/run-v{version}/model")
    np.testing.assert_equal(dict(file.read(stored).tensors), safetensors.numpy.load_file(stored))
    content, key = stored.read_bytes(), f'"version":"{version}"'.encode()
    versions = (content.replace(key, f'"version":"{other}"'.encode()) for other in (3 - version, 7))
    for damaged in (content[:-1] + bytes([content[-1] ^ 1]), *versions):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(file.DamagedCheckpoint):
            file.read(tmp_path / "damaged")


@pytest.mark.parametrize("disk", ["willing", "refuses direct writes", "writes short"])
@pytest.mark.parametrize("elements", [0, 70_000, uncached.BLOCK_BYTES // 2 + 5])
def test_tensors_that_span_pieces_and_blocks(tmp_path, monkeypatch, disk, elements):
    def write(descriptor, data, real=os.write):
        if disk == "refuses direct writes" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[:1_000_001] if disk == "writes short" else data)

    tensors = {**TENSORS, "model/large": np.random.default_rng(0).random(elements, np.float32)}
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        file.write(tmp_path / "saved", file.Checkpoint(SPEC, 1, tensors))
    np.testing.assert_equal(dict(file.read(tmp_path / "saved").tensors), tensors)


def test_a_refused_tensor_leaves_no_file(tmp_path):
    def refuse(name, piece):
        raise UserError(name)

    with pytest.raises(UserError, match="loss/pos_count"):
        file.write(tmp_path / "saved", file.Checkpoint(SPEC, 1, TENSORS), refuse)
    assert not list(tmp_path.iterdir())


def test_a_later_format_is_refused_not_passed_over(tmp_path, monkeypatch):
    save(tmp_path, 1)
    with monkeypatch.context() as later:
        later.setattr(file, "VERSION", 99)
        save(tmp_path, 2)
    with pytest.raises(UserError, match="version 99; upgrade"):
        folder.read_newest(tmp_path)


def test_pruning_keeps_the_newest_the_best_and_all_that_is_not_ours(tmp_path):
    for step, score in enumerate([0.1, 0.9, None, 0.5, 0.2, 0.3, None], start=1):
        save(tmp_path, step, score)
    strangers = [tmp_path / "step-00000000.safetensors", tmp_path / "best.safetensors", tmp_path / "notes.txt"]
    for path in strangers:
        path.write_text("mine")
    folder.prune(tmp_path, max_to_keep=2, keep_top_k=2)
    assert set(tmp_path.iterdir()) == {*strangers, *(folder.path_for(tmp_path, step) for step in (2, 4, 6, 7))}


def test_where_flock_does_not_reach_another_host_its_heartbeat_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    path = tmp_path / ".lock"
    path.write_text("host elsewhere, process 1\n1")
    threading.Timer(0.2, path.write_text, ["host elsewhere, process 1\n2"]).start()
    with pytest.raises(UserError, match="host elsewhere"):
        lock.FolderLock(tmp_path)
    held = lock.FolderLock(tmp_path)  # the heartbeat has stopped
    assert socket.gethostname() in path.read_text()
    held.release()
