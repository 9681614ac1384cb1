"""An unfinished `predict` or `features` goes on where it stopped, and only if nothing that matters has changed."""

import contextlib
import dataclasses
import errno
import io
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from resnet import predict
from resnet.config.predict import PredictConfig
from resnet.errors import UserError
from resnet.inference.selection import Selector, thresholds_as_json
from resnet.inference.weights import read_model
from resnet.predict import journal
from resnet.predict.formats import Format
from resnet.predict.journal import Journal, identity_of

NAMES = [f"{number}.jpg" for number in range(12)]  # 3.jpg is missing


@pytest.fixture
def job(command, model, model_dir, photos, tmp_path, monkeypatch, caplog):
    """Runs a command on NAMES in batches of two, and returns its log. The disk fills up after `batches`."""
    for number, name in enumerate(NAMES):
        if number != 3:
            shutil.copy(photos[number % 5], name)
    caplog.set_level(logging.INFO, "resnet")
    monkeypatch.setattr(predict, "_start_engine", lambda *_: model._engine)  # saves tracing the network for each run
    add = Journal.add

    def run(*flags, name="predict", output="out.csv", names=NAMES, batches=None):
        def add_until_full(self, result):
            if result.number == batches:
                raise OSError(errno.ENOSPC, "No space left on device")
            add(self, result)

        caplog.clear()
        monkeypatch.setattr(Journal, "add", add_until_full)
        with pytest.raises(UserError, match="No space.*to resume") if batches else contextlib.nullcontext():
            common = f"--model_dir={model_dir}", "--batch_size=2", "--max_rejects=0.1"
            command(name, *common, f"--output=to/{output}", *flags, *names)
        return caplog.text

    return run


def written():
    return {path.name: path.is_file() and path.read_bytes() for path in Path("to").iterdir()}


def afresh(job, **options):
    shutil.rmtree("to", ignore_errors=True)
    job(**options)
    whole = written()
    shutil.rmtree("to")
    return whole


@pytest.mark.parametrize(("name", "output"), [("predict", "o.csv"), ("features", "o.npy"), ("features", "o.npz")])
def test_a_resumed_run_gives_the_same_files_and_leaves_nothing_else(job, name, output):
    whole = afresh(job, name=name, output=output)
    job(name=name, output=output, batches=3)
    assert list(written()) == [f".{output}.partial"]
    log = job(name=name, output=output)
    assert written() == whole
    assert "5 from before, 1 unreadable" in log
    assert "cannot read" not in log


@pytest.mark.parametrize(("lost", "damage"), [(9, b""), (9, bytes(9)), (None, b""), (None, b"\0\n")])
def test_what_a_crashed_node_did_not_get_to_disk_is_done_again(job, lost, damage):
    job(batches=3)
    [path] = Path("to").glob(".*/*.part")
    whole = path.read_bytes()
    path.write_bytes(whole[: -lost if lost else whole.index(b'"5.jpg"')] + damage)  # in the rows, or in their header
    assert "Resuming after 3 images" in job()
    assert written() == afresh(job)


@pytest.mark.parametrize(
    ("change", "names", "reused"),
    [
        (lambda: shutil.copy("0.jpg", "3.jpg"), NAMES, 2),
        (lambda: os.utime("4.jpg", (0, 0)), NAMES, 3),
        (lambda: None, [*NAMES[:4], *NAMES[5:]], 3),
        (lambda: None, NAMES[:2], 2),
    ],
    ids=["appeared", "rewritten", "dropped", "shortened"],
)
def test_results_are_reused_only_up_to_the_first_changed_image(job, change, names, reused):
    job(batches=4)
    change()
    log = job(names=names)
    assert f"Resuming after {reused} images" in log
    assert f"holds {7 - reused} results of a run with images that differ" in log
    assert written() == afresh(job, names=names)


def test_other_commands_to_the_same_output_work_and_spare_a_long_run(job, monkeypatch):
    monkeypatch.setattr(journal, "_SECONDS_WORTH_KEEPING", 0)
    job(batches=4)
    log = job("--top_k=1")
    assert "Resuming" not in log
    assert "other weights or settings" in log
    assert len(written()["out.csv"].splitlines()) == 1 + 11
    assert "still holds 5 results" in job(names=NAMES[:3])
    assert "Resuming after 7 images" in job()
    assert list(written()) == ["out.csv"]


def test_a_second_job_on_one_output_is_refused(job, tmp_path):
    job(batches=1)
    with (
        contextlib.closing(Journal(tmp_path / "to/out.csv")),
        pytest.raises(UserError, match=f"another job is writing this output .*process {os.getpid()}"),
    ):
        job()
    assert "Resuming after 2 images" in job()


def test_a_journal_of_release_7b828c4_resumes(command, caplog):
    """That release was killed after two of these three pictures."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    for name in "abc":
        Path(f"{name}.ppm").write_bytes(b"P6 2 2 255 " + name.encode() * 12)
        os.utime(f"{name}.ppm", (0, 0))
    shutil.copytree(fixtures / "journal-v1", ".out.csv.partial")
    [rows] = [path.read_bytes() for path in Path().glob(".out.csv.partial/*/rows")]
    caplog.set_level(logging.INFO, "resnet")
    flags = f"--model_dir={fixtures}/run-v2/model", "--batch_size=1", "--top_k=1", "--output=out.csv"
    command("predict", *flags, "a.ppm", "b.ppm", "c.ppm")
    assert "Resuming after 2 images" in caplog.text
    assert Path("out.csv").read_bytes().startswith(rows + b"c.ppm,1,")
    assert not Path(".out.csv.partial").exists()


def test_arrays_are_byte_for_byte_those_of_numpy(job):
    job(name="features", output="o.npy")
    job(name="features", output="o.npz")
    features, npy, npz = np.load("to/o.npy"), io.BytesIO(), io.BytesIO()
    paths = [name for name in NAMES if name != "3.jpg"]
    np.save(npy, features)
    np.savez(npz, features=features, paths=np.array(paths))
    assert written() == {
        "o.npy": npy.getvalue(),
        "o.npz": npz.getvalue(),
        "o.paths.txt": "\n".join([*paths, ""]).encode(),
    }


def test_all_that_changes_results_changes_the_identity(model_dir, tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(PredictConfig):
        def __post_init__(self):
            object.__setattr__(self, "new_setting", 1)

    model = read_model(PredictConfig(model_dir=model_dir))
    first = next(iter(model.weights))
    retrained = dataclasses.replace(model, weights=model.weights | {first: model.weights[first] + 1})
    renamed = dataclasses.replace(model, spec=dataclasses.replace(model.spec, class_names=tuple("abcdefgh")))
    thresholds, plugin = tmp_path / "thresholds.json", tmp_path / "plugin.py"

    def identity(model=model, cut=0.5, code="", kind="csv", settings=PredictConfig, **flags):
        thresholds.write_text(thresholds_as_json(np.full(8, cut), model))
        plugin.write_text(code)
        config = settings(**{"model_dir": "m", "plugins": str(plugin)} | flags)
        return identity_of(config, model, Format(kind, Selector(model, None, None, thresholds)))

    changed = [identity(retrained), identity(renamed), identity(cut=0.6), identity(code="a = 1"), identity(kind="text")]
    changed += [identity(batch_size=3), identity(settings=Later)]
    assert len({identity(), *changed}) == 1 + len(changed)
    assert identity(model_dir="moved", list="renamed.txt") == identity()
