import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet import UserError, register_view
from resnet.config.model import ModelSpec
from resnet.images.views import PADDING, check_view
from resnet.inputs.augmentation import draw_crops
from resnet.inputs.pipeline import preview
from resnet.inputs.viewing import evaluation_view
from resnet.parts.augmentations.rotate import rotate
from tests.inputs.test_pipeline import PLAIN, Numbered, config, encode, noise


def seen(pixels, **settings):
    return evaluation_view(pixels.astype(np.uint8), ModelSpec(class_num=1, **settings)).numpy().astype(int)


def test_released_models_see_the_same_pixels():
    """The digest comes from release ccc5828."""
    shapes = [(1, 1), (1, 900), (20, 36), (61, 45), (100, 77), (150, 333), (700, 412)]
    views = [seen(noise(0, shape), image_size=16, eval_crop=crop) for shape in shapes for crop in (0.875, 0.95, 1)]
    assert hashlib.sha256(np.array(views, np.uint8)).hexdigest()[:16] == "41af6dc7989f5c51"


@pytest.mark.parametrize("shape", [(9, 13), (120, 90), (700, 1000)])
def test_bicubic_is_pillows(shape):
    pixels = noise(0, shape) // 2 + 64  # Pillow also clips between its two passes
    expected = Image.fromarray(pixels.astype(np.uint8)).resize((24, 16), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(
        seen(pixels, image_size="24x16", view="squash", interpolation="bicubic"), expected, atol=1
    )


def test_each_view_shows_what_it_says():
    pixels = noise(0, (16, 40))
    np.testing.assert_array_equal(seen(pixels, image_size="24x16", eval_crop=1), pixels[:, 8:32])
    np.testing.assert_array_equal(seen(pixels, eval_size="20x8", eval_crop=0.5), pixels[4:12, 10:30])
    padded = np.pad(pixels, [(2, 3), (0, 0), (0, 0)], constant_values=PADDING)
    np.testing.assert_array_equal(seen(pixels, image_size="40x21", view="pad"), padded)
    halved = pixels.reshape(16, 20, 2, 3).mean(axis=2)
    np.testing.assert_allclose(seen(pixels, image_size="20x16", view="squash"), halved, atol=0.5)


@pytest.mark.parametrize("interpolation", ["bilinear", "bilinear-antialias", "bicubic"])
@pytest.mark.parametrize("view", ["squash", "pad"])
def test_training_without_augmentation_sees_what_evaluation_sees(view, interpolation):
    settings = {"image_size": "24x16", "view": view, "interpolation": interpolation}
    pictures = [noise(0, shape) for shape in [(30, 20), (20, 70), (192, 160), (1, 500), (500, 1)]]
    images, labels = preview(Numbered([encode(each, "PNG") for each in pictures]), 5, config(**settings, **PLAIN))
    for image, label in zip(images, labels, strict=True):
        assert np.abs(seen(pictures[label.argmax()], **settings) - image).mean() < 2


@pytest.mark.parametrize(("view", "aspect"), [("crop", 1.5), ("squash", 0.5), ("pad", 0.5)])
def test_crops_have_the_proportions_that_the_view_shows(view, aspect):
    settings = config(image_size="600x400", view=view, crop_min_area=0.1)
    height, width = draw_crops(settings, np.arange(2000), np.tile((600, 300), (2000, 1))).box[:, 2:].T
    ratios = width / height / aspect
    assert (ratios.min(), ratios.max()) == pytest.approx((0.75, 1.33), abs=0.02)


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from(["crop", "squash", "pad"]))
def test_a_crop_for_any_view_lies_inside_the_picture(height, width, view):
    ratio, box = draw_crops(config(image_size="48x20", view=view), np.arange(20), np.tile((height, width), (20, 1)))
    assert (box >= (0, 0, 1, 1)).all()
    assert ((box[:, :2] + box[:, 2:]) * ratio[:, None] <= (height, width)).all()


def test_an_oblong_is_rotated_about_its_centre_but_never_by_a_quarter():
    pixels = noise(0, (20, 36)).astype(np.uint8)
    assert (rotate(pixels, np.radians(30)) == np.array(Image.fromarray(pixels).rotate(30))).mean() > 0.95
    with pytest.raises(UserError, match="--quarter_turns needs a square"):
        config(image_size="36x20", quarter_turns=True)


@pytest.mark.parametrize(
    ("view", "complaint"),
    [
        (lambda ops, sides, shape: (sides * 0 + sides[0], shape), "different parts"),
        (lambda ops, sides, shape: (ops.sqrt(sides), shape), "fails with AttributeError"),
    ],
)
def test_a_faulty_view_is_refused(view, complaint):
    register_view("faulty")(view)
    with pytest.raises(UserError, match=complaint):
        check_view(config(view="faulty").view, (32, 32))
