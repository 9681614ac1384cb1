"""Compiling the CPU kernels, doing without them, and running them under the sanitizers."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from resnet.errors import UserError
from resnet.model.kernels import build, library
from tests.support import TINY_MODEL, read_metrics, run, run_resnet

pytestmark = pytest.mark.skipif(not library.runnable_sets(), reason="needs a processor with AVX2")
HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty folder for the libraries."""
    monkeypatch.setenv("RESNET_KERNELS_DIR", str(tmp_path / "my kernels"))
    library.load.cache_clear()
    yield tmp_path / "my kernels"
    library.load.cache_clear()


def sanitized_check(folder, instruction_set, *flags):
    """Returns a function that runs so many cases of kernel_check.cc."""
    (folder / "empty.cc").write_text("int main() {}")
    if run([*COMPILER.split(), *SANITIZERS, "empty.cc"], cwd=folder, status=None).returncode:
        pytest.skip("needs a compiler with the sanitizers' libraries")
    for source in (*build.kernel_sources(), HERE / "kernel_check.cc"):
        run([*build.command_for(source, instruction_set), *SANITIZERS, "-O1", "-I", build.SOURCE, *flags], cwd=folder)
    run([*COMPILER.split(), *SANITIZERS, "-pthread", *folder.glob("*.o")], cwd=folder)

    def check(cases, **environment):
        printed = run([folder / "a.out", cases], env={"ASAN_OPTIONS": "detect_leaks=0", **environment}).stdout
        assert len(printed.splitlines()) == cases

    return check


@pytest.mark.slow
def test_any_number_of_threads_is_right_and_stays_inside_its_buffers(tmp_path):
    sanitized_check(tmp_path, library.runnable_sets()[0])(30)


@pytest.mark.slow
@pytest.mark.skipif("amx" in library.runnable_sets(), reason="the real instructions are tested")
def test_so_are_avx512_and_amx_when_they_are_emulated(tmp_path):
    check = sanitized_check(tmp_path, "avx2", "-include", HERE / "emulated_amx.h", "-w")
    check(12)
    check(6, NO_AMX="1")


@pytest.mark.slow
def test_a_run_starts_without_kernels_and_resumes_on_them_with_many_threads(tmp_path, home, shapes):
    def train(folder, steps, *more, cores=1):
        flags = (*TINY_MODEL, f"--data_dir={shapes}", f"--model_dir={tmp_path / folder}", "--log_interval=1", *more)
        pretend = f"import os; os.sched_getaffinity = lambda _: set(range({cores}))"
        script = f"{pretend}; from resnet.cli.main import main; main()"
        return run([sys.executable, "-c", script, "train", *flags, f"--max_iter={steps}"], env=settings).stderr

    settings = {"RESNET_KERNELS_DIR": home, "CXX": f"{COMPILER} -march=native -ffast-math"}  # as a site's wrapper might

    assert "CPU kernels: TensorFlow's; `resnet compile` makes faster ones" in train("plain", 4)
    train("mixed", 2)
    printed = run_resnet("compile", env=settings).stdout.splitlines()
    assert sorted(printed) == sorted(map(str, home.iterdir()))
    assert "CPU kernels: compiled for avx2" in train("mixed", 3, "--cpu_kernels=avx2")
    log = train("mixed", 4, cores=7)
    assert f"CPU kernels: compiled for {library.runnable_sets()[0]}" in log and "7 threads" in log
    plain, mixed = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in ("plain", "mixed"))
    assert len(plain) == 4 and mixed == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-compiler", "no-such-compiler was not found; load a compiler module"),
        ("false", r"could not compile the CPU kernels \(exit status 1\); set CXX"),
        ("c++ -fno-such-option", "could not compile the CPU kernels .*-fno-such-option"),
        ("c++ 'unclosed", "cannot read CXX"),
    ],
)
def test_a_compiler_that_fails_is_named_and_leaves_nothing(home, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(UserError, match=message):
        build.compile_missing()
    assert not list(home.glob("*"))


def test_a_compiler_that_lacks_the_newest_instructions_builds_the_other_sets(home, tmp_path, monkeypatch, caplog):
    (old := tmp_path / "old").write_text(
        '#!/bin/sh\ncase "$*" in *-mamx*) exit 1;; esac\nfor last; do :; done\n: >"$last"\n'
    )
    old.chmod(0o755)
    monkeypatch.setenv("CXX", str(old))
    assert build.compile_missing() == [build.library_path(name) for name in build.INSTRUCTION_SETS if name != "amx"]
    assert "no kernels for amx" in caplog.text


def test_an_unwritable_folder_is_named(home):
    home.write_text("a file is in the way")
    with pytest.raises(UserError, match="cannot write .*my kernels.*set RESNET_KERNELS_DIR"):
        build.compile_missing()


def test_kernels_that_were_asked_for_must_be_there(home, monkeypatch):
    assert library.load("auto") is None
    with pytest.raises(UserError, match="not compiled; run `resnet compile`"):
        library.load("avx2")
    monkeypatch.setattr(library, "runnable_sets", lambda: ["avx2"])
    with pytest.raises(UserError, match="this processor lacks avx512"):
        library.load("avx512")


def test_a_library_that_does_not_load_is_reported(home, caplog):
    best = library.runnable_sets()[0]
    home.mkdir()
    build.library_path(best).write_text("not a library")
    assert library.load("auto") is None
    assert "do not load" in caplog.text and "slower ops" in caplog.text
    with pytest.raises(UserError, match="remove .*my kernels.* and run `resnet compile`"):
        library.load(best)


def test_a_library_of_other_source_is_never_loaded(tmp_path):
    def path_for(text):
        (tmp_path / "tile.h").write_text(text)
        module = importlib.util.module_from_spec(build.__spec__)
        build.__spec__.loader.exec_module(module)
        module.SOURCE = tmp_path
        return module.library_path("avx2")

    assert path_for("one") == path_for("one") != path_for("two")
