"""Sets whose class numbers count from 1, and Open Images' unlisted classes."""

import pytest

from resnet.comm.world import World
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.records import classes, open_splits
from tests.data_support import named_labels, opened, picture, write_shard

IMAGE = picture()
OPEN_IMAGES = "ImageID,Source,LabelName,Confidence\na,human,cat,1\nb,human,dog,1\na,human,owl,0\n"


def shard(path, numbers, key="image/class/label"):
    write_shard(path, [{"image/encoded": IMAGE, key: number} for number in numbers])


@pytest.mark.parametrize(
    ("key", "numbers", "count"),
    [
        ("image/class/label", range(1, 1001), 1000),
        ("image/class/label", [17, 400, 1000], 1000),
        ("label", [1, 2, 3], 3),
        ("labels", [[1, 5], [2]], 5),
    ],
)
def test_shards_that_count_from_one_need_the_flag(tmp_path, key, numbers, count):
    shard(tmp_path / "train-0", numbers, key)
    with pytest.raises(UserError, match="--label_offset=1"):
        opened(tmp_path)
    assert [opened(tmp_path, label_offset=offset).class_num for offset in (1, 0)] == [count, count + 1]


def test_a_class_count_does_not_hide_it_where_the_sample_lacks_the_last_class(tmp_path, monkeypatch):
    monkeypatch.setattr(classes, "_SURVEYED_RECORDS", 4)
    shard(tmp_path / "train-0", [3 if n == 77 else 1 + n % 2 for n in range(200)])
    with pytest.raises(UserError, match="--label_offset=1"):
        opened(tmp_path, class_num=3)


@pytest.mark.parametrize("names", ["0:background\n1:cat\n2:dog\n", "0:cat\n1:dog\n"])
def test_names_beside_such_shards_go_with_their_classes(tmp_path, names):
    shard(tmp_path / "train-0", [1, 2])
    (tmp_path / "labels.txt").write_text(names)
    with pytest.raises(UserError, match="--label_offset=1"):
        opened(tmp_path)
    assert opened(tmp_path, label_offset=1).class_names == ("cat", "dog")


def test_a_class_0_that_is_named_or_in_another_split_settles_it(tmp_path):
    shard(tmp_path / "a/train-0", [1, 2])
    (tmp_path / "a/labels.txt").write_text("0:ant\n1:cat\n2:dog\n")
    assert opened(tmp_path / "a").class_names == ("ant", "cat", "dog")
    shard(tmp_path / "b/train-0", [0, 2])
    shard(tmp_path / "b/validation-0", [1, 2])
    assert [split.class_num for split in open_splits(tmp_path / "b", RecordSettings(), World())] == [3, 3]


@pytest.mark.parametrize(
    ("name", "text", "known"),
    [
        ("l.txt", "a.jpg 1\nb.jpg 2\nc.jpg 3\n", False),
        ("l.txt", "a.jpg 1:1 3:1\nb.jpg 2:1\n", False),
        ("l.csv", "image,label\na.jpg,1\nb.jpg,2\nc.jpg,3\n", False),
        ("l.txt", "a.jpg 1\nb.jpg 2\nc.jpg 1\n" * 3, True),
    ],
)
def test_lists_that_count_from_one_need_the_flag(read, name, text, known):
    with pytest.raises(UserError, match="--label_offset=1"):
        read(text, name, known)
    assert read(text, name, known, label_offset=1).class_num == 3


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (OPEN_IMAGES, {}),
        (OPEN_IMAGES, {"tag_column": "LabelName"}),
        (OPEN_IMAGES.replace("ImageID", "image"), {"format": "openimages"}),
        (OPEN_IMAGES.lower(), {}),
    ],
)
def test_open_images_leaves_unlisted_classes_unknown(read, text, settings):
    assert named_labels(read(text, **settings)) == {"a": {"cat": 1, "dog": -1}, "b": {"cat": -1, "dog": 1, "owl": -1}}


@pytest.mark.parametrize(
    "text", ["image_id,label_name\na,cat\nb,dog\n", "ImageID,LabelName,Confidence,XMin\na,cat,1,0\nb,dog,1,0\n"]
)
def test_other_tables_with_such_headings_are_complete(read, text):
    assert named_labels(read(text)) == {"a": {"cat": 1}, "b": {"dog": 1}}


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (OPEN_IMAGES.replace(",0", ",1"), {}),
        ("ImageID,LabelName,Confidence,XMin\na,/m/01,1,0\nb,/m/02,1,0\n", {}),
        (OPEN_IMAGES, {"dense": True}),
    ],
)
def test_open_images_stops_where_unknown_classes_make_no_sense(read, text, settings):
    with pytest.raises(UserError, match="--unlisted=absent"):
        read(text, known=False, **settings)
    assert len(read(text, known=False, unlisted="absent", **settings)) == 2
