"""`resnet export --quantize=int8`, as a user meets it."""

import json
import shutil
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from resnet.comm.world import World
from resnet.config.export import ExportConfig
from resnet.errors import UserError
from resnet.export.int8 import Comparison, open_records, report
from resnet.inputs.viewing import evaluation_view
from resnet.prepare import BuildSettings, build
from resnet.splits.runs import divide
from tests.data_support import opened
from tests.weights import write_records

INT8 = "--output=m.onnx", "--quantize=int8"


@pytest.fixture
def run_on(model_dir, tmp_path):
    """Makes a run that says it was trained with these settings."""

    def make(data_dir, **settings):
        run = shutil.copytree(model_dir, tmp_path / "run")
        (run / "settings.json").write_text(json.dumps({"data_dir": str(data_dir), **settings}))
        return run

    return make


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


def logits(path, pictures):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(["logits"], {"images": picture[None]})[0] for picture in pictures])


def names(dataset):
    return {dataset.read(number).name for number in range(len(dataset))}


def test_the_reported_figures_are_those_of_the_files(command, run_on, shapes, model, val_set, caplog):
    caplog.set_level("INFO", "resnet")
    flags = f"--model_dir={run_on(shapes)}", "--resize=false"
    command("export", *flags, "--output=float.onnx")
    command("export", *flags, *INT8)
    paths, truth = val_set
    views = [evaluation_view(np.asarray(Image.open(path)), model.spec).numpy() for path in paths]
    exact, rounded = (average_precision_score(truth, logits(name, views)) for name in ("float.onnx", "m.onnx"))
    assert exact != rounded
    assert metadata("m.onnx")["quantization"] == {
        "type": "int8",
        "calibration_images": 44,
        "validation_images": 21,
        "float_mAP": pytest.approx(exact),
        "int8_mAP": pytest.approx(rounded),
        "points_lost": pytest.approx(100 * (exact - rounded), abs=0.005),
    }
    assert f"{100 * exact:.2f} in float, {100 * rounded:.2f} in int8" in caplog.text


@pytest.mark.parametrize("flags", [["--eval_flips=horizontal"], ["--resize=false"]])
def test_int8_stands_in_for_the_float_file(flags, command, model_dir, shapes, val_set):
    command("export", f"--model_dir={model_dir}", *flags, "--output=float.onnx")
    command("export", f"--model_dir={model_dir}", *flags, *INT8, f"--data_dir={shapes}", "--max_records=5")
    exact, rounded, about = onnx.load("float.onnx"), onnx.load("m.onnx"), metadata("m.onnx")
    onnx.checker.check_model(rounded, full_check=True)
    assert (rounded.graph.input, rounded.graph.output) == (exact.graph.input, exact.graph.output)
    assert (rounded.opset_import, rounded.ir_version) == (exact.opset_import, exact.ir_version)
    assert about.pop("quantization")["validation_images"] == 5
    assert about == metadata("float.onnx")
    size = (32, 32) if "--resize=false" in flags else (50, 40)
    pictures = [np.asarray(Image.open(path).resize(size)) for path in val_set[0]]
    expected = logits("float.onnx", pictures)
    assert (logits("m.onnx", pictures) - expected).std() < 0.3 * expected.std(axis=0).mean()


def test_calibration_leaves_out_the_fraction_that_the_run_held_out(run_on, shapes, model):
    config = ExportConfig(model_dir=str(run_on(shapes / "train", val_fraction=0.25)), output="m.onnx", quantize="int8")
    records = open_records(config, model.spec)
    trained_on, held_out = divide({"train": opened(shapes / "train")}, {"val_fraction": 0.25}, World()).values()
    assert (names(records.calibration), names(records.validation)) == (names(trained_on), names(held_out))


def test_calibration_leaves_out_the_runs_fold_and_the_test_set(run_on, shapes, model, tmp_path):
    pictures = shapes / "pictures"
    lists = {"list": pictures / "train.txt", "test_list": pictures / "val.txt"}
    build(BuildSettings(**lists, dictionary=pictures / "dictionary.txt", folds=2, output=tmp_path / "set", workers=1))
    config = ExportConfig(model_dir=str(run_on(tmp_path / "set", fold=1)), output="m.onnx", quantize="int8")
    records = open_records(config, model.spec)
    listed = {line.split("\t")[0] for line in lists["list"].read_text().splitlines()}
    assert len(records.validation) == 23
    assert names(records.calibration) == listed - names(records.validation)


def test_a_test_set_does_not_replace_validation(command, run_on, shapes, tmp_path, caplog):
    shutil.copytree(shapes / "train", tmp_path / "set/train")
    shutil.copytree(shapes / "val", tmp_path / "set/test")
    command("export", f"--model_dir={run_on(tmp_path / 'set')}", *INT8, "--calibration_records=3")
    assert "has no validation set" in caplog.text
    about = metadata("m.onnx")["quantization"]
    assert (about["calibration_images"], about["validation_images"], about["points_lost"]) == (3, 0, None)


def test_damaged_and_unlabelled_records_give_no_figure(command, model_dir, photos, tmp_path, caplog):
    nothing = np.zeros(8)
    write_records(tmp_path / "set/train", [(photos[0].read_bytes(), nothing + 1), (b"damaged", nothing + 1)])
    write_records(tmp_path / "set/val", [(photos[0].read_bytes(), nothing)])
    command("export", f"--model_dir={model_dir}", *INT8, "--data_dir=set")
    assert "1 of 2 records could not be read" in caplog.text
    assert "no validation picture has a label" in caplog.text
    about = metadata("m.onnx")["quantization"]
    assert (about["calibration_images"], about["points_lost"]) == (1, None)


@pytest.mark.parametrize(("int8_map", "warns"), [(0.92, False), (0.895, False), (0.8949, True)])
def test_a_loss_of_over_half_a_point_is_warned_of(int8_map, warns, command, caplog):
    report(Comparison(100, 0.9, int8_map))
    assert ("WARNING: int8 loses" in caplog.text) == warns


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize=int8 --format=savedmodel", "for ONNX only"),
        ("--quantize=int8", "which records to calibrate on; give --data_dir"),
        ("--quantize=int8 --data_dir={shapes}/val", "no training records to calibrate on, only val"),
    ],
)
def test_a_mistake_leaves_the_earlier_file(flags, message, command, model_dir, shapes, tmp_path):
    (tmp_path / "m.onnx").write_text("earlier")
    with pytest.raises(UserError, match=message):
        command(
            "export", f"--model_dir={model_dir}", "--output=m.onnx", "--overwrite", *flags.format(shapes=shapes).split()
        )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.onnx": "earlier"}


def test_a_missing_runtime_names_the_extra(command, model_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match=r"onnxruntime is not installed.*\[onnx\]"):
        command("export", f"--model_dir={model_dir}", *INT8)


def test_an_unusable_temporary_folder_is_not_blamed_on_the_output(command, run_on, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="set TMPDIR"):
        command("export", f"--model_dir={run_on(shapes)}", *INT8, "--calibration_records=1")
