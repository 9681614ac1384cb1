"""What a build says of its input, and how it treats repeats, splits, folders and failure."""

import json

import pytest

from resnet.errors import UserError
from resnet.prepare import BuildSettings
from resnet.prepare.importers import read_splits
from tests.data_support import built, files_in, labels_of, named_labels, numbered_list, opened, save_pictures


def test_the_format_the_columns_and_three_records_are_shown(read, caplog):
    read("file,age,tags\na.jpg,31,cat\nb.jpg,45,dog|owl\nc.jpg,7,\n")
    for text in ("CSV with ','", "images in 'file'", "class names in 'tags'", "left out: 'age'"):
        assert text in caplog.text
    assert [line for line in caplog.messages if line.startswith("  ")] == [
        "  a.jpg: cat",
        "  b.jpg: dog, owl",
        "  c.jpg: no label",
    ]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("image,tags\na.jpg,cat\nb.jpg,\n", "one class only"),
        ("image,cat,dog\na.jpg,0,0\nb.jpg,0,0\n", "has a positive label"),
        ("image,cat,dog\na.jpg,1,1\nb.jpg,1,1\n", "has a negative label"),
        ("image,cat,dog\na.jpg,1,0\nb.jpg,1,0\n", "have the same classes"),
        ("image,tags\na.jpg,cat|test\nb.jpg,dog\n", "named like splits"),
        ("image,tags\na.jpg,cat|#REF!\nb.jpg,dog\n", "look like values"),
        ("image,cat,dog\na.jpg,1,0\nb.jpg,1e-40,1\n", "confidences such as"),
        ("image,['cat','dog']\na.jpg,1\nb.jpg,0\n", "brackets or quotes"),
        ("image,labels\na.jpg,cat (0.9)\nb.jpg,dog (80%);owl\n", "'cat (0.9)', 'dog (80%)' look like values"),
        ("image,labels\na.jpg,1-0-0\nb.jpg,0-1-1\n", "look like values"),
        ("cat dog barn owl\na.jpg 1 0 0\nb.jpg 0 1 1\n", "'cat' for the heading of the images"),
    ],
)
def test_an_odd_result_is_a_warning(read, caplog, text, doubt):
    read(text, known=False)
    assert doubt in caplog.text


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("image,label,status\na.jpg,cat,accepted\nb.jpg,dog,rejected\n", "--confidence_column"),
        ('image,labels,ok\na.jpg,cat,[true]\nb.jpg,dog;owl,"[true, false]"\n', "--confidence_column"),
    ],
)
def test_a_column_that_judges_the_labels_is_not_passed_over(read, text, cure):
    with pytest.raises(UserError, match=cure):
        read(text)


def test_vectors_raise_no_doubt_of_their_offset(read, caplog):
    read("b.jpg,0 1 1")
    assert "--label_offset" not in caplog.text


def test_a_test_table_without_a_class_is_warned_of(read, tmp_path, caplog):
    (tmp_path / "set/test.csv").write_text("image,OWL,dog\nc.jpg,0,1\n")
    read("image,cat,dog,owl\na.jpg,1,0,0\nb.jpg,0,1,1\n", test_list=tmp_path / "set/test.csv")
    assert "lacks the training set's classes 'cat';" in caplog.text


def test_images_and_masks_are_doubtful_classes(tmp_path, caplog):
    save_pictures(tmp_path / "set", ["images/a.jpg", "masks/a.jpg"])
    built(None, tmp_path / "out", images=tmp_path / "set", workers=1)
    assert "'images', 'masks' are named like the folders" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\na.jpg,train\nb.jpg,val\n", "names of splits"),
        ("image,tags\na.jpg,['cat'|'dog'\nb.jpg,dog\n", "pieces of a list"),
    ],
)
def test_names_that_are_surely_no_classes_stop_the_build(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text, known=False)


