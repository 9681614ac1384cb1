import json
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.errors import UserError
from resnet.prepare.importers.readers import text as lists
from tests.data_support import built, files_in, labels_of, opened, save_pictures
from tests.support import shared_data

NAMES = ["a.jpg", "my photo 2.jpg", "sub/café.jpg", "#1.jpg"]
LABELS = {"a.jpg": {0: 1, 2: 0.5}, "my photo 2.jpg": {1: 1}, "sub/café.jpg": {0: -1, 2: 1}, "#1.jpg": {}}
LIST = "a.jpg\t0:1\t2:0.5\nmy photo 2.jpg\t1:1\nsub/café.jpg\t0:-1\t2:1\n#1.jpg\n"
COLUMNS = "image,cat,dog,owl\na.jpg,1,0,0.5\nmy photo 2.jpg,0,1,0\nsub/café.jpg,-1,0,1\n#1.jpg,0,0,0\n"
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").rstrip().encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blanks and comments": lambda text: text.replace("\n", '\n\n# "old.jpg 1:1\n').encode(),
    "title": lambda text: f"Labels, exported 2024-01-01 10:30\n\n{text}".encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "spaces": lambda text: text.replace("\t", "  ").replace(",", ", ").encode(),
    "header or tabs": lambda text: (f"image\tlabels\n{text}" if "\t" in text else text.replace(",", "\t")).encode(),
    "european": lambda text: text.replace(",", ";").replace("\t", ";").replace("0.5", "0,5").encode(),
    "trailing cells": lambda text: text.replace("\n", "\t\t\n" if "\t" in text else ",,\n").encode(),
}


