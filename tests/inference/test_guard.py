"""A command replaces only what the same command wrote earlier, and never an input."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from resnet.cli.reference import commands
from resnet.config.declare import declarations
from resnet.errors import UserError
from resnet.guard import MARKS_FOLDER, Outputs
from tests.data_support import files_in
from tests.runs import train_here

# Each command, with flags that aim it at a file of the user's, and that file.
AIMED = {
    "bench": ("--json=mine.json", "mine.json"),
    "compare": ("{run} --output=mine.html", "mine.html"),
    "data build": ("--list={data}/pictures/val.txt --output=.", "rejects.csv"),
    "data convert": ("{data}/val --output=.", "manifest.json"),
    "data download": ("--url_list=urls.txt --save_dir=saved --im_list=mine.txt", "mine.txt"),
    "data stats": ("{data} --contact_sheet=mine.png", "mine.png"),
    "demo": ("--output=.", "data/pictures/train.txt"),
    "evaluate": ("--model_dir={run} --output=.", "classes.csv"),
    "export": ("--model_dir={run} --output=mine.onnx", "mine.onnx"),
    "features": ("--model_dir={run} {data}/pictures/val --output=mine.npy", "mine.paths.txt"),
    "fit": ("--data_dir={data} --model_dir=.", "recipe.yaml"),
    "predict": ("--model_dir={run} {data}/pictures/val --output=labels.csv", "labels.csv"),
    "report": ("--model_dir={run} --output=mine.html", "mine.html"),
    "review": ("--model_dir={run} --output=.", "review.html"),
    "stage": ("--source={data}/val --destination=.", "manifest.json"),
    "train": ("--data_dir={data} --model_dir=.", "settings.json"),
}
# `explain` takes another name, `compile` fills a cache, and `submit` starts `train`. The others write nothing.
NEVER_REFUSING = {"explain", "compile", "submit", "doctor", "data verify"}


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    train_here(shapes, folder, max_iter=2, cache_features=True, loss="bce", snapshot=1)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(params=["attributes", "no attributes"])
def _any_file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param == "no attributes":
        monkeypatch.setattr(os, "setxattr", unsupported)


def write(path, text, command="predict", **more):
    with Outputs(command, [path], **more).replacing():
        path.write_text(text)


def forget_marks(folder):
    """As an earlier release left it."""
    for path in list(folder.rglob("*")):
        if MARKS_FOLDER in path.parts:
            shutil.rmtree(path, ignore_errors=True)
        elif path.is_file():
            content = path.read_bytes()
            path.unlink()
            path.write_bytes(content)


def test_every_command_is_tried_here_and_each_output_flag_comes_with_overwrite():
    found = {name.removeprefix("resnet "): shown for name, _, shown in commands()}
    assert found.keys() == AIMED.keys() | NEVER_REFUSING
    for name, shown in found.items():
        flags = {*declarations(shown.settings), *shown.extra}
        assert "overwrite" in flags or "output" not in flags, name


@pytest.mark.parametrize("name", AIMED)
def test_no_command_replaces_a_file_of_the_user(name, command, trained, shapes, tmp_path):
    flags, mine = AIMED[name]
    (tmp_path / mine).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / mine).write_text("image,labels\n")
    with pytest.raises(UserError, match=r"is not replaced|would be lost"):
        command(*name.split(), *(flag.format(run=trained, data=shapes) for flag in flags.split()))
    assert {name: content for name, content in files_in(tmp_path).items() if content} == {mine: b"image,labels\n"}


@pytest.mark.usefixtures("_any_file_system")
def test_an_output_is_ours_until_it_is_edited_or_renamed(tmp_path):
    (tmp_path / "old").mkdir()
    write(tmp_path / "old/a.csv", "first")
    path = (tmp_path / "old").rename(tmp_path / "new") / "a.csv"
    (tmp_path / "link.csv").symlink_to(path)
    write(tmp_path / "link.csv", "second")
    write(path, "third")
    with pytest.raises(UserError, match="was written by `resnet predict`"):
        write(path, "lost", "features")
    with pytest.raises(UserError, match="not known to come from"):
        write(path.rename(path.with_name("labels.csv")), "lost")
    path.with_name("labels.csv").rename(path).write_text("thirt")
    with pytest.raises(UserError, match="has changed since"):
        write(path, "lost")
    write(path, "fourth", overwrite=True)
    write(path, "fifth")


def test_a_file_that_came_during_the_work_stays(tmp_path):
    outputs = Outputs("predict", [tmp_path / "a.csv"]).guard()
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(UserError, match="is not replaced"), outputs.replacing():
        pytest.fail("it would write now")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_input_stays_under_any_name_and_in_any_folder(tmp_path, link):
    write(source := tmp_path / "list.txt", "ours, and an input")
    link(tmp_path / "other.txt", source)
    for output in (source, tmp_path / "other.txt", tmp_path):
        with pytest.raises(UserError, match="never replaced"):
            Outputs("predict", [output], [source], overwrite=True).guard()


def test_predict_features_and_export_keep_their_inputs(command, run, photos, tmp_path):
    model, checkpoint = f"--model_dir={run}", max(run.glob("*.safetensors"))
    pictures = [shutil.copy(photo, tmp_path) for photo in photos[:2]]
    Path("f.paths.txt").write_text(f"{photos[0]}\n")
    before = files_in(tmp_path)
    for message, *words in [
        ("picture's name", "predict", "--output", *pictures),
        ("also an input", "predict", photos[0], f"--output={checkpoint}"),
        ("also an input", "features", "--list=f.paths.txt", "--output=f.npy"),
        ("promises a .xlsx", "predict", photos[0], "--output=labels.xlsx"),
        ("promises a .pdf", "report", "--output=report.pdf"),
        ("is a URL", "predict", photos[0], "--output=s3://bucket/labels.csv"),
        ("promises a .safetensors", "export", f"--output={checkpoint}", "--format=onnx"),
        ("promises a .tflite", "export", "--output=m.tflite", "--format=onnx"),
        ("promises a .onnx", "export", "--output=m.onnx", "--format=savedmodel"),
        ("more than an earlier export", "export", f"--output={run}"),
    ]:
        with pytest.raises(UserError, match=message):
            command(words[0], model, "--overwrite", *words[1:])
    assert files_in(tmp_path) == before
    for _ in range(2):
        command("features", model, photos[0], "--output=g.npy")


def test_other_settings_leave_the_thresholds_of_the_models_own(command, run):
    flags, top = ("evaluate", f"--model_dir={run}", "--bootstrap=0"), run / "evaluation"
    command(*flags, "--max_records=5")
    sampled = (top / "metrics.json").read_bytes()
    command(*flags)
    assert (top / "metrics.earlier-1.json").read_bytes() == sampled
    before = files_in(top)
    for other in ("image_size=48", "image_size=48", "checkpoint=1", "threshold_prior=0.0"):
        command(*flags, f"--{other}")
        assert (top / other / "thresholds.json").is_file()
    with pytest.raises(UserError, match="not for image_size=48"):
        command(*flags, "--image_size=48", f"--output={top}")
    own = json.loads((run / "settings.json").read_text())["image_size"]
    command(*flags, f"--image_size={own}", "--checkpoint=2")
    assert before.items() <= files_in(top).items()
    assert len(list(top.glob("*=*"))) == 3


def test_edited_thresholds_stay_and_those_of_an_earlier_release_are_kept_as_a_copy(command, run):
    flags, path = ("evaluate", f"--model_dir={run}", "--bootstrap=0"), run / "evaluation/thresholds.json"
    command(*flags)
    edited = path.read_text() + "\n"
    path.unlink()  # as editors do
    path.write_text(edited)
    with pytest.raises(UserError, match=r"thresholds\.json has changed"):
        command(*flags)
    command(*flags, f"--thresholds={path}")
    forget_marks(run)
    command(*flags)
    assert path.with_name("thresholds.earlier-1.json").read_text() == edited
    assert not path.with_name("scores.earlier-1.csv").exists()  # it was the same


def test_a_page_of_curves_alone_never_replaces_a_whole_one(command, run):
    flags = ("report", f"--model_dir={run}", "--mistakes=0")
    assert command(*flags, "--curves_only") == command(*flags) == f"{run}/report.html\n"
    whole, settings = (run / "report.html").read_bytes(), json.loads((run / "settings.json").read_text())
    (run / "settings.json").write_text(json.dumps(settings | {"data_dir": str(run / "gone")}))
    assert command(*flags) == f"{run}/report-curves_only.html\n"
    assert (run / "report.html").read_bytes() == whole
    assert len(list(run.glob("*.html"))) == 2


def test_pictures_of_one_name_keep_a_heat_map_each(command, model_dir, photos, tmp_path):
    for folder, photo in zip("ab", photos[::2], strict=False):
        (tmp_path / folder).mkdir()
        shutil.copy(photo, tmp_path / folder / "1.jpg")
    drawn = [command("explain", f"--model_dir={model_dir}", path) for path in ("a/1.jpg", "b/1.jpg", "./b")]
    assert [Path(line.split("\t")[1]).name for line in drawn] == ["1.heat.png", "1-2.heat.png", "1-2.heat.png"]


def test_what_is_left_of_a_run_outlasts_a_new_one(command, run, shapes):
    command("evaluate", f"--model_dir={run}")
    *older, newest = sorted(run.glob("step-*.safetensors"))
    best = newest.rename(run / "best.safetensors").read_bytes()
    for path in older:
        path.unlink()
    with pytest.raises(UserError, match="checkpoint is gone"):
        command("fit", f"--data_dir={shapes}", f"--model_dir={run}")
    train_here(shapes, run, max_iter=1, cache_features=True, loss="bce")
    assert (run / "best.earlier-1.safetensors").read_bytes() == best


def test_results_belong_to_their_model_and_survive_its_copying(command, run, tmp_path):
    for flags in ([], ["--image_size=40"], ["--output=results"]):
        command("evaluate", f"--model_dir={run}", *flags)
    copy = shutil.copytree(run, tmp_path / "copy", copy_function=shutil.copyfile)
    command("evaluate", f"--model_dir={copy}", "--image_size=40")
    with pytest.raises(UserError, match="was written for model_dir=run"):
        command("evaluate", f"--model_dir={copy}", "--output=results")


def test_records_are_inputs_too(command, run, shapes, tmp_path):
    records = shutil.copytree(shapes / "val", tmp_path / "val")
    with pytest.raises(UserError, match="never replaced"):
        command("report", f"--model_dir={run}", f"--data_dir={records}", "--output=val/manifest.json", "--overwrite")