def test_ids_that_were_taken_for_labels_are_noticed(tmp_path, caplog):
    built(numbered_list(tmp_path, 20, classes=20), tmp_path / "out")
    assert "a class of its own" in caplog.text


def test_validation_is_compared_with_training(read, tmp_path, caplog):
    (tmp_path / "set/val.csv").write_text("image,tags\nb.jpg,dog\nc.jpg,owl\n")
    read("image,tags\na.jpg,cat\nb.jpg,dog\n", val_list=tmp_path / "set/val.csv")
    assert "has the classes 'dog', 'owl', which" in caplog.text
    assert "Of the 2 training images, 1 are copies of validation images" in caplog.text


COCO = {
    "images": [{"id": number, "file_name": f"{name}.jpg"} for number, name in enumerate("aba")],
    "annotations": [{"image_id": number, "category_id": number} for number in range(3)],
    "categories": [{"id": number, "name": name} for number, name in enumerate(["cat", "dog", "owl"])],
}
REPEATS = {
    "pairs.txt": "a.jpg 0:1\nb.jpg 1:1\na.jpg 2:1\n",
    "single.txt": "a.jpg 0\nb.jpg 1\n./a.jpg 2\n",
    "tags.csv": "image,tags\na.jpg,cat\nb.jpg,dog\na.jpg,owl\n",
    "columns.csv": "image,cat,dog,owl\na.jpg,1,0,0\nb.jpg,0,1,0\na.jpg,0,0,1\n",
    "open.csv": "ImageID,LabelName,Confidence\na,cat,1\nb,dog,1\na,owl,1\na,dog,0\nb,cat,0\nb,owl,0\n",
    "rows.json": json.dumps([["a.jpg", "cat"], ["b.jpg", "dog"], ["a.jpg", "owl"]]),
    "coco.json": json.dumps(COCO),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_rows_are_joined_and_counted_in_every_format(read, caplog, name):
    dataset = read(REPEATS[name], name)
    assert (len(dataset), dataset.single_label) == (2, False)
    assert named_labels(dataset) == {"a": {"cat": 1, "owl": 1}, "b": {"dog": 1}}
    rows = 6 if name == "open.csv" else 3
    assert f"Joined {rows - 2} repeated rows" in caplog.text
    assert len(read(REPEATS[name], name, keep_repeats=True)) == rows


def test_a_single_label_set_cannot_join_two_classes(read):
    assert read("a.jpg 0\nb.jpg 1\na.jpg 0\n", "l.txt").single_label
    with pytest.raises(UserError, match=r"l.txt:1: a.jpg: other rows give it other classes"):
        read(REPEATS["single.txt"], "l.txt", single_label=True)


def test_joining_repeats_keeps_the_split(tmp_path):
    labels = numbered_list(tmp_path / "in", 30)
    labels.write_text(labels.read_text() + "".join(labels.read_text().splitlines(keepends=True)[:9]) * 5)
    for keep in (True, False):
        built(labels, tmp_path / str(keep), val_fraction=0.3, keep_repeats=keep)
    assert labels_of(opened(tmp_path / "True/val")) == labels_of(opened(tmp_path / "False/val"))


@pytest.mark.parametrize(("heading", "values"), [("is_valid", "False False True"), ("Split", "train Training valid")])
def test_a_column_of_splits_divides_the_rows_unless_declined(read, tmp_path, heading, values):
    rows = map(",".join, zip(("a.jpg,1,0", "b.jpg,0,1", "c.jpg,1,1"), values.split(), strict=True))
    text = "\n".join([f"image,cat,dog,{heading}", *rows])
    whole = read(text, known=False, split_column="none")
    assert (len(whole), whole.class_names) == (3, ("cat", "dog"))
    assert set(named_labels(read(text, known=False))) == {"a", "b"}
    assert set(named_labels(read(text, known=False, split_column=heading))) == {"a", "b"}
    assert named_labels(opened(tmp_path / "out/val")) == {"c": {"cat": 1, "dog": 1}}


def test_a_train_is_a_class_and_other_columns_can_be_read(read, tmp_path):
    assert read("image,bus,train\na.jpg,1,0\nb.jpg,0,1\n", known=False).class_names == ("bus", "train")
    (tmp_path / "set/l.csv").write_text("image,tags,patient\n/old/a.jpg,cat,p1\n/old/b.jpg,dog,p2\n")
    (found,) = read_splits(BuildSettings(list=tmp_path / "set/l.csv", output="unused"), None, tmp_path).values()
    assert list(found.column("Patient", "flag")) == [("a.jpg", "p1"), ("b.jpg", "p2")]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Train", "Val"),
        ("training", "validation"),
        ("TRAIN", "valid"),
        ("train_set", "val_set"),
        ("pets/train", "pets/val"),
        ("archive/pets/images/Training", "archive/pets/images/Validation"),
        ("seg_train/seg_train", "seg_val/seg_val"),
        ("train/images", "val/images"),
        ("train2017", "val2017"),
        ("Training Data", "Validation Data"),
    ],
)
def test_folders_of_splits_are_not_classes(tmp_path, train, val):
    save_pictures(tmp_path / "in", [f"{train}/cat/a.jpg", f"{train}/dog/b.jpg", f"{val}/cat/c.jpg"])
    assert named_labels(built(None, tmp_path / "out", images=tmp_path / "in")) == {"a": {"cat": 1}, "b": {"dog": 1}}
    assert named_labels(opened(tmp_path / "out/val")) == {"c": {"cat": 1}}


