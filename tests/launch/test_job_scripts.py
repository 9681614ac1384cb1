"""The shell library without a scheduler: real mpirun, signals and modules around the stand-in trainer."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.rig import AWKWARD, TOOLS, Clone, need, running, wait_for

pytestmark = pytest.mark.slow
SCRIPT = "scripts/runit_train_mpirun.sh"


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def in_background(clone, *command):
    command = ["env", "--default-signal=INT", *command]  # bash cannot trap what its caller ignores
    return running(command, cwd=clone.root, env=clone.env, stdout=subprocess.DEVNULL, start_new_session=True)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ctrl_c_saves_and_the_same_command_resumes(clone):
    (clone.root / "hosts").write_bytes(b"# two ranks\r\nlocalhost slots=1\r\nlocalhost\r\n")
    clone.set(HOSTFILE="hosts", RESNET_TEST_ACTS="wait crash finish")
    with in_background(clone, clone.root / SCRIPT) as script:
        clone.wait_for_starts(1)
        os.killpg(script.pid, signal.SIGINT)
        assert script.wait(300) == 75, clone.log()
    assert sorted(path.name for path in clone.checkpoints().iterdir()) == ["starts.jsonl", "step-00000000.safetensors"]
    assert "retry 1 of 3" in clone.run(SCRIPT)
    assert [len(ranks) for ranks in clone.starts()] == [2, 2, 2]
    assert "[1,1]<stdout>: rank 1 does finish" in clone.log()
    assert (clone.checkpoints() / "step-00000000.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_second_ctrl_c_or_a_kill_leaves_no_rank(clone, number):
    clone.set(RESNET_TEST_ACTS="hang")
    submit = (sys.executable, "-m", "resnet", "submit", "ml-images", "--job.scheduler=local")
    with in_background(clone, "nohup", *submit) as job:
        [rank] = clone.wait_for_starts(1)
        job.send_signal(signal.SIGINT)
        wait_for((clone.checkpoints() / "STOP").exists, clone.log)
        job.send_signal(number)
        assert job.wait(300) != 0
        wait_for(lambda: is_gone(rank["pid"]), clone.log)
    assert len(clone.starts()) == 1


def test_a_recipe_wins_over_config_sh_and_flags_over_both(clone, tmp_path):
    recipe = clone.recipe(data_dir=tmp_path, model_dir=tmp_path / "unused")
    clone.run(SCRIPT, "--config", recipe, f"--model_dir={clone.checkpoints('other')}")
    settings = clone.starts("other")[0][0]["settings"]
    assert (settings["data_dir"], settings["class_num"]) == (str(tmp_path), None)
    assert (clone.scratch / "mine/train.log").exists()


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"DATA_DIR": ""}, "set DATA_DIR"),
        ({"RANKS": "a[$(touch pwned)]"}, "use a whole number"),
        ({"EXTRA_ENV": "A='b"}, "unmatched quote"),
        ({"EXTRA_ENV": "A=b c"}, "takes NAME=value"),
        ({"VENV": "/no/where"}, "correct VENV"),
        ({"SCRATCH": "/proc/none"}, "set SCRATCH"),
        ({"HOSTFILE": "config.sh"}, "write HOST"),
        ({"CONTAINER_IMAGE": "a", "CONTAINER_RUNTIME": "nosuch"}, "nosuch was not found"),
    ],
)
def test_a_bad_setting_is_named(clone, variables, message):
    clone.set(**variables)
    assert message in clone.run(SCRIPT, status=2)
    assert not (clone.root / "pwned").exists()


@pytest.mark.cluster
@pytest.mark.parametrize("home", [Path("/usr/share/modules"), TOOLS / "lmod/lmod"], ids=["modules", "lmod"])
def test_modules_are_swapped_in_a_shell_that_has_no_module_command(clone, tmp_path, home):
    if not (home / "init/bash").exists():
        pytest.skip(f"needs {home}: run .ci/install-clusters.sh")
    (tmp_path / "modules").mkdir()
    for name in ("cray", "gnu"):
        (tmp_path / "modules" / name).write_text(f"#%Module\nsetenv PROBE_{name} 1\n")
    clone.env = {name: value for name, value in clone.env.items() if not name.startswith("BASH_")}
    clone.set(MODULESHOME=home, MODULEPATH=tmp_path / "modules", MODULES_UNLOAD="cray atp", MODULES_LOAD="gnu")
    login = 'source "$MODULESHOME/init/bash"; module load cray; unset BASH_ENV; unset -f module; exec "$0"'
    clone.run("bash", "-c", login, SCRIPT)
    assert [name for name in clone.starts()[0][0]["env"] if name.startswith("PROBE")] == ["PROBE_gnu"]
    clone.set(MODULES_LOAD="absent")
    assert "module absent did not load" in clone.run(SCRIPT, status=2)


@pytest.mark.cluster
def test_a_conda_environment_is_activated(clone, tmp_path):
    prefix = tmp_path / "conda"
    for name in ("conda-meta", "bin", "etc/conda/activate.d"):
        (prefix / name).mkdir(parents=True)
    (prefix / "etc/conda/activate.d/probe.sh").write_text("export PROBE=activated")
    program(prefix / "bin/python", f'exec "{sys.executable}" "$@"')
    clone.set(CONDA_ENV=prefix, CONDA_EXE=need("micromamba"))
    clone.run(SCRIPT)
    assert clone.starts()[0][0]["env"]["PROBE"] == "activated"


def test_submit_from_an_installed_package(clone, tmp_path):
    package = tmp_path / "site-packages/resnet"
    shutil.move(clone.root / "resnet", package)
    (package / "_site").mkdir()
    for name in ("scripts", "config.sh"):
        shutil.move(clone.root / name, package / "_site")
    (package / "_site" / SCRIPT).chmod(0o644)
    clone.set(PYTHONPATH=package.parent)
    job = {"scheduler": "local", "ranks_per_node": 2, "env": {"set": {"PROBE": AWKWARD}}}
    text = clone.resnet("submit", clone.recipe(job=job), "--dry_run")
    assert str(package / "_site" / SCRIPT) in text
    assert not clone.scratch.exists()
    clone.run("bash", "-c", text)
    assert [rank["env"]["PROBE"] for rank in clone.starts("mine")[0]] == [AWKWARD] * 2


def program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def test_pbs_and_aprun_get_their_documented_arguments(clone, tmp_path):
    """No PBS server is packaged, so its three commands are stand-ins here."""
    tools = tmp_path / "bin"
    attributes = "  queue = work\n  Resource_List.select = 2:ncpus=8:mp\n\tiprocs=2\n"
    attributes += "  Resource_List.walltime = 01:00:00"
    program(tools / "qstat", f"echo '{attributes}'")
    program(tools / "qsub", 'echo "$*" >qsub-arguments; cat >successor; echo 2.server')
    program(tools / "aprun", 'echo "${*:1:10}" >aprun-arguments; exec "${@:11}"')
    (tmp_path / "nodes").write_text("nid1\nnid1\nnid2\nnid2\n")
    clone.set(PATH=f"{tools}:{clone.env['PATH']}", PBS_JOBID="1.server", PBS_NODEFILE=tmp_path / "nodes")
    clone.set(PBS_O_WORKDIR=clone.root, LAUNCHER_ARGS="-j 2", RESNET_TEST_ACTS="idle " * 4)
    clone.run(clone.root / "scripts/runit_train_pbs.sh", "--lr=0.5", status=75, cwd=tmp_path)
    assert (clone.root / "aprun-arguments").read_text() == "-n 4 -N 2 -d 4 -cc none -j 2\n"
    assert (clone.root / "qsub-arguments").read_text() == (
        "-V -j oe -S /bin/bash -W depend=afterany:1.server -q work "
        "-l select=2:ncpus=8:mpiprocs=2 -l walltime=01:00:00\n"
    )
    outputs = [clone.run("bash", "successor", status=75) for _ in range(3)]
    assert ["no new checkpoint in 3 allocations" in output for output in outputs] == [False, False, True]
    settings = clone.starts()[-1][0]["settings"]
    assert settings["lr"] == 0.5
    assert 3000 < settings["time_limit"] <= 3300