@pytest.fixture
def load(tmp_path):
    """Build from a label file with this content, beside the pictures."""
    save_pictures(tmp_path, NAMES)

    def build_from(content, name="labels.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return built(tmp_path / name, tmp_path / "out", overwrite=True, **settings)

    return build_from


def by_class_name(dataset):
    return {k: {dataset.class_names[i]: v for i, v in row.items()} for k, row in labels_of(dataset).items()}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize(
    ("text", "name"), [(LIST, "list.txt"), (COLUMNS, "table.csv"), (COLUMNS, "table.txt")], ids=range(3)
)
def test_files_as_people_save_them_give_the_same_bytes(load, tmp_path, text, name, way):
    assert labels_of(load(text, name)) == LABELS
    clean = files_in(tmp_path / "out")
    load(SAVED_AS[way](text), name)
    assert files_in(tmp_path / "out") == clean


@given(
    st.from_regex(r"[a-zé0-9]([a-zé0-9 :,.]{0,12}[a-z])?", fullmatch=True),
    st.dictionaries(st.integers(0, 20_000), st.sampled_from([1.0, 0.8, 0.25, -1.0]), max_size=5),
    st.sampled_from(["\t", " ", "  ", " \t", ";", ",", ", "]),
)
def test_a_list_line_round_trips(stem, labels, separator):
    path, text = lists.split_line(separator.join([f"{stem}.jpg", *(f"{i}:{v:g}" for i, v in labels.items())]))
    pairs = [word.split(":") for word in lists._tidied(text).split()]
    assert (path.strip(), {int(index): float(value) for index, value in pairs}) == (f"{stem}.jpg", labels)


def test_only_bare_indices_make_a_single_label_set(load):
    assert load("a.jpg 2\nmy photo 2.jpg 0\n", "l.txt").single_label
    assert not load("a.jpg 2:1\nmy photo 2.jpg 0:1\n", "l.txt").single_label
    assert labels_of(load("a.jpg 2 4\nmy photo 2.jpg 0\n", "l.txt")) == {
        "a.jpg": {2: 1, 4: 1},
        "my photo 2.jpg": {0: 1},
    }


@pytest.mark.parametrize(
    "text",
    [
        "image,tags\na.jpg,cat dog\nmy photo 2.jpg,dog\n",
        "image_name,tags\na,cat dog\nmy photo 2,dog\n",
        'file,labels\na.jpg,"cat, dog"\nmy photo 2.jpg,dog\n',
        "a.jpg,cat;dog\nmy photo 2.jpg,dog\n",
        ",labels,age,path\n0,cat|dog,31,a.jpg\n1,dog,45,my photo 2.jpg\n",
        "image,labels\na.jpg,\"['cat', 'dog']\"\nmy photo 2.jpg,['dog']\n",
        "filename,width,class\na.jpg,9,cat\nmy photo 2.jpg,9,dog\na.jpg,9,dog\n",
        "id,cat,dog\na,yes,TRUE\nmy photo 2,,x\n",
        'ImageID,Source,LabelName,Confidence\na,h,cat,1\nmy photo 2,h,dog,\nmy photo 2,h,cat,0\na,h,dog,"1,0"\n',
    ],
)
def test_tables_of_every_shape(load, text):
    found = {Path(name).stem: labels for name, labels in by_class_name(load(text)).items()}
    assert found == {"a": {"cat": 1, "dog": 1}, "my photo 2": {"dog": 1}}


@pytest.mark.parametrize(
    ("text", "message", "cure", "expected"),
    [
        (
            "image,tags\na.jpg,traffic light\n",
            ":2: 'traffic light' could be one tag",
            {"tag_separator": "none"},
            {0: 1},
        ),
        ("image,x,y\na.jpg,-1,1\n", "only 1 and -1", {"minus_one": "absent"}, {1: 1}),
        ("image,age,cat\na.jpg,31,1\n", "'age' hold something other", {"skip_columns": "age"}, {0: 1}),
        ("image,kind,place\na.jpg,cat,zoo\n", "--tag_column", {"tag_column": "kind"}, {0: 1}),
    ],
)
def test_an_ambiguous_table_says_why_and_a_flag_settles_it(load, text, message, cure, expected):
    with pytest.raises(UserError, match=message):
        load(text)
    assert labels_of(load(text, **cure)) == {"a.jpg": expected}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.txt", "a.jpg 0 1 0\n#1.jpg 1 1 0\n", "class indices or a column per class"),
        ("l.csv", "a.jpg,0,1\n#1.jpg,1,1\n", "no header"),
        ("l.csv", "image,cat,cat\na.jpg,0,1\n", "repeated"),
        ("l.csv", 'image,tags\na.jpg,"cat\nb.jpg,dog\n', ":2: a quotation mark is never closed"),
        ("l.json", '{"images": [', "not valid JSON"),
        ("l.json", "[]", "no categories"),
        ("l.txt", "", "no class index"),
    ],
)
def test_what_cannot_be_understood_is_refused(load, tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load(text, name)
    assert not (tmp_path / "out").exists()


def test_an_unquoted_decimal_comma_is_rejected_not_shifted(load, tmp_path):
    dataset = load("image,cat,dog\na.jpg,0,5,1\n#1.jpg,1,0\nsub/café.jpg,0,1\n", max_rejects=1)
    assert labels_of(dataset) == {"#1.jpg": {0: 1}, "sub/café.jpg": {1: 1}}
    assert '2,a.jpg,"bad label: more cells' in (tmp_path / "out/rejects.csv").read_text()


def test_coco_ids_become_indices_in_order(load):
    coco = {
        "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "sub/café.jpg"}],
        "annotations": [{"image_id": 7, "category_id": c, "iscrowd": 1} for c in (10, 2, 10)],
        "categories": [{"id": 10, "name": "ant"}, {"id": 2, "name": "owl"}, {"id": 5, "name": "bee"}],
    }
    dataset = load(json.dumps(coco, ensure_ascii=False).encode("utf-16"), "instances.json")
    assert dataset.class_names == ("owl", "bee", "ant")
    assert labels_of(dataset) == {"a.jpg": {0: 1, 2: 1}, "sub/café.jpg": {}}


def voc_file(*objects):
    items = (
        f"<object><name>{n}</name><difficult>{d}</difficult><part><name>hand</name></part></object>" for n, d in objects
    )
    return f"<annotation><filename>stale.jpg</filename>{''.join(items)}</annotation>"


def test_voc_difficult_parts_image_sets_and_broken_files(tmp_path):
    save_pictures(tmp_path / "JPEGImages", ["a.jpg", "b.jpg"])
    files = {
        "Annotations/a.xml": voc_file(("dog", 1), ("cat", 1), ("cat", 0)),
        "Annotations/b.xml": voc_file(("owl", 0)),
        "Annotations/c.xml": "<annotation>\n<object>",
        "Annotations/d.xml": '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>',
        "ImageSets/Main/train.txt": "a\n",
        "ImageSets/Main/val.txt": "b\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    everything = built(tmp_path, tmp_path / "all", max_rejects=0.5)
    assert by_class_name(everything) == {"a.jpg": {"cat": 1, "dog": -1}, "b.jpg": {"owl": 1}}
    assert 'c.xml,2,c,"bad annotation' in (tmp_path / "all/rejects.csv").read_text()
    sets = tmp_path / "ImageSets/Main"
    built(sets / "train.txt", tmp_path / "split", val_list=sets / "val.txt")
    assert labels_of(opened(tmp_path / "split/val")) == {"b.jpg": {2: 1}}


def test_class_folders_give_train_and_val_the_same_indices(tmp_path):
    save_pictures(tmp_path / "in", ["train/cat/1.jpg", "train/dog/deep/no_suffix", "val/dog/3.JPG", "val/.git/4.jpg"])
    (tmp_path / "in/train/cat/Thumbs.db").write_text("junk")
    train = built(None, tmp_path / "both", images=tmp_path / "in")
    assert train.single_label
    assert by_class_name(train) == {"cat/1.jpg": {"cat": 1}, "dog/deep/no_suffix": {"dog": 1}}
    for split in ("train", "val"):
        built(None, tmp_path / "apart" / split, images=tmp_path / "in" / split)
    assert (
        labels_of(opened(tmp_path / "both/val")) == labels_of(opened(tmp_path / "apart/val")) == {"dog/3.JPG": {1: 1}}
    )


def test_an_output_among_the_class_folders_is_no_class(tmp_path):
    save_pictures(tmp_path, ["train/1.jpg", "bus/2.jpg"])
    assert built(None, tmp_path / "records", images=tmp_path).class_names == ("bus", "train")


def test_ancestors_take_the_highest_confidence_below_them(load, tmp_path):
    (tmp_path / "tree.txt").write_text("0\tn0\t-1\tanimal\n1\tn1\t0\tdog\n2\tn2\t1\tpug\n3\tn3\t0\tcat\n")
    dataset = load("a.jpg 2:0.5 3:0.75\n#1.jpg 2:-1\n", "l.txt", dictionary=tmp_path / "tree.txt", add_ancestors=True)
    assert by_class_name(dataset) == {
        "a.jpg": {"animal": 0.75, "dog": 0.5, "pug": 0.5, "cat": 0.75},
        "#1.jpg": {"pug": -1},
    }


def listed(folder):
    rows = (line.split("\t") for line in (folder / "list.txt").read_text().splitlines())
    return {
        Path(path).name: {int(i): float(v) for i, v in (pair.split(":") for pair in pairs)} for path, *pairs in rows
    }


def test_real_voc_and_coco_equal_their_lists(tmp_path):
    voc, coco = shared_data("voc-coco-fullsize/voc"), shared_data("voc-coco-fullsize/coco")
    assert labels_of(built(voc / "Annotations", tmp_path / "voc")) == listed(voc)
    train, val = (coco / f"annotations/instances_{split}2017.json" for split in ("train", "val"))
    dataset = built(train, tmp_path / "coco", val_list=val)
    assert labels_of(dataset) | labels_of(opened(tmp_path / "coco/val")) == listed(coco)
    assert list(dataset.class_names) == [
        line.split("\t")[1] for line in (coco / "dictionary.txt").read_text().splitlines()
    ]


@pytest.mark.parametrize("name", ["all_bounding_boxes.csv", "instances_default.json"])
def test_real_exports_of_voc_name_the_same_classes(tmp_path, name):
    voc = shared_data("voc-coco-fullsize/voc")
    dataset = built(voc / "other-formats" / name, tmp_path / "out", images=voc, dictionary=voc / "dictionary.txt")
    assert labels_of(dataset) == {image: dict.fromkeys(labels, 1) for image, labels in listed(voc).items()}
