"""A model that knows pictures of one shape also tries one of the other shape on either side, wherever it runs."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from resnet import load_model
from resnet.comm.world import World
from resnet.evaluation.run import evaluate
from resnet.images import decode
from resnet.images.views import squash_for
from resnet.model.network import Network
from resnet.model.pretrained import load_weights
from tests.data_support import opened, picture, write_shard
from tests.deep_pictures import png
from tests.weights import write_checkpoint

WIDE = decode(picture(1, (60, 90)))[:50, :60] // 2 + np.linspace(0, 127, 60, dtype=np.uint8)[:, None]
PICTURES = [WIDE, np.rot90(WIDE), WIDE[:, :48], np.rot90(WIDE[:30], -1)]
ARE_ODD = {"squash-landscape": [False, True, False, True], "squash-portrait": [True, False, False, False]}


@pytest.fixture(scope="module", params=[("squash-landscape", "40x24", "horizontal"), ("squash-portrait", 32, "none")])
def folders(request, tmp_path_factory, model_dir):
    """The model, and the same with the plain view."""
    (view, size, flips), model = request.param, load_weights(model_dir)
    spec = dataclasses.replace(model.spec, eval_size=size, eval_flips=flips, interpolation="bicubic")
    specs = (dataclasses.replace(spec, view=name) for name in (view, "squash"))
    return [write_checkpoint(tmp_path_factory.mktemp("turned"), each, model.weights) for each in specs]


def test_only_a_picture_of_the_other_shape_is_also_turned(folders):
    model, plain = map(load_model, folders)
    np.testing.assert_allclose(model.features(PICTURES), plain.features(PICTURES), atol=1e-5)
    for pixels, found, is_odd in zip(PICTURES, model.scores(PICTURES), ARE_ODD[model.spec.view], strict=True):
        each = plain.scores([np.rot90(pixels, turns) for turns in (0, 1, -1)]).astype(float)
        best = tf.sigmoid((np.log(each / (1 - each)) - [[0], [0.5], [0.5]]).max(axis=0)).numpy()
        assert np.abs(best - each[0]).max() > 0.02 or not is_odd
        np.testing.assert_allclose(found, best if is_odd else each[0], atol=0.004)


def test_a_heat_map_is_from_the_view_that_gave_the_score(folders):
    model, plain = map(load_model, folders)
    pixels, classes, winners = PICTURES[ARE_ODD[model.spec.view].index(True)], range(model.spec.class_num), set()
    each = {turns: plain.explain(np.rot90(pixels, turns), classes=classes)[0] for turns in (0, 1, -1)}
    for place, found in enumerate(model.explain(pixels, classes=classes)[0]):
        is_turned = found.score > each[0][place].score + 1e-5
        winners.add(turns := max((1, -1), key=lambda turns: each[turns][place].score) if is_turned else 0)
        np.testing.assert_allclose(np.rot90(found.heat, turns), each[turns][place].heat, atol=0.05)
    assert len(winners) > 1


def test_evaluate_explain_and_both_exports_agree_with_predict(folders, command, tmp_path):
    model, files = load_model(folders[0]), list(map(png, PICTURES))
    expected = model.scores(files)

    write_shard(tmp_path / "records/0.tfrecords", [{"image": data, "label": 0} for data in files])
    dataset, logits = opened(tmp_path / "records", class_num=model.spec.class_num), []
    predictor = Network.frozen(model.spec, load_weights(folders[0]).weights)
    evaluate(predictor, dataset, World(), 3, on_batch=lambda found, _: logits.extend(found))
    np.testing.assert_allclose(tf.sigmoid(logits), expected, atol=1e-4)

    for pixels, scores, [best] in zip(PICTURES, expected, model.explain(files, top_k=1), strict=True):
        assert best.score == pytest.approx(scores.max(), abs=1e-4)
        assert best.heat.shape == pixels.shape[:2]

    for output in ("saved", "m.onnx"):
        command("export", f"--model_dir={folders[0]}", f"--output={output}")
    saved = tf.saved_model.load("saved")
    np.testing.assert_allclose(saved(files)["scores"], expected, atol=1e-4)
    np.testing.assert_allclose(saved(files[2:3])["scores"], expected[2:3], atol=1e-4)
    onnx.checker.check_model("m.onnx", full_check=True)
    session = onnxruntime.InferenceSession("m.onnx")
    found = [session.run(["scores"], {"images": np.stack([~pixels, pixels])})[0][1] for pixels in PICTURES]
    np.testing.assert_allclose(found, expected, atol=5e-3)
    for features in (saved(files)["features"][1], session.run(["features"], {"images": PICTURES[1][None]})[0][0]):
        np.testing.assert_allclose(features, model.features(files[1])[0], atol=0.02)


@pytest.mark.parametrize(
    ("sizes", "view"),
    [
        ([(128, 192), (300, 400), (100, 99)], "squash-landscape"),
        ([(192, 128)], "squash-portrait"),
        ([(128, 192)] * 99 + [(192, 128)], "squash"),
        ([(160, 160), (160, 161), (128, 192)], "squash"),
    ],
)
def test_a_set_gets_such_a_view_if_it_has_one_shape(sizes, view):
    assert squash_for(sizes) == view
