"""The splits of a build: test sets, folds, groups, marks, and how they stay when the input changes."""

import json
import logging

import pytest

from resnet import UserError
from resnet.comm.world import World
from resnet.config.records import RecordSettings
from resnet.prepare import BuildSettings, build, dealing
from resnet.records import open_splits
from resnet.records.catalog import Catalog
from tests.data_support import files_in, labels_of, opened, picture, save_pictures
from tests.support import run_resnet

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
def split(table, tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "cache"))

    def split(output="out", **settings):
        settings = {"list": table, "group_column": "none"} | settings
        build(BuildSettings(output=tmp_path / output, overwrite=True, workers=1, **settings))
        return {folder.name: set(labels_of(opened(folder))) for folder in (tmp_path / output).iterdir()}

    return split


def folds_of(folder, count):
    pairs = (open_splits(folder, RecordSettings(), World(), fold) for fold in range(count))
    return [(set(labels_of(train)), set(labels_of(val))) for train, val in pairs]


def patients(names):
    return {NAMES.index(name) // 3 for name in names}


def rewritten(table, name, change):
    """The table with other rows, beside the same pictures."""
    header, *rows = table.read_text().splitlines()
    table.with_name(name).write_text("\n".join([header, *change(rows)]))
    return table.with_name(name)


def corrected(rows):
    """In another order, and with ten other labels."""
    return [row[:-3] + ("0,1" if number < 10 else row[-3:]) for number, row in enumerate(reversed(rows))]


@pytest.mark.parametrize("groups", ["none", None])
def test_a_picture_keeps_its_split_in_any_folder_as_labels_and_rows_change(split, table, groups):
    flags = {"val_fraction": 0.25, "test_fraction": 0.25, "group_column": groups}
    whole, fewer = split(**flags), rewritten(table, "fewer.csv", lambda rows: corrected(rows[:54]))
    assert split("new", list=fewer, **flags) == {name: each & set(NAMES[:54]) for name, each in whole.items()}


def test_a_picture_keeps_its_split_when_it_is_moved_to_another_class_folder(tmp_path):
    def held_out(output):
        build(BuildSettings(images=tmp_path / "in", output=tmp_path / output, test_fraction=0.5))
        return {name.partition("/")[2] for name in labels_of(opened(tmp_path / output / "test"))}

    save_pictures(tmp_path / "in", [f"{'cat' if n % 2 else 'dog'}/{n}.jpg" for n in range(40)])
    before = held_out("before")
    for path in sorted((tmp_path / "in/cat").iterdir())[:10]:
        path.rename(tmp_path / "in/dog" / path.name)
    assert held_out("after") == before


def test_a_stratified_split_stays_and_can_be_taken_for_other_labels(split, table, tmp_path, monkeypatch):
    flags, other = {"val_fraction": 0.25, "test_fraction": 0.25, "stratify": True}, rewritten(table, "c.csv", corrected)
    fewer = split(list=rewritten(table, "half.csv", lambda rows: rows[:40]), **flags)
    first = split(**flags)
    assert all(fewer[name] < first[name] for name in first)
    assert split("remembered", list=other, **flags) == first
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "another user"))
    assert split("anew", list=other, **flags) != first == split(list=other, **flags)
    assert split("other column", list=other, tag_column="rare", splits_from=tmp_path / "out") == first
    assert split(list=other, seed=1, **flags) != first
    with pytest.raises(UserError, match="was built with --val_fraction"):
        split("folds", folds=2, splits_from=tmp_path / "out")


