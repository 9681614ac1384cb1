"""What a newcomer runs first."""

import re
import shutil
import sys

import pytest

from resnet.cli.reference import flags_page
from tests.support import BIN, ROOT, run


@pytest.mark.slow
def test_the_wheel_runs_the_demo_in_any_folder(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT])
    site = tmp_path / "site"
    run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("resnet_horovod-*.whl")])
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": site}}
    assert str(site) in run([sys.executable, "-c", "import resnet; print(resnet.__file__)"], **options).stdout
    source = "resnet/model/kernels/source"
    assert {path.name for path in (site / source).iterdir()} == {path.name for path in (ROOT / source).iterdir()}
    done = run([site / "bin/resnet", "demo", "--epochs=2"], **options)
    assert "averaging through Horovod" in done.stderr
    before, after = map(float, re.findall(r"training: +(\S+)", done.stdout))
    assert after > before + 0.3


@pytest.mark.parametrize(
    ("option", "settings", "message"),
    [
        ("--mpi=wheel", {"CXX": "no-such-compiler"}, "no-such-compiler was not found: load a compiler"),
        ("--mpicxx=no-such-wrapper", {}, "no-such-wrapper was not found: load your site's MPI"),
        ("--python=no-such-python", {}, "no-such-python was not found: load a Python"),
        ("--mpi=other", {}, "unknown option"),
    ],
)
def test_setup_names_a_missing_prerequisite(tmp_path, option, settings, message):
    for part in ("scripts", "requirements"):
        shutil.copytree(ROOT / part, tmp_path / part)
    assert message in run([tmp_path / "scripts/setup.sh", option], env=settings, status=2).stderr
    assert not (tmp_path / ".venv").exists()


def test_the_flag_reference_is_current():
    cure = f"run: {BIN}/python -m resnet.cli.reference > docs/flags.md"
    assert (ROOT / "docs/flags.md").read_text() == flags_page(), cure
