import csv
import io
import json
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy.special import expit, softmax

import resnet
from resnet import images
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.images.views import on_side, original_view
from resnet.inputs.viewing import evaluation_view
from resnet.model.network import Network
from tests.data_support import numbered_list
from tests.learners import formula_weights
from tests.support import environment, run_resnet, shared_data
from tests.weights import write_bundle, write_checkpoint


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_api_takes_paths_bytes_and_pixels(model, photos):
    path = photos[1]
    pixels = np.asarray(Image.open(path))
    scores = model.scores([path, str(path), path.read_bytes(), pixels, photos[0]], batch_size=2)
    np.testing.assert_allclose(scores[:4], np.repeat(model.scores(path), 4, axis=0), atol=1e-5)
    np.testing.assert_allclose(scores[:2], model.scores(np.stack([pixels, pixels])), atol=1e-5)
    assert np.abs(scores[0] - scores[4]).max() > 0.1
    assert (model.features(pixels).shape, model.features([]).shape, model.scores([]).shape) == (
        (1, 64),
        (0, 64),
        (0, 8),
    )
    assert type(model) is resnet.Model


@pytest.mark.parametrize("view", ["crop", "squash", "pad", "squash-landscape"])
def test_pictures_that_are_resized_together_or_not_at_all_get_the_view_of_evaluation(view, model_dir, monkeypatch):
    sizes = [(32, 32), (50, 20), (200, 150), (32, 32), (20, 50), (50, 20), (32, 32)]
    pictures = [np.random.default_rng(n).integers(0, 256, (*size, 3), np.uint8) for n, size in enumerate(sizes)]
    model, seen = resnet.load_model(model_dir, view=view, interpolation="bicubic"), []
    monkeypatch.setattr(Network, "infer", lambda _, views: seen.append(views) or np.zeros((2, len(views), 8)))
    model.scores(pictures)
    np.testing.assert_array_equal(seen[0], [evaluation_view(tf.constant(each), model.spec) for each in pictures])
    if view == "squash-landscape":
        turned = [np.rot90(evaluation_view(tf.constant(pictures[n]), on_side(model.spec))) for n in (1, 2, 5)]
        np.testing.assert_array_equal(seen[1], turned)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_a_pillow_image_scores_as_its_file_does(mode, model, photos, tmp_path):
    picture, exif, path = Image.open(photos[1]).convert(mode), Image.Exif(), tmp_path / "picture.png"
    if mode.endswith("A"):
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    exif[0x0112] = 6
    more = {"transparency": picture.getpixel((0, 0))} if mode in ("P", "RGB") else {}
    picture.save(path, "JPEG" if mode == "CMYK" else "PNG", exif=exif, **more)
    np.testing.assert_array_equal(model.scores(Image.open(path)), model.scores(path))


def test_a_small_table_is_no_reason_to_doubt_the_models_classes(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)
    caplog.set_level(logging.WARNING, "resnet")
    spec = ModelSpec(depth=18, width=1, class_num=30, image_size=32)
    model = resnet.load_model(write_checkpoint(tmp_path / "run", spec, formula_weights(spec)))
    assert model.evaluate(numbered_list(tmp_path, 20, classes=30))["images"] == 20
    assert "a class of its own" not in caplog.text


def test_the_api_refuses_what_is_no_picture(model, photos):
    for picture, message in ((photos[0].with_name("no.jpg"), "no.jpg"), (b"text", "picture 1"), (np.ones(3), "uint8")):
        with pytest.raises(UserError, match=message):
            model.predict([photos[0], picture])


def test_top_k_and_threshold(model, photos):
    scores = model.scores(photos[0])[0]
    order = np.argsort(-scores).tolist()
    cut = float(scores[order[5:7]].mean())
    for options, count in (({}, 5), ({"top_k": 99}, 8), ({"threshold": cut}, 6), ({"threshold": cut, "top_k": 2}, 2)):
        [labels] = model.predict(photos[0], **options)
        assert [label.index for label in labels] == order[:count]
        assert [label.name for label in labels] == [model.class_names[index] for index in order[:count]]
        assert [label.score for label in labels] == pytest.approx(scores[order[:count]])