def test_an_interruption_while_dealing_loses_neither_records_nor_the_split(split, table, tmp_path, monkeypatch):
    flags, rewrite, calls = {"test_fraction": 0.3, "stratify": True, "shard_size": 4}, dealing._rewrite, []
    first, other = split(**flags), rewritten(table, "c.csv", corrected)

    def interrupted(*arguments):
        if len(calls) >= 9:
            raise KeyboardInterrupt
        calls.append(sum(1 for _ in (tmp_path / "out").rglob("*.tfrecords")))
        return rewrite(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dealing, "_rewrite", interrupted)
        split(list=other, **flags)
    assert max(calls) <= 15 + 8  # the disk holds the set once, and a round's shards
    with pytest.raises(UserError, match="not finished"):
        opened(tmp_path / "out")
    assert split(list=other, **flags) == first


@pytest.mark.slow
def test_ranks_deal_the_same_bytes(table, tmp_path):
    for ranks in (1, 3):
        flags = [
            f"--list={table}",
            f"--output={tmp_path}/{ranks}",
            "--folds=3",
            "--test_fraction=0.2",
            "--shard_size=2",
        ]
        run_resnet("data", "build", *flags, ranks=ranks)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "3")
    run_resnet("data", "verify", tmp_path / "3")


@pytest.mark.parametrize("more", [{}, {"stratify": True}, {"group_column": "Patient", "stratify": True}])
def test_each_image_validates_one_fold_and_the_test_set_is_the_same(split, tmp_path, more):
    plain = split(test_fraction=0.2, val_fraction=0.1, **more)
    found, folds = split(test_fraction=0.2, folds=4, **more), folds_of(tmp_path / "out", 4)
    assert found["test"] == plain["test"] == set(NAMES) - found["train"]
    assert all(train == found["train"] - val and abs(len(val) - 12) <= (3 if more else 12) for train, val in folds)
    assert sorted(name for _, val in folds for name in val) == sorted(found["train"])
    if more:
        assert [len(part & set(NAMES[::12])) for part in (found["test"], *(val for _, val in folds))] == [1] * 5


@pytest.mark.parametrize("settings", [{}, {"group_column": "patient"}, {"stratify": True}])
def test_a_patient_stays_on_one_side_and_is_no_class(split, tmp_path, settings):
    found = split(val_fraction=0.2, test_fraction=0.2, **{"group_column": None} | settings)
    assert sum(len(patients(names)) for names in found.values()) == 20
    assert opened(tmp_path / "out").class_names == ("common", "rare")
    assert sum(len(patients(names)) for names in split("none", val_fraction=0.2, test_fraction=0.2).values()) > 20
    assert split("none", val_fraction=0.2, test_fraction=0.2, **{"group_column": None} | settings) == found


def test_training_loses_the_patients_of_a_given_test_set(split, table, caplog):
    caplog.set_level(logging.INFO, "resnet")
    lists = {
        "list": rewritten(table, "a.csv", lambda r: r[:50]),
        "test_list": rewritten(table, "b.csv", lambda r: r[50:]),
    }
    assert split(group_column=None, **lists) == {"train": set(NAMES[:48]), "test": set(NAMES[50:])}
    assert "Of the 50 training images, 2 share a group with test images" in caplog.text
    assert split(group_column=None, keep_copies=True, **lists)["train"] == set(NAMES[:50])
    lists = {
        "list": rewritten(table, "a.csv", lambda r: r[::2]),
        "test_list": rewritten(table, "b.csv", lambda r: r[1::2]),
    }
    with pytest.raises(UserError, match="--group_column=none"):
        split(group_column=None, **lists)


def groups_found(folder, path, header="", cells=lambda n: ""):
    """The number of groups that a build finds in 60 pictures."""
    save_pictures(folder, names := list(map(path, range(60))))
    rows = [
        f"{name},{['cat', 'dog', 'owl'][n % 3]}|{['near', 'far'][n // 30]}{cells(n)}" for n, name in enumerate(names)
    ]
    (folder / "labels.csv").write_text("\n".join([f"Image Index,Finding Labels{header}", *rows]))
    build(BuildSettings(list=folder / "labels.csv", output=folder / "out", workers=1))
    return len(set(Catalog.read(folder / "out/catalog.npz").rows["group"]) - {0})