def test_a_second_column_of_labels_is_read_or_declined(read):
    text = "image,label,secondary_label\na.jpg,cat,\nb.jpg,dog,owl\n"
    with pytest.raises(UserError, match="--tag_column=label,secondary_label to read it, or --tag_column=label not"):
        read(text)
    assert named_labels(read(text, tag_column="label,secondary_label"))["b"] == {"dog": 1, "owl": 1}


def test_a_table_beside_class_folders_is_not_passed_over(tmp_path):
    save_pictures(tmp_path / "in", ["cat/1.jpg", "dog/2.jpg"])
    (tmp_path / "in/metadata.csv").write_text("file_name,labels\ncat/1.jpg,owl\n")
    with pytest.raises(UserError, match="give that as --list, or --format=folders"):
        built(None, tmp_path / "out", images=tmp_path / "in")
    assert built(None, tmp_path / "out", images=tmp_path / "in", format="folders").class_names == ("cat", "dog")


def test_splits_inside_class_folders_are_obeyed(tmp_path):
    save_pictures(tmp_path / "in", ["cat/train/a.jpg", "cat/Test/b.jpg", "dog/train/c.jpg", "dog/Test/d.jpg"])
    assert named_labels(built(None, tmp_path / "out", images=tmp_path / "in")) == {"a": {"cat": 1}, "c": {"dog": 1}}
    assert set(named_labels(opened(tmp_path / "out/test"))) == {"b", "d"}
    assert len(built(None, tmp_path / "all", images=tmp_path / "in", split_column="none")) == 4


def test_a_picture_in_two_class_folders_has_both_or_stops_the_build(tmp_path):
    save_pictures(tmp_path / "in", ["cat/1.jpg", "dog/1.jpg", "cat/2.jpg"])
    assert built(None, tmp_path / "one", images=tmp_path / "in").single_label
    (tmp_path / "in/dog/2.jpg").write_bytes((tmp_path / "in/cat/2.jpg").read_bytes())
    with pytest.raises(UserError, match=r"dog/2\.jpg are one picture.*--nosingle_label"):
        built(None, tmp_path / "two", images=tmp_path / "in")
    joined = built(None, tmp_path / "two", images=tmp_path / "in", single_label=False)
    assert labels_of(joined) == {"cat/1.jpg": {0: 1}, "dog/1.jpg": {1: 1}, "cat/2.jpg": {0: 1, 1: 1}}
    assert len(built(None, tmp_path / "three", images=tmp_path / "in", single_label=True)) == 4


