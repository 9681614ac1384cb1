import dataclasses

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import resnet
from resnet.checkpoints import folder
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.export.int8.backbone import quantize_backbone
from resnet.export.onnx_model import build_onnx
from resnet.export.saved_model import write_saved_model
from resnet.model import frozen
from resnet.model.network import Network
from resnet.model.pretrained import load_weights
from resnet.model.variables import check_other_size, initial_weights
from resnet.training.setup.weights import with_second
from tests.data_support import built, numbered_list
from tests.inference.test_int8_backbone import error, samples
from tests.model.test_sources import as_png, save
from tests.weights import write_siglip

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
COLOURS = {"image_mean": [0.3, 0.4, 0.6], "image_std": [0.2, 0.25, 0.3]}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    first, second = map(tmp_path_factory.mktemp, ("siglip", "dinov2"))
    return {"pretrain_ckpt": str(write_siglip(first)), "second_backbone": str(save("dinov2", second, "?", COLOURS))}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    top = tmp_path_factory.mktemp("records")
    built(numbered_list(top, 12), top / "records")
    return top / "records"


def with_new_head(model, **changes):
    spec = dataclasses.replace(model.spec, image_size=32, view="squash", class_num=3, class_names=None, **changes)
    weights = initial_weights(spec, 0) | {name: value for name, value in model.weights.items() if "logits" not in name}
    return dataclasses.replace(model, spec=spec, weights=weights, classifies=True)


def pair_of(sources, **changes):
    return with_new_head(with_second(*map(load_weights, sources.values())), **changes)


def train(records, model_dir, **settings):
    usual = {"image_size": 32, "batch_size": 4, "lr": 0.1, "max_iter": 0, "val_fraction": 0}
    resnet.train(TrainConfig(data_dir=str(records), model_dir=str(model_dir), **usual | settings))
    return load_weights(model_dir)


def test_every_form_gives_the_features_of_each_backbone_alone(sources, tmp_path):
    alone = [with_new_head(load_weights(source)) for source in sources.values()]
    expected = np.hstack([Network(each.spec, each.weights).infer(PIXELS)[0] for each in alone])
    pair = pair_of(sources)
    write_saved_model(pair, tmp_path / "export")
    session = onnxruntime.InferenceSession(build_onnx(pair, False).SerializeToString())
    for found in (
        Network.frozen(pair.spec, pair.weights).infer(PIXELS)[0],
        session.run(["features"], {"images": PIXELS})[0],
        tf.saved_model.load(str(tmp_path / "export"))(tf.constant(list(map(as_png, PIXELS))))["features"],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    rounded = quantize_backbone(pair, samples, 1).onnx
    assert 0 < error(rounded, pair) < 0.08
    assert not any(each.data_type == each.INT8 and "patches" in each.name for each in rounded.graph.initializer)


@pytest.mark.parametrize(("head", "tolerance"), [("max", 1e-5), ("csra", 3e-3)])
def test_the_maps_of_each_alone_join_to_the_pairs(sources, head, tolerance):
    pair = pair_of(sources, head=head, eval_flips="horizontal")
    found = frozen.joined(
        [Network.frozen(*own).maps(PIXELS) for own in frozen.single_backbones(pair.spec, pair.weights)]
    )
    expected = Network.frozen(pair.spec, pair.weights).maps(PIXELS)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_features_cached_for_each_alone_serve_the_pair(sources, records, tmp_path, monkeypatch):
    solved = {"head": "kernel", "cache_features": True, "prototypes": 2048}
    for name, source in sources.items():
        train(records, tmp_path / name, pretrain_ckpt=source, **solved)
    monkeypatch.setattr(Network, "maps", lambda *_: pytest.fail("features were computed again"))
    pair = train(records, tmp_path / "pair", **sources, **solved)
    assert pair.spec.second.architecture == "dinov2"
    [[explained]] = resnet.load_model(tmp_path / "pair").explain([PIXELS[0]], top_k=1)
    assert explained.heat.max() == 1
    # The head is kept only with the second backbone that it was solved for.
    assert with_second(pair, load_weights(sources["second_backbone"])) is pair
    assert not with_second(pair, load_weights(sources["pretrain_ckpt"])).classifies


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_only_the_first_learns_and_a_run_resumes_without_the_flag(sources, records, tmp_path, xla):
    whole, before = train(records, tmp_path / "whole", **sources, max_iter=2, xla=xla), pair_of(sources).weights
    for name in ("patches/kernel", "pool.scores/kernel", "second/patches/kernel", "second/norm/gamma"):
        assert np.array_equal(whole.weights[name], before[name]) == name.startswith("second/")
    if not xla:
        train(records, tmp_path / "cut", **sources, max_iter=1)
        resumed = train(records, tmp_path / "cut", pretrain_ckpt=sources["pretrain_ckpt"], max_iter=2)
        np.testing.assert_equal(resumed.weights, whole.weights)
        assert folder.read_newest(tmp_path / "cut").state["settings"]["second_backbone"] == sources["second_backbone"]
        with pytest.raises(UserError, match="multiples of 8"):
            check_other_size(resumed.spec, 36, "image_size")
        with pytest.raises(UserError, match="takes a model of transformers"):
            with_second(whole, resumed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": "32x36"}, "--image_size=32x36 does not suit.*multiples of 8"),
        ({"eval_size": 20}, "--eval_size=20 does not suit"),
        ({"pretrain_ckpt": None}, "joins a pretrained first one"),
        ({"pretrain_ckpt": "resnet"}, "--pretrain_ckpt is ResNet-26"),
        ({"second_backbone": "resnet"}, "--second_backbone is ResNet-26"),
    ],
)
def test_what_makes_no_pair_is_refused(sources, records, tmp_path, changes, message):
    changes = {name: str(save(value, tmp_path)) if value == "resnet" else value for name, value in changes.items()}
    with pytest.raises(UserError, match=message):
        train(records, tmp_path / "run", **sources | changes)
