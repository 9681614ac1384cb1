"""What tests share: running the real command, and finding data that is not ours to commit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TINY_MODEL = ("--resnet_size=18", "--width=8", "--image_size=32")
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# Taken before any test changes it.
STARTING_ENVIRONMENT = dict(os.environ)


def environment(**extra):
    path = f"{BIN}{os.pathsep}{STARTING_ENVIRONMENT['PATH']}"
    return {**STARTING_ENVIRONMENT, **MPI_SETTINGS, "PATH": path, **{k: str(v) for k, v in extra.items()}}


def launch_prefix(ranks, launcher="mpiexec"):
    return [] if ranks == 1 else [launcher, "-np", str(ranks)]


def run(command, status=0, env=None, cwd=None, timeout=300):
    """Run a command, and fail with its output unless it exits with `status` (None: any)."""
    done = subprocess.run(
        list(map(str, command)),
        env=environment(**(env or {})),
        cwd=cwd,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_resnet(*arguments, ranks=1, launcher="mpiexec", **options):
    return run([*launch_prefix(ranks, launcher), sys.executable, "-m", "resnet", *arguments], **options)


def read_metrics(model_dir, key="loss"):
    """The lines of metrics.jsonl that have `key`."""
    lines = map(json.loads, (Path(model_dir) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def shared_data(name):
    root = os.environ.get("RESNET_TEST_DATA")
    if not root or not (Path(root) / name).exists():
        pytest.skip(f"needs other people's data: set RESNET_TEST_DATA to a folder that holds {name}")
    return Path(root).resolve() / name