def test_a_test_folder_is_left_out_aloud(tmp_path, caplog):
    save_pictures(tmp_path / "in", ["Train/cat/a.jpg", "Train/dog/b.jpg", "Test/cat/c.jpg"])
    assert set(named_labels(built(None, tmp_path / "out", images=tmp_path / "in"))) == {"a", "b"}
    assert f"Leaving out {tmp_path}/in/Test" in caplog.text


@pytest.mark.parametrize("names", [["train/a.jpg", "val/b.jpg"], ["Test/cat/a.jpg", "Val/cat/b.jpg"]])
def test_splits_without_classes_stop(tmp_path, names):
    save_pictures(tmp_path / "in", names)
    with pytest.raises(UserError, match="names of splits"):
        built(None, tmp_path / "out", images=tmp_path / "in")


@pytest.mark.parametrize("text", ["a.jpg 0:1\nb.jpg 1:1\n", "id,x,y\na,1,0\nb,0,1\n", "a 0\nb 1\n"], ids=range(3))
@pytest.mark.parametrize(
    "places", ["set/Images set/Images", "set/original set/original", "set/Images/x set/Images/y", "photos photos"]
)
def test_pictures_are_found_near_the_labels(tmp_path, text, places):
    save_pictures(tmp_path, [f"{place}/{name}.jpg" for place, name in zip(places.split(), "ab", strict=True)])
    (tmp_path / "set").mkdir(exist_ok=True)
    (tmp_path / "set/labels.txt").write_text(text)
    assert sorted(map(list, labels_of(built(tmp_path / "set/labels.txt", tmp_path / "out")).values())) == [[0], [1]]


def test_two_folders_with_the_pictures_need_a_choice(tmp_path):
    save_pictures(tmp_path, ["day/a.jpg", "night/a.jpg"])
    (tmp_path / "labels.txt").write_text("a.jpg 0:1\n")
    with pytest.raises(UserError, match="choose one with --images"):
        built(tmp_path / "labels.txt", tmp_path / "out")


def test_a_failed_build_cannot_be_opened_until_it_is_mended(tmp_path):
    labels = numbered_list(tmp_path / "in", 10)
    (tmp_path / "in/3.jpg").unlink()
    with pytest.raises(UserError, match="over --max_rejects"):
        built(labels, tmp_path / "out", val_fraction=0.3)
    for path in (tmp_path / "out", tmp_path / "out/val", *tmp_path.glob("out/train/*.tfrecords")):
        with pytest.raises(UserError, match=r"failed: .* 1 rejected"):
            opened(path)
    assert len(built(labels, tmp_path / "out", max_rejects=0.1)) == 9
    assert len(built(numbered_list(tmp_path / "in", 10), tmp_path / "out")) == 10
    assert not (tmp_path / "out/rejects.csv").exists()


def test_a_wrong_image_folder_does_not_cost_the_old_records(tmp_path):
    labels = numbered_list(tmp_path / "in", 10)
    built(labels, tmp_path / "out")
    before = files_in(tmp_path / "out")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="images are missing"):
        built(labels, tmp_path / "out", images=tmp_path / "empty", overwrite=True)
    assert files_in(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["pets_{}", "{}-sample"])
def test_folders_of_splits_may_share_a_title(tmp_path, name):
    splits = [name.format(split) for split in ("train", "val")]
    save_pictures(tmp_path / "set", [f"{split}/{kind}/{kind}.jpg" for split in splits for kind in ("cat", "dog")])
    train = built(None, tmp_path / "out", images=tmp_path / "set", workers=1)
    assert named_labels(train) == named_labels(opened(tmp_path / "out/val")) == {"cat": {"cat": 1}, "dog": {"dog": 1}}