@pytest.mark.parametrize(
    ("header", "cells", "groups"),
    [
        (",Follow-up #,Patient ID", lambda n: f",{n % 4},{n // 4}", 15),
        (",study_id,subject_id", lambda n: f",{n // 2},{n // 6}", 10),
        (",visit,PATIENT", lambda n: f",{n % 6},x{n // 4}", 15),
        (",lesion_id", lambda n: f",HAM_{n // 2:07}", 30),
        (",video", lambda n: f",clip {n // 10}", 6),
        (",tray", lambda n: f",T{n // 5}", 12),
        (",source_image", lambda n: f",big{n // 5}.tif", 12),
        (",Pat. Nr", lambda n: f",{n // 4}", 15),
        (",patient_id,lesion_id", lambda n: f",{n // 4 if n < 8 else ''},{n // 2}", 2 + 26),
        (",age,sex", lambda n: f",{20 + n // 4},{'MF'[n % 2]}", 0),
        (",site_id", lambda n: f",{n % 4}", 0),
        (",annotator_id", lambda n: f",{n % 15}", 0),
        (",row_id", lambda n: f",{n}", 0),
    ],
)
def test_an_identifier_in_the_table_is_found(tmp_path, header, cells, groups):
    assert groups_found(tmp_path, "{}.jpg".format, header, cells) == groups


@pytest.mark.parametrize(
    ("path", "groups"),
    [
        (lambda n: f"train/patient{n // 12:05}/study{n // 2 % 6}/view{n % 2}.jpg", 5),
        (lambda n: f"{n // 4:08}_{n % 4:03}.png", 15),
        (lambda n: f"{n // 2}_{['left', 'right'][n % 2]}.jpeg", 30),
        (lambda n: f"p1{n // 30}/p1{n // 4:06}/s{n // 2}/{n}.jpg", 15),
        (lambda n: f"video_{n // 10}_frame_{n % 10}.jpg", 6),
        (lambda n: f"sub-{n // 5:02}/slice{n % 5}.png", 12),
        (lambda n: f"slide{n // 5}_patch{n % 5}.jpg", 12),
        (lambda n: f"OAS1_{n // 4:04}_MR1_mpr-{n % 2}_{n}.jpg", 15),
        (lambda n: f"{1000 + n // 2}.{n % 2}.jpg", 30),
        (lambda n: f"{n // 2:03}{'LR'[n % 2]}.jpg", 30),
        (lambda n: f"subset{n // 20}/{n}.jpg", 0),
        (lambda n: f"{n // 4:03x}/{n // 4:03x}{n:021x}.jpg", 0),
        (lambda n: f"IMG_{n:04}.jpg", 0),
        (lambda n: f"case_{n}.jpg", 0),
        (lambda n: f"{2007 + n % 6}_{n:06}.jpg", 0),
        (lambda n: f"{'abcdefghijkl'[n // 5]}land/{n}.jpg", 0),
    ],
)
def test_an_identifier_in_the_paths_is_found(tmp_path, path, groups):
    assert groups_found(tmp_path, path) == groups


