import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from resnet import load_model
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.export.description import DESCRIPTION, replacing_export
from resnet.inputs.viewing import evaluation_view
from tests.support import run
from tests.weights import write_checkpoint

WITHOUT_US = """
import json, sys
sys.modules["resnet"] = None  # any import of the package now fails
exported, *paths = sys.argv[1:]
"""
USE_SAVED_MODEL = """
import tensorflow as tf
model = tf.saved_model.load(exported)
found = model.signatures["serving_default"](images=tf.constant([open(path, "rb").read() for path in paths]))
assert (model([open(paths[0], "rb").read()])["top_names"] == found["top_names"][:1]).numpy().all()
names = [name.decode() for name in model.signatures["class_names"]()["class_names"].numpy()]
best = [row[0].decode() for row in found["top_names"].numpy()]
print(json.dumps([names, best, found["scores"].numpy().tolist(), found["features"].numpy().tolist()]))
"""
USE_ONNX = """
import numpy, onnxruntime, PIL.Image
session = onnxruntime.InferenceSession(exported)
names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
found = [session.run(["scores", "features"], {"images": numpy.asarray(PIL.Image.open(path))[None]}) for path in paths]
scores, features = (numpy.concatenate(parts) for parts in zip(*found))
print(json.dumps([names, [names[row.argmax()] for row in scores], scores.tolist(), features.tolist()]))
"""


@pytest.fixture(scope="module")
def standard_dir(tmp_path_factory, lively_weights):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    body = {"architecture": "v1.5", "depth": 50, "width": 4, "mean": mean, "std": std, "batch_norm_epsilon": 1e-3}
    spec = ModelSpec(**body, class_num=3, class_names=("é", "b", "c"), activation="softmax", image_size=33, eval_crop=1)
    return write_checkpoint(tmp_path_factory.mktemp("standard"), spec, lively_weights(spec))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["model_dir", "standard_dir"])
@pytest.mark.parametrize("output", ["saved", "m.onnx"])
def test_an_export_predicts_as_we_do_without_us(source, output, request, command, photos, tmp_path):
    folder, use = request.getfixturevalue(source), USE_SAVED_MODEL if output == "saved" else USE_ONNX
    command("export", f"--model_dir={folder}", f"--output={output}")
    done = run([sys.executable, "-c", WITHOUT_US + use, tmp_path / output, *photos], env={"TF_CPP_MIN_LOG_LEVEL": 0})
    assert [line for line in done.stderr.splitlines() if line.startswith("E0") and "cuda" not in line] == []
    names, best, scores, features = json.loads(done.stdout)

    lines = command("predict", f"--model_dir={folder}", "--format=jsonl", "--top_k=8", *photos).splitlines()
    tolerance = 1e-4 if output == "saved" else 5e-3  # another resize rounds a pixel in a thousand the other way
    for line, own_best, own_scores in zip(lines, best, scores, strict=True):
        predictions = json.loads(line)["predictions"]
        assert own_best == predictions[0]["name"]
        expected = {one["name"]: one["score"] for one in predictions}
        assert dict(zip(names, own_scores, strict=True)) == pytest.approx(expected, abs=tolerance)
    ours = load_model(folder).features(photos)
    np.testing.assert_allclose(features, ours, atol=tolerance * ours.std())


def test_onnx_without_resizing_takes_a_batch_of_squares(command, model, model_dir, photos, tmp_path):
    command("export", f"--model_dir={model_dir}", "--output=m.onnx", "--resize=false")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    squares = np.stack([evaluation_view(np.asarray(Image.open(path)), model.spec) for path in photos])
    [scores] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["scores"], {"images": squares})
    np.testing.assert_allclose(scores, model.scores(photos), atol=1e-5)


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    def export(text):
        with replacing_export(tmp_path / "out") as folder:
            (folder / DESCRIPTION).parent.mkdir()
            (folder / DESCRIPTION).write_text(text)

    export("first")
    export("second")
    (tmp_path / "out/variables").mkdir()
    (tmp_path / "out/variables/notes.txt").touch()
    with pytest.raises(UserError, match="more than an earlier export"):
        export("third")
    assert (tmp_path / "out" / DESCRIPTION).read_text() == "second"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
