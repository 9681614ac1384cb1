import dataclasses
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from onnx import TensorProto, helper
from PIL import Image

from resnet import UserError, load_model
from resnet.config.model import ModelSpec
from resnet.export.onnx_layers import Graph
from resnet.export.onnx_view import evaluation_view as onnx_view
from resnet.inputs.viewing import evaluation_view
from resnet.model.pretrained import Pretrained, load_weights
from tests.weights import write_checkpoint

WHOLE = {"eval_size": "40x24", "view": "pad", "interpolation": "bicubic", "eval_flips": "both"}


@pytest.fixture(scope="module")
def whole_dir(tmp_path_factory, model_dir):
    model = load_weights(str(model_dir))
    return write_checkpoint(tmp_path_factory.mktemp("whole"), dataclasses.replace(model.spec, **WHOLE), model.weights)


@pytest.fixture(scope="module")
def whole(whole_dir):
    return load_model(whole_dir)


@pytest.mark.parametrize("interpolation", ["bilinear", "bilinear-antialias", "bicubic"])
@pytest.mark.parametrize("view", ["crop", "squash", "squash-crop", "pad"])
def test_onnx_and_tensorflow_see_the_same_pixels(view, interpolation):
    spec = ModelSpec(class_num=1, image_size="24x16", view=view, interpolation=interpolation)
    graph = Graph(Pretrained(spec, {}, ""))
    output = helper.make_tensor_value_info(onnx_view(graph, "images", spec), TensorProto.FLOAT, None)
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, [None, None, None, 3])
    body = helper.make_graph(graph.nodes, "view", [images], [output], graph.constants)
    exported = helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    ours = tf.function(lambda image: evaluation_view(image, spec), [tf.TensorSpec([None, None, 3], tf.uint8)], False)
    random = np.random.default_rng(0)
    for shape in [(1, 1), (1, 3000), (3000, 1), (150, 100), *random.integers(1, 300, (40, 2))]:
        pixels = random.integers(0, 256, (*shape, 3), np.uint8)
        [[planes]] = session.run(None, {"images": pixels[None]})
        np.testing.assert_allclose(planes.transpose(1, 2, 0), ours(pixels), atol=1, err_msg=str(shape))


def test_flips_average_over_mirror_images(command, model_dir, whole, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    for name, mirrored in zip("abcd", [pixels, pixels[:, ::-1], pixels[::-1], pixels[::-1, ::-1]], strict=True):
        Image.fromarray(mirrored).save(tmp_path / f"{name}.png")

    def features(*flags):
        command(
            "features", f"--model_dir={model_dir}", "--eval_size=40x24", "--view=pad", "--output=f.npy", ".", *flags
        )
        return np.load("f.npy")

    each = features()
    assert np.abs(each[0] - each[1]).max() > 1e-3
    np.testing.assert_allclose(features("--eval_flips=horizontal")[0], each[:2].mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(whole.features(pixels)[0], each.mean(axis=0), atol=1e-5)


def test_the_view_goes_into_both_exports(command, whole_dir, whole, photos):
    for output in ("saved", "m.onnx"):
        command("export", f"--model_dir={whole_dir}", f"--output={output}")
    onnx.checker.check_model("m.onnx", full_check=True)
    session = onnxruntime.InferenceSession("m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["image_size"]) == "40x24"
    saved = tf.saved_model.load("saved")([path.read_bytes() for path in photos])
    for name, expected in {"scores": whole.scores(photos), "features": whole.features(photos)}.items():
        np.testing.assert_allclose(saved[name], expected, atol=1e-4)
        found = [session.run([name], {"images": np.stack([Image.open(path)] * 2)})[0][1] for path in photos]
        np.testing.assert_allclose(found, expected, atol=5e-3)


def test_an_unknown_view_is_refused(command, model_dir, photos):
    with pytest.raises(UserError, match="no view called sqash"):
        command("predict", f"--model_dir={model_dir}", "--view=sqash", photos[0])
