"""The trainer under a bare launcher on separate hosts: storage errors, Ctrl-C, and signals in start-up."""

import contextlib
import errno
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from resnet.checkpoints import folder
from resnet.records import framing
from tests.cluster.hosts import separate_hosts
from tests.cluster.rig import running, wait_for
from tests.runs import flags, train_here
from tests.storage_faults import StorageFaults
from tests.support import BIN, ROOT, environment, read_metrics, run

pytestmark = [pytest.mark.slow, pytest.mark.cluster]
TRAIN = [sys.executable, ROOT / "train.py"]
MPIEXEC = [BIN / "mpiexec", "-np", 2, "-H", "h1,h2", "--map-by", "node", "-x", "RESNET_CACHE_DIR"]
HOROVODRUN = [BIN / "horovodrun", "-np", 2, "-H", "h1:1,h2:1", "--network-interface", "eth0", "--disable-cache"]


@pytest.fixture
def hosts():
    with separate_hosts(2) as hosts:
        yield hosts


@contextlib.contextmanager
def started(command, log, **variables):
    with log.open("w") as output, running(command, env=environment(**variables), stdout=output, stderr=output) as job:
        yield job


def rank_on(hosts, host):
    found = (pid for pid, words in hosts.processes(host).items() if words[:2] == list(map(str, TRAIN)))
    return next(map(psutil.Process, found), None)


def last_step(model_dir):
    with contextlib.suppress(OSError, ValueError, IndexError):  # not there yet, or in the middle of a line
        return read_metrics(model_dir)[-1]["step"]
    return 0


class Terminal:
    """An interactive shell on h1, as a user has it."""

    def __init__(self, hosts):
        self._keyboard, device = pty.openpty()
        self.screen = ""
        shell = [*hosts.on("h1"), "setsid", "--ctty", "--wait", "bash", "--norc", "+o", "history", "-i"]
        self._shell = subprocess.Popen(shell, env=environment(TERM="dumb"), stdin=device, stdout=device, stderr=device)
        os.close(device)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with contextlib.suppress(OSError):
            while text := os.read(self._keyboard, 4096):
                self.screen += text.decode(errors="replace")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def wait_for(self, condition):
        return wait_for(condition, lambda: self.screen, 60)

    def close(self):
        os.close(self._keyboard)
        self._shell.kill()
        self._shell.wait()


def test_storage_errors_pass_and_ctrl_c_saves_the_step(hosts, shapes, tmp_path):
    faults, model_dir = StorageFaults(tmp_path / "faults"), tmp_path / "run"
    arguments = flags(shapes / "train", model_dir, max_iter=10**6, snapshot=10**6)
    command = [*HOROVODRUN, "env", f"LD_PRELOAD={faults.environment['LD_PRELOAD']}", *TRAIN, *arguments]
    with contextlib.closing(Terminal(hosts)) as terminal:
        terminal.type(shlex.join(map(str, command)) + "\n")
        terminal.wait_for(lambda: last_step(model_dir))
        armed = [
            faults.arm("write", "*/metrics.jsonl", errno.ESTALE),
            faults.arm("read", "*.tfrecords", errno.EIO, 3),
            faults.arm("fsync", "*/.step-*", errno.EIO),
        ]
        terminal.wait_for(lambda: [fault.hits for fault in armed] == [1, 3, 0])
        reached = terminal.wait_for(lambda: last_step(model_dir))
        terminal.type("\x03")
        told = terminal.wait_for(lambda: re.search(r"step (\d+) is saved in", terminal.screen))
        terminal.wait_for(
            lambda: not any("prte" in words[0] for host in hosts.names for words in hosts.processes(host).values())
        )
    saved = folder.read_newest(model_dir)
    assert saved.step == int(told[1]) >= reached
    assert (armed[2].hits, saved.state["bad_records"]) == (1, [])
    assert [line["step"] for line in read_metrics(model_dir)] == list(range(1, saved.step + 1))
    assert rank_on(hosts, "h1") is rank_on(hosts, "h2") is None