def test_every_format_holds_the_same_predictions(command, model, model_dir, photos, tmp_path):
    expected = model.predict(photos, top_k=2)
    common = ("predict", f"--model_dir={model_dir}", "--top_k=2", photos[0].parent)
    assert command(*common).splitlines() == [
        f"{path}\t{first.name}: {first.score:.4f}\t{second.name}: {second.score:.4f}"
        for path, (first, second) in zip(photos, expected, strict=True)
    ]
    flat = [
        (str(path), one.index, one.name, one.score) for path, row in zip(photos, expected, strict=True) for one in row
    ]
    lines = json_lines(command(*common, "--format=jsonl"))
    assert [(line["path"], *one.values()) for line in lines for one in line["predictions"]] == flat
    assert command(*common, "--output=new/out.csv") == ""
    rows = csv.DictReader(io.StringIO((tmp_path / "new/out.csv").read_text()))
    assert [(row["path"], int(row["index"]), row["name"], float(row["score"])) for row in rows] == flat


def test_names_stay_text(command, model_dir, photos, tmp_path):
    odd = os.fsdecode(b"=1+1\n\xe9.jpg")
    shutil.copy(photos[0], tmp_path / odd)
    (tmp_path / "names.txt").write_text("".join(f"@SUM({index})\n" for index in range(8)))
    common = ("predict", f"--model_dir={model_dir}", "--dictionary=names.txt", odd)
    _, *rows = csv.reader(io.StringIO(command(*common, "--format=csv", "--top_k=1")))
    assert [(row[0], row[3][:5]) for row in rows] == [(f"'{odd}", "'@SUM")]
    assert command(*common, "--threshold=1") == odd.replace("\n", "\\n") + "\n"


@pytest.mark.slow
def test_unreadable_images_are_reported_and_the_rest_go_on(model_dir, photos, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(photos[3].read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    listed = ["cut.jpg", "empty.png", photos[0], "gone.jpg", photos[1]]
    done = subprocess.run(
        [sys.executable, "-m", "resnet", "predict", f"--model_dir={model_dir}", "--list=-", "--batch_size=2"],
        input="".join(f"{path}\n" for path in listed),
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert [line.split("\t")[0] for line in done.stdout.splitlines()] == [str(photos[0]), str(photos[1])]
    model_line, lacking, *complaints, total, _ = done.stderr.splitlines()
    assert "8 classes, sigmoid" in model_line and "cannot flag unfamiliar" in lacking
    assert [line.split(": ")[1] for line in complaints] == [f"cannot read {listed[place]}" for place in (0, 1, 3)]
    assert total.endswith("3 unreadable")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no images are named"),
        (["gone.jpg"], "none of the 1 images"),
        (["."], "no images were found"),
        (["--list=gone.txt"], "does not exist"),
        (["--list=kept.txt"], "also an input"),
        (["a.jpg", "--dictionary=two.txt"], "names 2 classes, but the model has 8"),
        (["a.jpg", "--thresholds=two.txt"], "not a file of thresholds"),
        (["a.jpg", "--output=kept.txt/below"], "cannot write"),
    ],
)
def test_a_mistake_leaves_earlier_results_whole(arguments, message, command, model_dir, tmp_path):
    (tmp_path / "kept.txt").write_text("earlier")
    (tmp_path / "two.txt").write_text("cat\ndog\n")
    with pytest.raises(UserError, match=message):
        command("predict", f"--model_dir={model_dir}", "--output=kept.txt", "--overwrite", *arguments)
    assert (tmp_path / "kept.txt").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.txt", "two.txt"]


def test_features_as_text_and_numpy(command, model, model_dir, photos, tmp_path):
    expected, names = model.features(photos), list(map(str, photos))
    common = ("features", f"--model_dir={model_dir}", "--max_rejects=0.2", photos[0], "gone.jpg", *photos[1:])
    paths, numbers = zip(*(line.split("\t") for line in command(*common).splitlines()), strict=True)
    assert list(paths) == names
    np.testing.assert_array_equal(np.loadtxt(numbers, np.float32), expected)
    command(*common, "--output=f.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "f.npy"), expected, strict=True)
    assert (tmp_path / "f.paths.txt").read_text().splitlines() == names
    command(*common, "--output=f.npz", "--batch_size=2")
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], expected, atol=1e-5)
    assert np.load(tmp_path / "f.npz")["paths"].tolist() == names


