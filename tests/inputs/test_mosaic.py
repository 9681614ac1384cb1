import contextlib
import itertools

import numpy as np
import pytest

from resnet import UserError, register_mosaic
from resnet.images.views import PADDING
from resnet.inputs.augmentation import lay_out, unite
from resnet.inputs.pipeline import Sampler, create_loader, preview
from tests.inputs.test_pipeline import Numbered, config, encode, joined, with_bad_pictures


def greys():
    return Numbered([encode(np.full((40, 50, 3), 4 * n), "PNG" if n % 2 else "JPEG") for n in range(60)])


def test_a_sample_has_the_labels_of_the_pictures_that_it_shows():
    settings = config(image_size="21x15", mosaic=0.4, rotate=False, color_jitter=False)
    images, labels = preview(greys(), 100, settings)
    for image, label in zip(images, labels, strict=True):
        np.testing.assert_array_equal(np.unique(image), 4 * np.flatnonzero(label))
    assert 25 < (labels.sum(axis=1) == 4).sum() < 55
    plain = preview(greys(), 100, config(image_size=8))[1]
    assert (labels >= plain).all()  # every picture keeps its turn


@pytest.mark.parametrize(
    ("tiles", "united"),
    [
        ((0, 0, 0, 0), 0),
        ((0, 0.25, 0.75, 0), 0.75),
        ((0, 0, -1, 0), -1),
        ((-1, 0, 0, 1), 1),
        ((0.75, -1, -1, -1), 0.75),
        ((0.25, -1, 0, 0), -1),
    ],
)
def test_an_unknown_label_stays_so_unless_another_tile_has_the_class(tiles, united):
    layout = lay_out(config(image_size=8, mosaic=1), np.arange(1), (8, 8))
    assert unite(np.array(tiles, np.float32)[:, None], layout, 1).tolist() == [[united]]


def test_any_ranks_from_any_start_make_the_same_mosaics_even_of_bad_pictures():
    settings = config(image_size=16, mosaic=0.5, randaugment=True)

    def take(sampler, count):
        with contextlib.closing(create_loader(with_bad_pictures(), settings, sampler)) as batches:
            return list(itertools.islice(batches, count))

    alone, ranks = take(Sampler(0, 6), 3), [take(Sampler(6, 2, rank, 2), 3) for rank in range(2)]
    in_turn = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert {record for batch in alone for record in batch.bad} == {1, 4, 7}
    assert joined(in_turn, "labels").sum() > 12
    for part in ("images", "labels", "records"):
        np.testing.assert_array_equal(joined(in_turn, part), joined(alone, part)[6:])


def test_a_plugged_in_layout_places_the_pictures_on_grey():
    register_mosaic("two")(lambda height, width: [(0, 0, height, 3), (2, width / 2, height, width)])
    plain = {"rotate": False, "color_jitter": False, "flip_horizontal": False, "interpolation": "bicubic"}
    images, labels = preview(greys(), 6, config(image_size="12x8", mosaic=1, mosaic_layout="two", **plain))
    for image, label in zip(images, labels, strict=True):
        assert {*image[:, :3].flat, *image[2:, 6:].flat} == set(4 * np.flatnonzero(label))
        assert {*image[:, 3:6].flat, *image[:2, 6:].flat} == {PADDING}


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        (lambda height, width: [(0, 0, height, width)], "returns 1 tile"),
        (lambda height, width: [(0, 0, 1, 1)] * 17, "returns 17 tile"),
        (lambda height, width: [(0, 0, width, height)] * 2, "empty or leaves the input"),
        (lambda height, width: [(0, 0, 0.5, 0.5)] * 2, "empty or leaves the input"),
        (lambda height, width: (0, 0, 4, 4), r"a list of \(top, left, bottom, right\)"),
        (lambda height, width: None, "fails with TypeError"),
        (lambda height, width: np.random.default_rng().random((2, 4)), "could not resume exactly"),
    ],
)
def test_a_faulty_layout_is_refused(layout, complaint):
    register_mosaic("faulty")(layout)
    with pytest.raises(UserError, match=complaint):
        config(image_size="12x8", mosaic=0.5, mosaic_layout="faulty")
