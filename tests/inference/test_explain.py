"""Heat maps, and the pictures that a Model takes."""

import dataclasses

import numpy as np
import pytest
from PIL import Image, ImageDraw

import resnet
from resnet.config.model import ModelSpec
from resnet.model.heat import on_picture
from resnet.model.text import TextTower
from resnet.prepare.synthetic import COLOURS, make_dataset
from tests.runs import train_here
from tests.weights import from_the_hub, write_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("records"), train=160, val=0)


def share_of_hits(model):
    """Of 24 shapes in pairs, those whose own quarter of the picture is the hottest."""
    random, hits = np.random.default_rng(0), []
    for _ in range(12):
        picture = Image.fromarray((80 + random.integers(0, 30, (64, 64, 3))).astype(np.uint8))
        quarters, colours = random.permutation(4)[:2], random.permutation(list(COLOURS))[:2]
        for quarter, colour in zip(quarters, colours, strict=True):
            y, x = 20 + 24 * np.array(divmod(quarter, 2))
            ImageDraw.Draw(picture).ellipse([x - 10, y - 10, x + 10, y + 10], COLOURS[colour])
        [explained] = model.explain(picture, classes=[f"{colour} disc" for colour in colours])
        hottest = [each.heat.reshape(2, 32, 2, 32).sum(axis=(1, 3)).argmax() for each in explained]
        hits += list(quarters == hottest)
    return np.mean(hits)


@pytest.mark.parametrize(
    ("weights", "size", "head"),
    [
        *(("timm/resnet18.a1_in1k", 128, head) for head in ("linear", "max", "csra", "kernel")),
        ("facebook/dinov2-small", 56, "kernel"),
    ],
)
def test_the_heat_falls_on_the_object(records, tmp_path, weights, size, head):
    from_the_hub(f"hf:{weights}")
    settings = {"pretrain_ckpt": f"hf:{weights}", "resnet_size": None, "width": None, "image_size": size}
    settings |= {"view": "squash", "cache_features": True, "head": head, "loss": "bce", "optimizer": "adamw"}
    steps = {"max_iter": 0 if head == "kernel" else 150, "lr": 0.01, "batch_size": 32, "log_interval": 100}
    train_here(records, tmp_path, **settings, **steps, eval_flips="horizontal" if size < 100 else "none")
    assert share_of_hits(resnet.load_model(tmp_path)) >= 0.8  # chance is 0.25


def test_the_heat_of_a_name_falls_on_the_object(tmp_path):
    """Such a head reads SigLIP's embedding of the whole picture, and no patch."""
    model, names = from_the_hub(source := "hf:google/siglip-base-patch16-224"), [f"{each} disc" for each in COLOURS]
    texts = TextTower.load(source).embed([f"a photo of a {name}." for name in names])
    kernel = np.vstack([texts.T, np.zeros_like(texts.T)])
    spec = dataclasses.replace(model.spec, class_num=len(names), class_names=tuple(names), image_size=128)
    head = {"logits/dense/kernel": kernel, "logits/dense/bias": np.zeros(len(names), np.float32)}
    assert share_of_hits(resnet.load_model(write_checkpoint(tmp_path, spec, model.weights | head))) >= 0.8


@pytest.mark.parametrize(("view", "peak"), [("crop", (25, 125)), ("squash", (25, 150)), ("pad", (0, 150))])
def test_heat_goes_back_through_the_view(view, peak):
    grid = np.zeros((6, 6), np.float32)
    grid[1, 4] = 1
    heat = on_picture(grid, ModelSpec(class_num=1, image_size=48, view=view, eval_crop=1), (100, 200))
    assert np.unravel_index(heat.argmax(), heat.shape) == pytest.approx(peak, abs=3)
    assert (heat.shape, heat.min(), heat.max()) == ((100, 200), 0, 1)


def test_the_command_draws_the_classes_that_predict_names(command, model, model_dir, photos, tmp_path):
    (tmp_path / "1.png").write_bytes(photos[1].read_bytes())
    flags = ["--top_k=2", "--max_rejects=0.5"]
    lines = command("explain", f"--model_dir={model_dir}", photos[0], "1.png", "gone.jpg", *flags).splitlines()
    assert [line.split("\t")[1] for line in lines] == ["explanations/1.heat.png", "explanations/1-2.heat.png"]
    for line, labels in zip(lines, model.predict(photos[:2], top_k=2), strict=True):
        assert line.split("\t")[2:] == [f"{label.name}: {label.score:.3f}" for label in labels]
    assert Image.open(tmp_path / "explanations/1.heat.png").width > 3 * 320
    assert [len(each) for each in model.explain(photos[:2], threshold=1)] == [1, 1]
    with pytest.raises(resnet.UserError, match="no class 'red disk'.*red disc"):
        model.explain(photos[0], classes="red disk")


def test_a_model_takes_folders_and_pillows_images(model, photos, tmp_path):
    assert resnet.list_images(photos[0].parent) == photos
    np.testing.assert_array_equal(model.scores(photos[0].parent), model.scores(photos))
    with pytest.raises(resnet.UserError, match="holds no images"):
        model.scores(tmp_path)
    picture, turned = Image.open(photos[1]), Image.Exif()
    turned[0x112] = 6
    picture.save(tmp_path / "turned.png", exif=turned)
    picture.convert("P").save(tmp_path / "palette.png", transparency=0)
    picture.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(np.asarray(picture)[..., 0].astype(np.uint16) * 200).save(tmp_path / "deep.png")
    images = [Image.open(path) for path in resnet.list_images(tmp_path)]
    np.testing.assert_allclose(model.scores(images), model.scores(tmp_path), atol=1e-6)