def test_a_class_in_the_paths_is_no_group(tmp_path):
    save_pictures(tmp_path / "in", [f"n0{n // 5:03}/n0{n // 5:03}_{n}.jpg" for n in range(100)])
    build(BuildSettings(images=tmp_path / "in", output=tmp_path / "out", workers=1))
    assert not Catalog.read(tmp_path / "out/catalog.npz").rows["group"].any()


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("split", ["Train", "train", "val", "test"], {"train": 2, "val": 1, "test": 1}),
        ("usage", ["train", "train", "TEST", "train"], {"train": 3, "test": 1}),
        ("official", ["train_val", "train_val", "train_val", "test"], {"train": 3, "test": 1}),
        ("in_test_set", ["False", "False", "False", "True"], {"train": 3, "test": 1}),
        ("fold", ["0", "1", "0", "1"], None),
        ("split", ["train"] * 4, None),
        ("split", ["0", "0", "1", "2"], "--split_column=none"),
        ("split", ["train", "train", "", "test"], "--split_column=none"),
        ("valid", ["1", "1", "1", "0"], "most images would be for validation"),
        ("split_1,split_2", ["train,test", "train,train", "test,train", "train,train"], "all mark splits"),
        ("split,partition", ["train,test", "train,train", "test,train", "train,train"], "all mark splits"),
    ],
)
def test_marked_splits_are_obeyed_or_stop_the_build(tmp_path, header, cells, expected):
    save_pictures(tmp_path, NAMES[:4])
    rows = [f"{n}.jpg,{['cat', 'dog'][n % 2]},{cell}" for n, cell in enumerate(cells)]
    (tmp_path / "l.csv").write_text("\n".join([f"image,labels,{header}", *rows]))
    settings = BuildSettings(list=tmp_path / "l.csv", output=tmp_path / "out")
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            build(settings)
    else:
        assert {folder.name: count for folder, count in build(settings).records.items()} == (expected or {"out": 4})


def test_folders_in_a_tables_paths_mark_its_splits(tmp_path):
    save_pictures(tmp_path, names := ["im/train/a.jpg", "im/train/b.jpg", "im/test/c.jpg"])
    (tmp_path / "l.txt").write_text("".join(f"{name} {n % 2}:1\n" for n, name in enumerate(names)))
    assert list(build(BuildSettings(list=tmp_path / "l.txt", output=tmp_path / "out")).records.values()) == [2, 1]


def test_an_unnamed_identifier_in_both_of_the_users_splits_stops_the_build(tmp_path):
    save_pictures(tmp_path, names := [f"{n // 3:08}_{n % 3}.jpg" for n in range(60)])
    for split, own in {"train": names[:50], "test": names[50:]}.items():
        (tmp_path / f"{split}.txt").write_text("".join(f"{name} {n % 2}:1\n" for n, name in enumerate(own)))
    lists = {"list": tmp_path / "train.txt", "test_list": tmp_path / "test.txt", "output": tmp_path / "out"}
    with pytest.raises(UserError, match="2 of the 50 training images share a group"):
        build(BuildSettings(**lists))
    assert build(BuildSettings(**lists, group_column="auto")).left_out == 2


def test_cocos_images_may_name_their_patient(tmp_path):
    save_pictures(tmp_path, NAMES[:12])
    images = [{"id": n, "file_name": NAMES[n], "patient_id": n // 4} for n in range(12)]
    annotations = [{"image_id": n, "category_id": n % 2} for n in range(12)]
    categories = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    (tmp_path / "l.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    build(BuildSettings(list=tmp_path / "l.json", output=tmp_path / "out"))
    assert len(set(Catalog.read(tmp_path / "out/catalog.npz").rows["group"])) == 3


def test_the_same_picture_under_every_name_cannot_be_split(tmp_path):
    for name in NAMES[:9]:
        (tmp_path / name).write_bytes(picture())
    (tmp_path / "l.txt").write_text("".join(f"{name} 0:1\n" for name in NAMES[:9]))
    with pytest.raises(UserError, match="2 different pictures, but there are 1"):
        build(BuildSettings(list=tmp_path / "l.txt", output=tmp_path / "out", val_fraction=0.3))
    with pytest.raises(UserError, match="leaves none.*--keep_copies"):
        build(BuildSettings(list=tmp_path / "l.txt", val_list=tmp_path / "l.txt", output=tmp_path / "own"))


def test_a_test_set_of_another_command_survives_a_new_split(split, table, tmp_path):
    build(BuildSettings(list=table, output=tmp_path / "out/test", workers=1))
    assert split(val_fraction=0.5)["test"] == set(NAMES)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 21, "group_column": "patient"}, "needs at least 21 groups, but there are 20"),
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