def resized_then_cropped(pixels):
    height, width = (side / min(pixels.shape[:2]) * 256 for side in pixels.shape[:2])
    top, left = int((height - 224) / 2), int((width - 224) / 2)
    return tf.image.resize(pixels, [int(height), int(width)]).numpy()[top : top + 224, left : left + 224]


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (256, 256), (20, 31), (1, 3)])
def test_the_originals_view_is_a_resize_then_a_crop(shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    np.testing.assert_allclose(original_view(pixels, 224), resized_then_cropped(pixels), atol=0.53)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_originals_flags_give_its_formats(multi_label, command, photos, tmp_path):
    spec = ModelSpec(depth=50, width=2, class_num=7)
    counters = {name: np.zeros(7, np.float32) for name in ("Variable", "Variable_1") if multi_label}
    write_bundle(tmp_path / "resnet.ckpt", formula_weights(spec) | counters)
    (tmp_path / "list.txt").write_text(f"{photos[0]} 3\n{photos[3]}\t6\n")
    (tmp_path / "names.txt").write_text("".join(f"{index}\tkind\t{'abcdefg'[index]}\n" for index in range(7)))
    views = [resized_then_cropped(np.asarray(Image.open(photos[place]))) for place in (0, 3)]
    features, logits = Network(spec, formula_weights(spec)).infer(np.floor(np.stack(views) + 0.5))
    scores = expit(logits) if multi_label else softmax(logits, axis=1)

    command("predict", "--images=list.txt", "--top_k_pred=2", "--model_dir=resnet.ckpt", "--dictionary=names.txt")
    assert (tmp_path / "label_pred.txt").read_text() == "".join(
        f"+++ the predictions of {path} is:\n"
        + "".join(f"{index} kind {'abcdefg'[index]}: {row[index]:.3f}\n" for index in np.argsort(-row)[:2])
        for path, row in zip((photos[0], photos[3]), scores, strict=True)
    )
    unused = ("--resnet_size=50", "--data_format=NCHW", "--visiable_gpu=0")
    command("features", *unused, "--pretrain_ckpt=resnet.ckpt", "--result=out.txt", "--images=list.txt")
    rows = [line.split("\t") for line in (tmp_path / "out.txt").read_text().splitlines()]
    assert [row[:2] for row in rows] == [[str(photos[0]), "3"], [str(photos[3]), "6"]]
    np.testing.assert_allclose(np.loadtxt([row[2] for row in rows]), features, atol=2e-4)


def test_a_turned_photograph_is_seen_upright(model, photos):
    upright, exif, turned = Image.open(photos[3]), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(turned, "JPEG", exif=exif, quality=100, subsampling=0)
    scores = model.scores([photos[3], turned.getvalue(), np.rot90(np.asarray(upright))])
    assert np.abs(scores[0] - scores[1]).max() < 0.02 < np.abs(scores[0] - scores[2]).max()


def test_awkward_images_are_seen_as_a_viewer_shows_them(command, model, model_dir):
    folder = shared_data("awkward-images")
    lines = json_lines(command("predict", f"--model_dir={model_dir}", "--format=jsonl", "--top_k=8", folder))
    unread = {path.name for path in folder.glob("*/*.*")} - {line["path"].split("/")[-1] for line in lines}
    assert unread == {"16bit.cropped.tif"}  # so dark that it needs --pixel_range
    found = [[one["score"] for one in sorted(line["predictions"], key=lambda one: one["index"])] for line in lines]
    shown = (images.decode((folder / line["path"]).read_bytes()) for line in lines)
    np.testing.assert_allclose(found, model.scores(shown), atol=1e-3)


@pytest.mark.parametrize("name", ["evaluate", "predict", "features", "export", "report"])
def test_help_loads_no_tensorflow(name):
    done = run_resnet(name, "--help", env={"PYTHONPROFILEIMPORTTIME": 1})
    assert "--model_dir" in done.stdout
    assert "resnet.cli.flags" in done.stderr
    assert "tensorflow" not in done.stderr
