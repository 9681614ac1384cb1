"""A job gets its secrets, and nothing else does."""

import http.server
import os
import threading
from unittest import mock

import pytest

from resnet.config.secrets import without_secrets
from resnet.errors import UserError
from tests.cluster.rig import Clone, program
from tests.launch.test_job_scripts import PBS_SCRIPT, SCRIPT, pbs  # noqa: F401
from tests.launch.test_submission import dry_run  # noqa: F401

QUERY = "X-Amz-Signature=hush%2F&odd='$x"
TRACKER = "https://me:hush@tracker.invalid/"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def clone(tmp_path):
    clone = Clone(tmp_path)
    clone.set(HOME=tmp_path / "home", LOCAL_SCRATCH=tmp_path / "local", no_proxy="*")
    return clone


@pytest.fixture
def inputs():
    """One file, which is served only for its signature."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200 if self.path == f"/a.bin?{QUERY}" else 403)
            self.end_headers()
            self.wfile.write(b"data")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield [{"source": f"http://127.0.0.1:{server.server_port}/a.bin?{QUERY}", "destination": "d"}]
        server.shutdown()


def files_with_secrets(folder):
    """But for the recipe, and the stand-in trainer's note of what it was given."""
    files = (file for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if file.name not in ("mine.yaml", "starts.jsonl") and b"hush" in file.read_bytes()]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cannot read https://h/a?sig=1&b=2; correct it", "cannot read https://h/a?***; correct it"),
        ("no folder '/work/https:/me:pw@h/a?sig=1'", "no folder '/work/https:/***@h/a?***'"),
        ("https://token@h/a and postgresql://me:p@ss@h/db", "https://***@h/a and postgresql://***@h/db"),
        ("https://me:a/b@h/a and https://h:8080/a@b", "https://***@h/a and https://h:8080/a@b"),
        ("sftp://me@h/a; node1:/data/a@b; did you mean it?", None),
    ],
)
def test_what_is_hidden(text, shown):
    assert without_secrets(text) == (shown or text)


@pytest.mark.parametrize("scheduler", ["slurm", "sge", "pbs", "local"])
@pytest.mark.parametrize("gateway", [None, "login"])
def test_a_dry_run_shows_no_secret(dry_run, scheduler, gateway):  # noqa: F811
    os.environ["MY_TOKEN"] = "hush-hush"
    inputs = [{"source": f"https://host.invalid/a.tar?{QUERY}", "destination": "d"}]
    env = {"set": {"MLFLOW_TRACKING_URI": TRACKER, "https_proxy": "me:hush@proxy.invalid:3128"}, "keep": ["MY_TOKEN"]}
    text = dry_run(scheduler=scheduler, gateway=gateway, inputs=inputs, env=env)
    assert "https://host.invalid/a.tar?" in text
    assert "hush" not in text
    assert " -v " not in text


@pytest.mark.parametrize(
    ("flags", "job"),
    [
        ([f"--pretrain_ckpt=https://host.invalid/w?{QUERY}"], {}),
        ([], {"scheduler_args": ["--export=ALL,HF_TOKEN=hush-hush"]}),
        ([], {"container": {"image": "i.sif", "args": ["--env", "WANDB_API_KEY=hush-hush"]}}),
        ([], {"container": {"image": "i.sif", "args": ["--docker-password", "hush-hush"]}}),
        ([], {"container": "docker://me:hush@registry.invalid/image"}),
    ],
)
def test_a_secret_that_would_have_to_be_written_down_is_refused(dry_run, flags, job):  # noqa: F811
    with pytest.raises(UserError, match="holds a secret") as raised:
        dry_run(*flags, **job)
    assert "hush" not in str(raised.value)


def test_a_key_may_not_be_set_in_a_recipe_but_its_path_may(dry_run):  # noqa: F811
    for name in ("KAGGLE_KEY", "DB_PASS"):
        with pytest.raises(UserError, match=r"job\.env\.keep"):
            dry_run(env={"set": {name: "hush-hush"}})
    assert dry_run(env={"set": {"HF_TOKEN_PATH": "/home/me/token", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}})


@pytest.mark.slow
def test_a_job_and_its_successor_get_secrets_that_the_scheduler_never_sees(clone, pbs, inputs, tmp_path):  # noqa: F811
    program(pbs / "qsub", '{ echo "$*"; env; } >>seen-by-qsub; cat >next; mv next successor; echo 2.server')
    (tmp_path / "nodes").write_text("nid1\n")
    clone.set(PATH=f"{pbs}:{clone.env['PATH']}", RESNET_TEST_ACTS="idle finish", PROBE_TOKEN="hush-hush")
    env = {"set": {"PROBE": TRACKER}, "keep": ["PROBE_TOKEN"]}
    said = clone.resnet("submit", clone.recipe(job={"scheduler": "pbs", "inputs": inputs, "env": env}))
    del clone.env["PROBE_TOKEN"]
    said += clone.run("bash", "successor", status=75)
    [private] = files_with_secrets(tmp_path)
    assert (private.parent, private.stat().st_mode & 0o777) == (tmp_path / "home/.resnet-secrets", 0o600)

    clone.set(RESNET_SECRETS_FILE=private, RESNET_KEEP_ENV="PROBE_TOKEN")  # as `qsub -V` does
    said += clone.run("bash", "successor")
    seen = [(ranks[0]["env"]["PROBE_TOKEN"], ranks[0]["env"]["PROBE"]) for ranks in clone.starts("mine")]
    assert seen == [("hush-hush", TRACKER)] * 2
    assert [file.read_text() for file in tmp_path.glob("local/*/d/a.bin")] == ["data"]
    assert "hush" not in said
    assert not files_with_secrets(tmp_path)


@pytest.mark.slow
def test_a_job_script_that_reads_the_recipe_itself_stages_a_signed_url(clone, inputs, tmp_path):
    said = clone.run(SCRIPT, f"--config={clone.recipe(job={'inputs': inputs})}")
    assert [file.read_text() for file in tmp_path.glob("local/*/d/a.bin")] == ["data"]
    said += clone.resnet("stage", f"--source={inputs[0]['source']}x", "--destination=d", status=2)
    said += clone.resnet("data", "verify", inputs[0]["source"], status=2)
    assert "hush" not in said
    assert not files_with_secrets(tmp_path)