def test_with_a_frozen_rank_the_launcher_is_not_paused_and_the_loss_is_told(hosts, shapes, tmp_path):
    log, model_dir = tmp_path / "log", tmp_path / "run"
    arguments = flags(shapes / "train", model_dir, max_iter=10**6, snapshot=10**6)
    with started([*hosts.on("h1"), *MPIEXEC, *TRAIN, *arguments], log) as job:
        wait_for(lambda: last_step(model_dir) > 1, log.read_text, 60)
        rank_on(hosts, "h2").suspend()
        rank_on(hosts, "h1").parent().send_signal(signal.SIGINT)
        assert job.wait(60) != 0
    assert "paused" not in log.read_text()
    assert re.search(r"too soon to save; steps 1 to \d+ are lost", log.read_text())


@pytest.fixture(scope="module")
def millions(tmp_path_factory):
    """Two shards of 8 million empty records each."""
    data_dir = tmp_path_factory.mktemp("millions")
    (data_dir / "0.tfrecords").write_bytes(framing.frame(b"") * 8_000_000)
    (data_dir / "1.tfrecords").symlink_to("0.tfrecords")
    yield data_dir
    (data_dir / "0.tfrecords").unlink()


def is_indexing(rank, data_dir):
    """Not just any shard: this process may still have those of earlier tests open."""
    return rank is not None and str((data_dir / "0.tfrecords").resolve()) in [file.path for file in rank.open_files()]


@pytest.mark.parametrize("launcher", [[], MPIEXEC], ids=["one rank", "two hosts"])
def test_sigterm_to_one_rank_ends_the_indexing_on_all(hosts, millions, tmp_path, launcher):
    log, cache = tmp_path / "log", tmp_path / "cache"
    command = [*hosts.on("h1"), *launcher, *TRAIN, *flags(millions, tmp_path / "run")]
    with started(command, log, RESNET_CACHE_DIR=cache) as job:
        host = "h2" if launcher else "h1"
        wait_for(lambda: is_indexing(rank_on(hosts, host), millions), log.read_text, 60)
        rank_on(hosts, host).terminate()
        assert job.wait(60) == 75, log.read_text()
    assert "Stopping before the first step" in log.read_text()
    assert not cache.exists()  # the index was never finished


def test_the_python_api_returns_from_interrupted_indexing(millions, tmp_path):
    def interrupt():
        wait_for(lambda: is_indexing(psutil.Process(), millions))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt).start()
    result = train_here(millions, tmp_path)
    assert (result.step, result.stopped_by, result.checkpoint) == (0, "signal", None)
    wait_for(lambda: "start-up" not in [thread.name for thread in threading.enumerate()], seconds=5)


@pytest.mark.parametrize(
    ("stall_timeout", "status", "said"), [(4, 1, "for 4 s (--stall_timeout)"), (0, 75, "on a signal")]
)
def test_ranks_that_spin_in_the_start_of_mpi_end_and_name_the_cure(
    hosts, shapes, tmp_path, stall_timeout, status, said
):
    for host in hosts.names:
        hosts.do("docker0", host)
    log, arguments = tmp_path / "log", flags(shapes, tmp_path / "run", stall_timeout=stall_timeout)
    with started([*hosts.on("h1"), *MPIEXEC, *TRAIN, *arguments], log) as job:
        if not stall_timeout:
            rank = wait_for(lambda: rank_on(hosts, "h2"), log.read_text, 60)
            wait_for(lambda: any("libmpi" in mapped.path for mapped in rank.memory_maps()), log.read_text, 60)
            rank.terminate()
        assert job.wait(60) == status, log.read_text()
    for words in (said, "docker0 172.17.0.1", "OMPI_MCA_btl_tcp_if_include"):
        assert words in log.read_text()


def test_doctor_too_gives_up_on_the_start_of_mpi(hosts):
    for host in hosts.names:
        hosts.do("docker0", host)
    done = run(
        [*hosts.on("h1"), *MPIEXEC, sys.executable, "-m", "resnet", "doctor", "--stall_timeout=3"], 1, timeout=60
    )
    assert "has been in MPI's start-up for 3 s" in done.stderr
    assert "docker0 172.17.0.1" in done.stderr


def test_horovodrun_fails_when_it_loses_a_host(hosts, shapes, tmp_path):
    log, model_dir = tmp_path / "log", tmp_path / "run"
    with started([*hosts.on("h1"), *HOROVODRUN, *TRAIN, *flags(shapes, model_dir, max_iter=10**6)], log) as job:
        wait_for(lambda: last_step(model_dir), log.read_text, 120)
        rank_on(hosts, "h2").parent().kill()  # Open MPI's daemon, whose loss the launcher mostly notices before ssh's
        assert job.wait(60) != 0, log.read_text()
