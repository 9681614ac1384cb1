"""Test sets, folds, groups and stratification."""

import hashlib
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet import UserError
from resnet.comm.world import World
from resnet.config.build import SplitSettings
from resnet.config.records import RecordSettings
from resnet.prepare import splitting
from resnet.prepare.build import BuildSettings, build
from resnet.records import open_splits
from tests.data_support import labels_of, opened, save_pictures

NAMES = [f"{number}.jpg" for number in range(60)]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Twenty patients of three pictures. Every twelfth picture is rare."""
    folder = tmp_path_factory.mktemp("table")
    save_pictures(folder, NAMES)
    rows = [f"{name},{'pP'[n % 2]}{n // 3},{n % 2},{int(n % 12 == 0)}\n" for n, name in enumerate(NAMES)]
    (folder / "labels.csv").write_text("image,patient,common,rare\n" + "".join(rows))
    return folder / "labels.csv"


@pytest.fixture
def split(table, tmp_path):
    def split(**settings):
        settings = {"list": table, "skip_columns": None if "group_column" in settings else "patient"} | settings
        build(BuildSettings(output=tmp_path / "out", overwrite=True, workers=1, **settings))
        return {folder.name: set(labels_of(opened(folder))) for folder in (tmp_path / "out").iterdir()}

    return split


def folds_of(folder, count):
    pairs = (open_splits(folder, RecordSettings(), World(), fold) for fold in range(count))
    return [(set(labels_of(train)), set(labels_of(val))) for train, val in pairs]


def patients(names):
    return {NAMES.index(name) // 3 for name in names}


def test_the_released_split_stays_and_a_test_set_does_not_move_it(split):
    def key(name):
        return hashlib.blake2b(name.encode(), digest_size=8, key=bytes(8)).digest()[::-1]

    alone, with_test = split(val_fraction=0.2), split(val_fraction=0.2, test_fraction=0.25)
    assert alone["val"] == with_test["val"] == set(sorted(NAMES, key=key)[:12])
    assert (len(with_test["test"]), with_test["train"]) == (15, alone["train"] - with_test["test"])
    assert split(val_fraction=0.2) == alone  # and the test set of the earlier build is gone


@pytest.mark.parametrize("more", [{}, {"stratify": True}, {"group_column": "Patient", "stratify": True}])
def test_each_image_validates_one_fold_and_the_test_set_is_the_same(split, tmp_path, more):
    plain = split(test_fraction=0.2, val_fraction=0.1, **more)
    found, folds = split(test_fraction=0.2, folds=4, **more), folds_of(tmp_path / "out", 4)
    assert found["test"] == plain["test"] == set(NAMES) - found["train"]
    assert all(train == found["train"] - val and abs(len(val) - 12) <= 3 for train, val in folds)
    assert sorted(name for _, val in folds for name in val) == sorted(found["train"])
    if more:
        assert [len(part & set(NAMES[::12])) for part in (found["test"], *(val for _, val in folds))] == [1] * 5


@pytest.mark.parametrize("stratify", [False, True])
def test_a_patient_stays_on_one_side_and_is_no_class(split, tmp_path, stratify):
    found = split(val_fraction=0.2, test_fraction=0.2, group_column="patient", stratify=stratify)
    assert sorted(len(patients(names)) for names in found.values()) == [4, 4, 12]
    assert opened(tmp_path / "out").class_names == ("common", "rare")


def test_a_given_test_set_is_built_and_checked_for_leaks(split, table, caplog):
    caplog.set_level(logging.INFO, "resnet")
    lines = table.read_text().splitlines(keepends=True)
    table.with_name("a.csv").write_text("".join(lines[:51]))
    table.with_name("b.csv").write_text("".join([lines[0], *lines[51:]]))
    found = split(list=table.with_name("a.csv"), test_list=table.with_name("b.csv"), group_column="patient")
    assert found == {"train": set(NAMES[:50]), "test": set(NAMES[50:])}
    assert "1 test images belong to a group that is in the training set too" in caplog.text


def test_a_test_set_of_another_command_survives_a_new_split(split, table, tmp_path):
    build(BuildSettings(list=table, skip_columns="patient", output=tmp_path / "out/test", workers=1))
    assert split(val_fraction=0.5)["test"] == set(NAMES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 21, "group_column": "patient"}, "leaves none of the 20 groups for fold"),
        ({"folds": 3, "val_fraction": 0.1}, "drop the other validation set"),
        ({"test_fraction": 0.6, "val_fraction": 0.4}, "no image for training"),
        ({"stratify": True}, "add --val_fraction"),
        ({"folds": 2, "group_column": "patients"}, "no column 'patients'"),
    ],
)
def test_mistakes_are_named(split, settings, message):
    with pytest.raises(UserError, match=message):
        split(**settings)


def test_a_fold_that_is_not_there_or_not_whole_is_refused(split, tmp_path):
    split(val_fraction=0.5)
    with pytest.raises(UserError, match="--folds=K"):
        folds_of(tmp_path / "out", 1)
    split(folds=2)
    with pytest.raises(UserError, match="folds 0 to 1"):
        folds_of(tmp_path / "out", 3)
    next((tmp_path / "out/train").glob("fold-1*")).unlink()
    with pytest.raises(UserError, match="is missing"):
        folds_of(tmp_path / "out", 1)


@given(seed=st.integers(0, 1000), folds=st.integers(2, 6))
def test_stratified_folds_are_even_in_size_and_in_rare_classes(seed, folds):
    labels = np.random.default_rng(seed).random((300, 12)) < np.geomspace(0.5, 0.02, 12)
    units = splitting.Units(np.ones(300, int), lambda unit: np.flatnonzero(labels[unit]), 12)
    parts = splitting.draw(units, SplitSettings(folds=folds, stratify=True))
    assert np.ptp(np.bincount(parts)) <= 0.1 * 300 / folds
    counts = np.array([labels[parts == fold].sum(axis=0) for fold in range(folds)])
    assert np.abs(counts - labels.sum(axis=0) / folds).max() <= 3
