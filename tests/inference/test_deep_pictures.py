"""The bands and the scale go from a set, through its records and the checkpoint, to every use of the model."""

import dataclasses
import json
import re
import shutil

import numpy as np
import onnxruntime
import PIL.ImageOps
import pytest
import tensorflow as tf

import resnet
from resnet.checkpoints import folder
from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.config.pictures import AS_FILES_SAY, PictureSettings, RgbConversion
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.export.graph_decoding import decode_upright
from resnet.images import decode
from resnet.inference import scoring, splits
from resnet.inputs.pipeline import evaluation_batches
from resnet.model.pretrained import load_weights
from resnet.records import open_splits
from tests.data_support import built, opened, picture, write_shard
from tests.deep_pictures import bands_tiff, filled, png, ramp, tiff
from tests.runs import assert_same_checkpoint, train_here
from tests.support import ROOT
from tests.weights import write_checkpoint

TWELVE_BITS = (("uint16", (0, 4095)),)
SATELLITE = RgbConversion((4, 3, 2), TWELVE_BITS)


def scene(seed):
    """A file of five bands in 12 bits, and what bands 4, 3 and 2 show."""
    shown = decode(picture(seed, (40, 36)))
    deep = (shown * (4095 / 255)).round().astype("u2")
    return bands_tiff(np.dstack([deep[..., 0] // 9, deep[..., ::-1], deep[..., 1] // 5])), shown


def listed(folder, files):
    folder.mkdir()
    for number, data in enumerate(files):
        (folder / f"{number}.tif").write_bytes(data)
    (folder / "list.txt").write_text("".join(f"{number}.tif\t{number % 2}:1\n" for number in range(len(files))))
    return folder / "list.txt"


def foreign(folder, files, classes=2):
    write_shard(folder / "0.tfrecords", [{"image": data, "label": n % classes} for n, data in enumerate(files)])
    return folder


def stored(dataset):
    records = sorted(map(dataset.read, range(len(dataset))), key=lambda record: record.name)
    return [decode(record.image, dataset.pending_conversion) for record in records]


@pytest.fixture(scope="module")
def satellite_dir(tmp_path_factory, model_dir):
    model = load_weights(model_dir)
    spec = dataclasses.replace(model.spec, conversion=SATELLITE)
    return write_checkpoint(tmp_path_factory.mktemp("satellite"), spec, model.weights)


def test_a_build_has_one_scale_which_the_next_split_takes(tmp_path):
    train = built(listed(tmp_path / "a", [png(ramp(4095)), png(ramp(803))]), tmp_path / "out/train")
    assert [pixels.max() for pixels in stored(train)] == [255, 50]
    assert train.conversion == RgbConversion((), TWELVE_BITS)

    dim = listed(tmp_path / "b", [png(ramp(803))] * 2)
    assert stored(built(dim, tmp_path / "out/val"))[0].max() == 50
    assert stored(built(dim, tmp_path / "alone"))[0].max() == 200
    with pytest.raises(UserError, match="--overwrite"):
        built(dim, tmp_path / "alone", pixel_range="12bit")

    shutil.rmtree(tmp_path / "out/val")
    (tmp_path / "alone").rename(tmp_path / "out/val")
    with pytest.raises(UserError, match="val was built with --pixel_range=0,1023.*again with --pixel_range=0,4095"):
        open_splits(tmp_path / "out", RecordSettings(), World())


def test_a_build_asks_for_bands_and_applies_them_once(tmp_path):
    labels = listed(tmp_path / "in", [tiff(filled((20, 50, 80, 15)), photometric="rgb")] * 3)
    with pytest.raises(UserError, match="an alpha band.*--bands=1,2,3"):
        built(labels, tmp_path / "pale")
    pale = built(labels, tmp_path / "pale", bands="rgba")
    assert (stored(pale)[0][0, 0].tolist(), pale.conversion.flags()) == ([241, 243, 245], "--bands=rgba")

    assert stored(built(labels, tmp_path / "out", bands="4,1,2"))[0][0, 0].tolist() == [15, 20, 50]
    assert stored(opened(tmp_path / "out", bands="4,1,2"))[0][0, 0].tolist() == [15, 20, 50]
    with pytest.raises(UserError, match="built with --bands=4,1,2, but the flags say --bands=1,2,3"):
        opened(tmp_path / "out", bands="1,2,3")


def test_other_peoples_records_train_as_their_rendered_pictures_do(tmp_path):
    files, shown = zip(*map(scene, range(8)), strict=True)
    deep, plain = foreign(tmp_path / "deep", files), foreign(tmp_path / "plain", list(map(png, shown)))
    train_here(plain, tmp_path / "expected", max_iter=2, recompute_bn=0)
    train_here(deep, tmp_path / "run", max_iter=1, recompute_bn=0, bands="4,3,2")
    with pytest.raises(UserError, match="cannot resume.*began with --bands=4,3,2 --pixel_range=0,4095"):
        train_here(deep, tmp_path / "run", max_iter=2, pixel_range="14bit")
    train_here(deep, tmp_path / "run", max_iter=2, recompute_bn=0)
    assert_same_checkpoint(tmp_path / "run", tmp_path / "expected")
    assert folder.read_newest(tmp_path / "run").spec.conversion == SATELLITE
    assert folder.read_newest(tmp_path / "expected").spec.conversion == AS_FILES_SAY


def test_a_run_that_began_with_ambiguous_pictures_resumes_once_a_flag_confirms_them(tmp_path, monkeypatch):
    records = foreign(tmp_path / "records", [bands_tiff(decode(picture(n))[..., [0, 1, 2, 0]]) for n in range(8)])
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("resnet.images.raster._check_bands", lambda *_: None)
        train_here(records, tmp_path / "expected", max_iter=2, recompute_bn=0)
        train_here(records, tmp_path / "run", max_iter=1, recompute_bn=0)
    with pytest.raises(UserError, match="--bands"):
        train_here(records, tmp_path / "run", max_iter=2, recompute_bn=0)
    train_here(records, tmp_path / "run", max_iter=2, recompute_bn=0, bands="1,2,3")
    assert_same_checkpoint(tmp_path / "run", tmp_path / "expected")


def test_prediction_sees_what_training_saw(satellite_dir, model, command, tmp_path):
    data, shown = scene(1)
    expected = model.scores(shown)
    np.testing.assert_array_equal(resnet.load_model(satellite_dir).scores(data), expected)
    with pytest.raises(UserError, match="more bands or pages.*--bands"):
        model.scores(data)

    (tmp_path / "a.tif").write_bytes(data)
    answer = command("predict", f"--model_dir={satellite_dir}", "--format=jsonl", "--bands=2,3,4", "a.tif")
    best = json.loads(answer)["predictions"][0]["score"]
    assert best == pytest.approx(model.scores(np.ascontiguousarray(shown[..., ::-1])).max(), abs=1e-4)


def test_evaluation_takes_the_models_scale_and_not_the_sets(satellite_dir, model_dir, command, tmp_path):
    dim = [bands_tiff(np.full((40, 40, 4), 803, "u2"))] * 2
    with pytest.raises(UserError, match="would come out dark.*--pixel_range=0,1023"):
        command("evaluate", f"--model_dir={model_dir}", f"--data_dir={foreign(tmp_path / 'dim', dim)}", "--output=out")
    for source, flags, level in ((satellite_dir, {}, 50), (model_dir, {"bands": "1", "pixel_range": "16bit"}, 3)):
        config = EvaluateConfig(model_dir=source, data_dir=tmp_path / "dim", **flags)
        task = scoring.prepare(config, {}, splits.find_split(config, {}), World())
        [batch] = evaluation_batches(task.dataset, World(), task.model.spec, 2)
        assert (batch.images == level).all()

    built(listed(tmp_path / "in", dim), tmp_path / "own", bands="4,3,2", class_num=8)
    with pytest.raises(UserError, match="built with --pixel_range=0,1023, but the model has --pixel_range=0,4095"):
        command("evaluate", f"--model_dir={satellite_dir}", "--data_dir=own", "--output=results")


@pytest.mark.parametrize("flags", [{"pixel_range": "100,3000"}, {"pixel_range": "12bit", "bands": "3,1,1"}])
def test_the_saved_models_decoder_agrees(flags):
    conversion, colour = PictureSettings(**flags).conversion, np.dstack([ramp(4095), ramp(900), ramp(2000)])
    files = [png(colour), png(np.dstack([colour, ramp(65535)])), png(filled((20, 50, 80, 15)))]
    for data in files if "bands" in flags else [*files, png(ramp(4095))]:
        found = decode_upright(tf.constant(data), conversion).numpy()
        assert np.abs(found.astype(int) - decode(data, conversion)).max() <= 1


@pytest.mark.parametrize("flags", [[], ["--pixel_range=12bit"]])
def test_the_docs_onnx_example_shows_what_predict_does(flags, model_dir, command, tmp_path):
    command("export", f"--model_dir={model_dir}", "--output=model.onnx", *flags)
    example = re.search(r"## ONNX\s+```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    conversion = PictureSettings(pixel_range="12bit" if flags else None).conversion
    for data in (png(ramp(4200 if flags else 60000)), tiff(ramp(1, "f4")), png(filled((20, 50, 80, 15))), picture()):
        (tmp_path / "a.jpg").write_bytes(data)
        exec(example, names := {"json": json, "numpy": np, "onnxruntime": onnxruntime, "PIL": PIL})
        assert np.abs(names["pixels"].astype(int) - decode(data, conversion)).max() <= 1
