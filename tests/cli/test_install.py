"""What a newcomer runs first."""

import re
import shutil
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from resnet.cli import main
from resnet.cli.reference import flags_page
from tests.cluster.rig import program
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


def set_up_with_nvcc(folder, release="12.9", complaint="", **settings):
    """Return set-up's first line. It ends at the missing Python if the toolkit passes, which is laid out as conda's."""
    for part in ("scripts", "requirements"):
        shutil.copytree(ROOT / part, folder / part)
    nvcc, link = folder / "conda/bin/nvcc", folder / "conda/targets/x86_64-linux/bin/nvcc"
    link.parent.mkdir(parents=True)
    link.symlink_to(nvcc)
    program(
        nvcc,
        f"""[[ $1 != --version ]] || exec echo 'Cuda compilation tools, release {release}, V{release}.1'
        [[ ! -L $0 ]] || {{ echo 'fatal error: cuda_runtime.h is not beside the link'; exit 1; }}
        [[ $2 != *-conda-* ]] || {{ echo "error: $2 was used"; exit 1; }}
        echo 'nvcc warning : old cards'; echo '{complaint}'; exit {int(bool(complaint))}""",
    )
    command = [folder / "scripts/setup.sh", "--cuda", "--python=no-such-python"]
    errors = run(command, env={"CUDA_HOME": link.parents[1]} | settings, status=2).stderr
    assert not (folder / ".venv").exists()
    return errors.splitlines()[0]


@pytest.mark.parametrize(
    ("release", "cards", "message"),
    [
        ("11.8", "90", "nvcc 11.8 does not fit TensorFlow"),
        ("13.0", "90,60", "nvcc 13.0 cannot build for sm_60"),
        ("13.0", "90", "nvcc 13.0 cannot build for a P100 or V100"),
        ("12.9", "9.0", "write numbers such as 80,90"),
        ("12.9", "60", "no-such-python was not found"),
    ],
)
def test_setup_checks_that_nvcc_serves_the_cards(tmp_path, release, cards, message):
    assert message in set_up_with_nvcc(tmp_path, release, HOROVOD_BUILD_CUDA_CC_LIST=cards)


@pytest.mark.parametrize(
    ("complaint", "cure"),
    [
        ("fatal error: cuda_runtime.h: No such file or directory", "install cuda-nvcc=12.9 from conda-forge"),
        ("error: #error -- unsupported GNU version!", "load an older compiler module"),
        ("nvcc fatal : Unsupported gpu architecture compute_99", "correct HOROVOD_BUILD_CUDA_CC_LIST"),
    ],
)
def test_setup_tries_the_toolkit_before_it_installs_anything(tmp_path, complaint, cure):
    line = set_up_with_nvcc(tmp_path, complaint=complaint)
    assert f"cannot build a CUDA program ({complaint})" in line and cure in line


def test_setup_leaves_condas_compiler_to_condas_python(tmp_path):
    assert "no-such-python was not found" in set_up_with_nvcc(tmp_path, CXX="x86_64-conda-linux-gnu-c++")


def test_the_locked_cudnn_fits_the_cuda_extra():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    [cudnn] = [Requirement(line) for line in extra if "cudnn" in line]
    locked = dict(line.split("==") for line in (ROOT / "requirements/cuda.lock").read_text().splitlines())
    assert locked[cudnn.name] in cudnn.specifier
    assert "9.11.0.98" not in cudnn.specifier, "it has no code for a P100 or V100"


def test_the_builder_is_sent_what_the_dockerfile_copies():
    copied = re.findall(r"^COPY (.*) \S+$", (ROOT / "containers/Dockerfile").read_text(), re.MULTILINE)
    sent = re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert set(" ".join(copied).split()) == set(sent)


def test_the_flag_reference_is_current():
    cure = f"run: {BIN}/python -m resnet.cli.reference > docs/flags.md"
    assert (ROOT / "docs/flags.md").read_text() == flags_page(), cure


def test_the_flag_reference_has_every_command_with_its_own_flags():
    parts = dict(part.split("\n", 1) for part in flags_page().split("\n## resnet ")[1:])
    assert parts.keys() == main.COMMANDS.keys() - {"data"}
    assert "| `--url_list` | required |" in parts["data download"]
    assert "| `--job.nodes` |" in parts["submit"]
    assert [name for name, part in parts.items() if "| `--lr` |" in part] == ["train"]
