"""The parent of horovodrun's launcher, with a shell in the launcher's place."""

import signal
import subprocess
import sys

import pytest

from tests.support import run

WATCH = [sys.executable, "-m", "resnet.launch.horovodrun"]
LOST = "PRTE has lost communication with a remote daemon."


@pytest.mark.parametrize(("said", "own", "status"), [("done", 0, 0), ("stopped", 75, 75), (LOST, 0, 1), (LOST, 9, 9)])
def test_the_status_is_the_launchers_unless_that_hides_a_lost_host(said, own, status):
    assert run([*WATCH, f"sh -c 'echo {said} >&2; exit {own}'"], status).stderr == f"{said}\n"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 128 + signal.SIGUSR1), (signal.SIGKILL, -9)])
def test_signals_reach_the_launcher(number, status):
    command = ["env", "--default-signal", *WATCH, "sh -c 'echo up >&2; exec sleep 99'"]  # other tests ignore signals
    with subprocess.Popen(command, stdout=-1, stderr=-1) as job:
        job.stderr.readline()
        job.send_signal(number)
        job.communicate(timeout=60)  # the launcher holds standard output open while it lives
    assert job.returncode == status
