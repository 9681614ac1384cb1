"""Properties of drawn splits, on catalogs without pictures."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.records.catalog import ROW, Catalog
from resnet.splits import FREE, Draw, draw

SEEDS = st.integers(0, 10_000)


def catalog_of(labels, units=None):
    rows = np.zeros(len(labels), ROW)
    rows["unit"], rows["labels"] = np.arange(len(labels)) if units is None else units, labels.sum(axis=1)
    return Catalog(rows, np.nonzero(labels)[1])


def random_labels(seed, count=300):
    return np.random.default_rng(seed).random((count, 12)) < np.geomspace(0.5, 0.02, 12)


def test_the_draw_never_changes_since_runs_resume_on_it():
    places = draw(catalog_of(np.ones((24, 1), bool)), Draw(0.3, seed="trainer"))
    assert np.flatnonzero(places == 0).tolist() == [0, 1, 12, 13, 16, 22]


@given(SEEDS, st.sampled_from([Draw(0.2, 0.3), Draw(folds=3), Draw(test_fraction=0.2, folds=2)]))
def test_other_rows_and_labels_move_no_picture(seed, how):
    generator = np.random.default_rng(seed)
    units, some = generator.integers(0, 2**60, 900), generator.permutation(900)[:600]
    whole = draw(catalog_of(generator.random((900, 3)) < 0.5, units), how)
    assert (draw(catalog_of(generator.random((600, 3)) < 0.5, units[some]), how) == whole[some]).all()


@given(SEEDS, st.integers(3, 200), st.floats(0.02, 0.6))
def test_a_small_set_gets_near_its_share(seed, count, share):
    val = np.count_nonzero(draw(catalog_of(np.ones((count, 1), bool)), Draw(share, seed=seed)) == 0)
    assert max(1, share * count / 2) <= val <= min(count - 1, 1.5 * share * count + 1)


@given(
    SEEDS, st.booleans(), st.sampled_from([(0.4, 0.3, None), (0.5, 0, None), (0, 0, 3), (0, 0, 5)]), st.integers(1, 3)
)
def test_every_class_keeps_a_training_picture_and_units_stay_whole(seed, stratify, sizes, unit_size):
    labels, units = np.zeros((120, 12), bool), np.arange(120) // unit_size
    labels[np.random.default_rng(seed).choice(120 // unit_size, 24, replace=False) * unit_size, np.arange(24) // 2] = (
        True
    )
    how = Draw(*sizes, stratify, seed)
    places = draw(catalog_of(labels, units), how)
    assert (places == places[units * unit_size]).all()
    for is_trained_on in [places != fold for fold in range(how.folds)] if how.folds else [places == 1]:
        assert labels[is_trained_on].any(axis=0).all()


@given(SEEDS)
def test_a_unit_of_most_pictures_is_trained_on(seed):
    places = draw(catalog_of(np.ones((60, 1), bool), np.arange(60).clip(39)), Draw(0.2, 0.1, seed=seed))
    assert places[0] == 1


def test_a_set_whose_every_picture_is_needed_is_refused():
    with pytest.raises(UserError, match="every class needs one to train on"):
        draw(catalog_of(np.eye(9, dtype=bool)), Draw(0.3))


@given(SEEDS, st.integers(2, 6))
def test_stratified_folds_are_even_in_size_and_in_rare_classes(seed, folds):
    labels = random_labels(seed)
    parts = draw(catalog_of(labels), Draw(folds=folds, stratify=True, seed=seed))
    assert np.ptp(np.bincount(parts)) <= 0.1 * 300 / folds
    counts = np.array([labels[parts == fold].sum(axis=0) for fold in range(folds)])
    assert np.abs(counts - labels.sum(axis=0) / folds).max() <= 3


@given(SEEDS, st.booleans())
def test_earlier_places_are_kept_and_new_rows_fill_every_part(seed, stratify):
    how = Draw(0.2, 0.2, stratify=stratify, seed=seed)
    earlier = np.append(draw(catalog_of(random_labels(seed, 100)), how), [FREE] * 200)
    places = draw(catalog_of(random_labels(seed + 1)), how, earlier)
    assert (places[:100] == earlier[:100]).all()
    assert np.bincount(places[100:]).min() > 15
