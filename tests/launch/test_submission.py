import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resnet.cli.jobs import submit_command
from resnet.config.declare import declarations
from resnet.config.job import Job
from resnet.config.train import load_recipe
from resnet.errors import UserError
from resnet.launch import shell
from resnet.launch.schedulers import with_site_rules
from tests.support import ROOT

RULES = [
    {"queue": "short", "max_time": "4h", "gpu_memory": "16G"},
    {"queue": "long", "max_time": "2d", "gpu_memory": "16G"},
    {"queue": "big", "max_time": "1d", "gpu_memory": "80G"},
]
EVERYTHING = {
    "name": "my run", "account": "lab", "queue": "gpu", "priority": -5, "nodes": 8, "gpus": 4, "gpu_type": "a100",
    "cpus": 6, "memory": "48G", "time_limit": "1-02:00:00", "constraints": ["ib"], "after": "77", "retries": 5,
    "mail": {"to": "me@example.org", "events": ["begin", "fail"]}, "scheduler_args": ["-X"], "env": {"keep": ["HOME"]},
}  # fmt: skip


@pytest.fixture
def dry_run(tmp_path, capsys, monkeypatch):
    for name in ("SCRATCH", "DATA_DIR", "SITE_RECIPE", "RESNET_CONFIG", "SGE_ROOT"):
        monkeypatch.delenv(name, raising=False)

    def dry_run(*flags, **job):
        (tmp_path / "mine.yaml").write_text(json.dumps({"lr": 0.5, "job": {"scheduler": "slurm"} | job}))
        assert submit_command([str(tmp_path / "mine.yaml"), "--dry_run", *flags]) == 0
        return capsys.readouterr().out

    return dry_run


def command_of(text):
    return shlex.split(text.splitlines()[1].removesuffix("<<'JOB'"))[1:]


@pytest.mark.parametrize(
    "scheduler, expected",
    [
        (
            "slurm",
            "sbatch --requeue --open-mode=append --export=ALL '--job-name=my run' --account=lab --partition=gpu "
            "--nice=5 --nodes=8 --ntasks-per-node=4 --cpus-per-task=6 --gres=gpu:a100:4 --mem=49152M --time=26:00:00 "
            "--constraint=ib --dependency=afterany:77 --mail-user=me@example.org --mail-type=BEGIN,FAIL -X",
        ),
        (
            "sge",
            "qsub -cwd -j y -notify -pe mpi 192 -S /bin/bash -N my_run -A lab -q gpu -p -5 -M me@example.org -m ab "
            "-v HOME -hold_jid 77 -l h_rt=26:00:00 -l mem_free=2048M -l gpu=0.166666 -l gpu_type=a100 -l ib -X",
        ),
        (
            "pbs",
            "qsub -j oe -S /bin/bash -N my_run -A lab -q gpu -p -5 -M me@example.org -m ab -v HOME "
            "-W depend=afterany:77 -l select=8:ncpus=24:mpiprocs=4:ngpus=4:gpu_type=a100:mem=49152mb:ib=True "
            "-l place=scatter -l walltime=26:00:00 -X",
        ),
    ],
)
def test_each_field_reaches_the_scheduler(dry_run, scheduler, expected):
    text = dry_run(**EVERYTHING, scheduler=scheduler)
    assert command_of(text) == shlex.split(expected)
    assert "export MAX_RETRIES=5\n" in text
    assert f"runit_train_{scheduler}.sh --config= \\\n    --device=gpu \\\n    --lr=0.5\n" in text


@pytest.mark.parametrize("gpus, flags, devices", [(0, [], []), (1, [], ["gpu"]), (1, ["--device=cpu"], ["cpu"])])
def test_a_job_that_asks_for_gpus_insists_on_them_unless_told_otherwise(dry_run, gpus, flags, devices):
    assert re.findall(r"--device=(\w+)", dry_run(*flags, gpus=gpus)) == devices


@pytest.mark.parametrize(
    "asked, queue, time",
    [
        ({"time_limit": "4h"}, "short", "04:00:00"),
        ({"time_limit": "5h"}, "long", "05:00:00"),
        ({"time_limit": "9d"}, "long", "48:00:00"),
        ({"time_limit": "9d", "gpu_memory": "40G"}, "big", "24:00:00"),
        ({"time_limit": "9d", "max_time": "3h"}, "short", "03:00:00"),
        ({"time_limit": "9d", "queue": "short"}, "short", "04:00:00"),
        ({"time_limit": "9d", "queue": "mine"}, "mine", "216:00:00"),
        ({}, "short", "04:00:00"),
    ],
)
def test_rules_choose_the_queue_and_cap_the_time(dry_run, asked, queue, time):
    assert {f"--partition={queue}", f"--time={time}"} <= set(command_of(dry_run(rules=RULES, **asked)))


def test_the_site_recipe_lies_beneath_and_flags_above(dry_run, tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("job: {account: site, nodes: 9, queue: q}")
    (tmp_path / "config.sh").write_text("SITE_RECIPE=${SITE_RECIPE:-site.yaml}")
    monkeypatch.setenv("RESNET_CONFIG", str(tmp_path / "config.sh"))
    text = dry_run(
        "--job.queue=", "--job.exclude=n[1,3],m2", "--job.container=i.sif", "--job.container.gpus=no", nodes=2
    )
    assert command_of(text)[5:] == ["--account=site", "--nodes=2", "--exclude=n[1,3],m2"]
    assert "export CONTAINER_IMAGE=i.sif\nexport CONTAINER_GPUS=false\n" in text


@pytest.mark.parametrize(
    "job, message",
    [
        ({"rules": RULES, "gpu_memory": "100G"}, "ask for less"),
        ({"scheduler": "pbs", "exclude": "n1"}, "no counterpart in PBS"),
        ({"scheduler": "local", "nodes": 2}, "this is one machine"),
        ({"scheduler": None, "gateway": "login"}, "needs job.scheduler"),
        ({"gpu_type": "a100"}, "set job.gpus"),
    ],
)
def test_impossible_jobs_are_refused(dry_run, job, message):
    with pytest.raises(UserError, match=message):
        dry_run(**job)


def test_without_a_scheduler_nothing_runs_on_the_login_node(dry_run, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    with pytest.raises(UserError, match=r"--job\.scheduler=local"):
        dry_run(scheduler=None)


@settings(max_examples=25)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8), min_size=1, max_size=4))
def test_quoted_words_come_back_from_bash(words):
    text = shell.join(words)
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {text}"], capture_output=True, check=True).stdout
    assert os.fsdecode(printed).split("\0")[:-1] == words
    assert "\n" not in text


def test_submission_does_not_load_tensorflow():
    program = "import sys, resnet.cli.jobs, resnet.cli.job; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_manual_has_every_job_key_and_its_examples_load(tmp_path):
    manual = (ROOT / "docs/recipes.md").read_text()
    for name, declared in declarations(Job).items():
        for key in declarations(Job.PARTS[name]) if name in Job.PARTS else [""]:
            assert f"`{name}{'[]' if key and not declared.optional else ''}{key and '.'}{key}`" in manual
    recipe, site = tmp_path / "recipe.yaml", tmp_path / "site.yaml"
    for file, example in zip((recipe, site), re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL), strict=True):
        file.write_text(example)
    loaded = load_recipe(str(recipe), {}, str(site))
    assert (loaded.settings["lr"], with_site_rules(loaded.job).queue) == (0.08192, "long")
