import json
import shutil
import sys
import tarfile
import tomllib
import zipfile

import pytest

from resnet.training.reporting import record_version
from resnet.version import VERSION, commit
from tests.cluster.rig import Clone
from tests.support import ROOT, run


def commit_all(root):
    git = ["git", "-C", root, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--allow-empty", "-m", "A change"]):
        run([*git, *arguments])
    return run([*git, "rev-parse", "HEAD"]).stdout.strip()


def test_the_version_is_the_packages():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == VERSION


def test_a_clone_tells_its_commit_and_whether_the_package_is_changed(tmp_path, monkeypatch):
    (package := tmp_path / "resnet").mkdir()
    (inside_another := tmp_path / "venv/resnet").mkdir(parents=True)
    assert commit(package) is None
    head = commit_all(tmp_path)
    (tmp_path / "config.sh").touch()
    assert (commit(package), commit(inside_another)) == (head, None)
    (package / "mine.py").touch()
    assert commit(package) == f"{head}-dirty"
    monkeypatch.setenv("PATH", str(tmp_path))  # no git, as on many compute nodes
    assert commit(package) is None


def test_a_run_lists_each_code_whose_steps_it_kept(tmp_path):
    (tmp_path / "versions.json").write_text("[{")  # damage costs the history, not the run
    for step, head in [(0, "a"), (10, "a"), (20, "crashed before saving"), (20, "b"), (30, None)]:
        record_version(tmp_path, step, {"commit": head})
    entries = json.loads((tmp_path / "versions.json").read_text())
    assert [(entry["after_step"], entry["commit"]) for entry in entries] == [(0, "a"), (20, "b"), (30, None)]


@pytest.mark.slow
def test_a_jobs_copy_keeps_the_commit_that_it_was_made_from(tmp_path):
    clone = Clone(tmp_path)
    shutil.copy(ROOT / ".gitignore", clone.root)
    head = commit_all(clone.root)
    clone.run("scripts/runit_train_mpirun.sh")
    assert commit_all(clone.root) != head
    [code] = clone.scratch.glob("*/jobs/*/code")
    assert run([sys.executable, "-c", "import resnet.version as v; print(v.commit())"], cwd=code).stdout == f"{head}\n"


@pytest.mark.slow
def test_a_wheel_carries_the_commit_also_by_way_of_a_source_archive(tmp_path):
    def build(root, target):
        run([sys.executable, "-m", "hatchling", "build", "-t", target], cwd=root)
        return next((root / "dist").glob("*.whl" if target == "wheel" else "*.tar.gz"))

    root = Clone(tmp_path).root
    for name in (".gitignore", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, root)
    head = commit_all(root)
    with tarfile.open(build(root, "sdist")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    for number, source in enumerate((root, tmp_path / f"resnet_horovod-{VERSION}")):
        with zipfile.ZipFile(build(source, "wheel")) as wheel:
            wheel.extractall(tmp_path / f"site{number}")
        assert commit(tmp_path / f"site{number}/resnet") == head
