"""Inputs that have two readings, or one that is easily missed. Each gives the right labels or a stop with its cure."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from PIL import Image

from resnet.errors import UserError
from resnet.images import decode
from resnet.prepare import BuildSettings
from resnet.prepare.importers import read_splits
from tests.data_support import built, labels_of, named_labels, opened, picture, save_pictures

RIGHT = {"a": {"cat": 1}, "b": {"dog": 1, "owl": 1}, "c": {"cat": 1, "dog": 1}}
TAGS = {"a": "cat", "b": "dog;owl", "c": "cat;dog"}
FLAGS = {"a": "1,0,0", "b": "0,1,1", "c": "1,1,0"}


def table(header, row):
    return "\n".join([header, *(row.format(n=n, i=i, t=TAGS[i], f=FLAGS[i], b=n % 2) for n, i in enumerate("abc"))])


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def objects(write_one):
    return "\n".join(json.dumps(write_one(f"{image}.jpg", list(tags))) for image, tags in RIGHT.items())


READ = {
    "mask first": table("mask_path,image_path,tags", "masks/{i}.png,{i}.jpg,{t}"),
    "mask beside ids": table("image_id,mask,tags", "{i},masks/{i}.png,{t}"),
    "mask by its folder": table("first,second,tags", "masks/{i}.png,{i}.jpg,{t}"),
    "address first": table("url,id,tags", "https://example.com/{n}x.jpg,{i},{t}"),
    "path and name": table("filepath,filename,tags", "/old/{i}.jpg,{i}.jpg,{t}"),
    "unquoted commas": "image,tags\na.jpg,cat\nb.jpg,dog,owl\nc.jpg,cat,dog\n",
    "spellings": "image,tags\na.jpg,cat\nb.jpg,\uff44\uff4f\uff47;owl\nc.jpg,Cat;dog.\nb.jpg,dog\nc.jpg,cat\n",
    "transposed": "class,a.jpg,b.jpg,c.jpg\ncat,1,0,1\ndog,0,1,1\nowl,0,1,0\n",
    "transposed as by R": '"a.jpg","b.jpg","c.jpg"\n"cat",1,0,1\n"dog",0,1,1\n"owl",0,1,0\n',
    "keyed lines": objects(lambda image, tags: {image: tags}),
    "keyed items": json.dumps([{f"{image}.jpg": list(tags)} for image, tags in RIGHT.items()]),
    "sparse by class": json.dumps(
        {"cat": {"a.jpg": 1, "c.jpg": 1}, "dog": {"b.jpg": 1, "c.jpg": 1}, "owl": {"b.jpg": 1}}
    ),
    "label studio's table": table("annotation_id,annotator,animal,id,image", "1{n},1,{t},{n},{i}.jpg"),
    "pixel spacing": table("Image Index,Finding Labels,OriginalImagePixelSpacing[x,y]", "{i}.jpg,{t},0.1{n},0.1{n}"),
    "id of the object": table("image,object_id,species", "{i}.jpg,1{n},{t}"),
    "total": table("image,cat,dog,owl", "{i}.jpg,{f}") + "\nTotal,2,2,1",
    "commented out": "image,tags\n#0.jpg,owl\na.jpg,cat\n#b.jpg,cat\nb.jpg,dog;owl\nc.jpg,cat;dog\n",
    "numbers with a sign": table("no,image,tags", "#{n},{i}.jpg,{t}"),
}


@pytest.mark.parametrize("case", READ)
def test_what_has_one_reading_is_read(read, tmp_path, case):
    save_pictures(tmp_path / "set/masks", ["a.png", "b.png", "c.png"], first_seed=7)
    dataset = read(READ[case], known=False)
    assert named_labels(dataset) == RIGHT
    assert not any("mask" in name for name in labels_of(dataset))


NEGATED = objects(lambda image, tags: {"image": image, "labels": [{"name": tag, "negated": False} for tag in tags]})
SETTLED = {
    "two eyes": (
        table("ID,Left-Fundus,Right-Fundus,labels,filename", "{n},a.jpg,c.jpg,{t},{i}.jpg"),
        "'Left-Fundus', 'Right-Fundus', 'filename' all name images.*--image_column",
        {"image_column": "filename"},
    ),
    "weight": (table("image,cat,dog,owl,score_weight", "{i}.jpg,{f},{b}.0"), "--skip_columns=score_weight", None),
    "verified": (table("image,cat,dog,owl,isVerified", "{i}.jpg,{f},{b}"), "--skip_columns=isVerified", None),
    "spelt otherwise": (table("image,cat,dog,owl,brightness", "{i}.jpg,{f},0.{n}5"), "--skip_columns=brightness", None),
    "grades": (table("image,cat,dog,owl,grade,size", "{i}.jpg,{f},{n},{n}"), "--skip_columns=grade,size", None),
    "flag beside tags": (
        table("image,tags,correct", "{i}.jpg,{t},{b}"),
        "--tag_column=tags not",
        {"tag_column": "tags"},
    ),
    "slash": ("image,tags\na.jpg,cat\nb.jpg,dog/owl\nc.jpg,cat/dog\n", "--tag_separator", {"tag_separator": "/"}),
    "and": ("image,tags\na.jpg,cat\nb.jpg,dog and owl\nc.jpg,cat and dog\n", "--tag_sep", {"tag_separator": " and "}),
    "slash in a list": (
        '{"a.jpg": ["cat"], "b.jpg": ["dog/owl"], "c.jpg": ["cat", "dog"]}',
        "join other classes",
        {"tag_separator": "/"},
    ),
    "unknown key": (NEGATED, "'negated'.*--skip_columns=negated", None),
}


@pytest.mark.parametrize("case", SETTLED)
def test_what_has_two_readings_stops_and_its_cure_works(read, case):
    text, message, cure = SETTLED[case]
    with pytest.raises(UserError, match=message):
        read(text, known=False)
    cure = cure or {"skip_columns": message.rpartition("=")[2]}
    assert named_labels(read(text, **{"known": False} | cure)) == RIGHT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,tags,split\na.jpg,cat,train\nb.jpg,dog,owl,test\n", "more cells"),
        ("image,tags,notes\na.jpg,cat\nb.jpg,dog,owl\nc.jpg,cat,dog\n", "'notes' holds names of classes"),
        ("image,tags\na.jpg,cat\nb.jpg,dog,0.9\n", "more cells"),
        ("image,tags\na.jpg,cat;dog\nb.jpg,dog,owl\nc.jpg,cat dog\n", "join other classes"),
        ("image,tags\na.jpg,cat\nb.jpg,dog\nc.jpg,cat_dog\n", "join other classes"),
        ("image,tags\na.jpg,hotdog\nb.jpg,hot-dog\n", "one class or several"),
        ("image,tags\na.jpg,dog\nb.jpg,dog?\n", "one class or several"),
        ("image,label\na.jpg,a\nb.jpg,A\n", "one class or several"),
        ("image,Dog,dog\na.jpg,1,0\nb.jpg,0,1\n", "one class or several"),
        ("image,cat,dog\n" + "a.jpg,1,0\n" * 5000 + "b.jpg,0,3\n", "'dog' hold something other"),
        ("image,species_id,site\na.jpg,7,north\nb.jpg,7,south\n", "'species_id' may hold labels too"),
        ("image,diagnosis,image_category\na.jpg,mole,photo\nb.jpg,wart,scan\n", "'diagnosis' may hold labels too"),
        ("image,finding,severity\na.jpg,edema,3\na.jpg,mass,0\n", "'severity' may hold labels too"),
        ("image,passport,student_id\na.jpg,1,0\nb.jpg,0,1\n", "--skip_columns=student_id"),
        ('{"a.jpg": {"labels": ["cat"], "uncertain": ["dog"]}}', "--skip_columns=uncertain"),
        ("overlay,photo,tags\nmore/a.jpg,a.jpg,cat\n", "all name images"),
        ("image,cat,dog,lossweight\na.jpg,1,0,1\nb.jpg,0,1,0\n", "--skip_columns=lossweight"),
        ("image,tags\na.jpg,caf\u00e9\nb.jpg,cafe\n", "one class or several"),
        ("image,tags\na.jpg,a dog in the park|a cat on a mat\n", "be sentences"),
        ('{"a.jpg": {"labels": ["cat"], "absent": ["bee"]}}', "'absent' may hold labels too"),
        ("image,label,status\na.jpg,cat,deleted\nb.jpg,dog,ok\n", "'status' may hold labels too"),
        ("a.jpg 2 2\nb.jpg 0 3\nc.jpg 1 1\n", "each question a column"),
        ('{"images": [{"file": "a.jpg", "tags": ["cat"]}], "exclude": ["a.jpg"]}', "images under"),
        ('{"a.jpg": {"labels": ["cat"], "negative_labels": ["dog"]}}', "may hold labels too"),
    ],
    ids=range(24),
)
def test_siblings_stop(read, tmp_path, text, message):
    save_pictures(tmp_path / "set/more", ["a.jpg"], first_seed=7)
    with pytest.raises(UserError, match=message):
        read(text, "labels.txt", known=False)


def test_columns_that_only_look_like_qualifiers_can_be_kept(read):
    dataset = read("image,ball,weight\na.jpg,1,0\nb.jpg,0,1\n", known=False, skip_columns="none")
    assert dataset.class_names == ("ball", "weight")


@pytest.mark.parametrize("name", ["l.csv", "l.txt"])
def test_indices_and_vectors_are_told_apart_alike_in_lists_and_tables(read, name):
    def text(*rows):
        return "".join(
            f"{image}.jpg{',' if name == 'l.csv' else ' '}{row}\n" for image, row in zip("abc", rows, strict=False)
        )

    assert labels_of(read(text("1 0 0", "0 1 1", "0 0 1"), name, known=False))["b.jpg"] == {1: 1, 2: 1}
    assert labels_of(read(text("1 0", "0 1 2", "0"), name, known=False))["a.jpg"] == {0: 1, 1: 1}
    with pytest.raises(UserError, match="--label_kind"):
        read(text("1 0 0", "0 1 1"), name, known=False)


def test_pairs_in_one_column_of_several_are_no_list(read):
    dataset = read("image,labels,age\na.jpg,0:1,2\nb.jpg,1:1 2:0.5,0\n")
    assert named_labels(dataset) == {"a": {"cat": 1}, "b": {"dog": 1, "owl": 0.5}}


QUESTIONS = "image,size,grade,colour,cat,dog\na.jpg,1,2,red,1,0\nb.jpg,2,0,blue,0,1\nc.jpg,2,,red,1,1\n"


def test_several_questions_keep_their_answers_apart(read):
    found = named_labels(read(QUESTIONS, known=False, tag_column="size,grade,colour,cat"))
    assert found["a"] == {"size=1": 1, "grade=2": 1, "colour=red": 1, "cat": 1}
    assert found["c"] == {"size=2": 1, "grade=0": -1, "grade=2": -1, "colour=red": 1, "cat": 1}
    assert read(QUESTIONS, known=False, tag_column="dog,cat").class_names == ("dog", "cat")
    assert read(QUESTIONS, known=False, tag_column="cat").class_names == ("cat",)
    numbered = read("image,grade1,grade2\na.jpg,2,2\nb.jpg,0,1\n", known=False, tag_column="grade1,grade2")
    assert named_labels(numbered)["a"] == {"grade1=2": 1, "grade2=2": 1}
    assert read("image,tags\na.jpg,grade=0\nb.jpg,grade=1\nc.jpg,grade=2\n", known=False).class_num == 3


def test_an_open_question_is_absent_or_unknown_as_the_user_says(read):
    text, flags = "image,size,fault\na.jpg,big,rust\nb.jpg,small,dent\nc.jpg,big,\n", {"tag_column": "size,fault"}
    with pytest.raises(UserError, match="--unlisted=absent"):
        read(text, known=False, **flags)
    assert named_labels(read(text, known=False, unlisted="absent", **flags))["c"] == {"size=big": 1}
    unknown = named_labels(read(text, known=False, unlisted="ignore", **flags))["c"]
    assert unknown == {"size=big": 1, "fault=rust": -1, "fault=dent": -1}


def test_a_test_set_with_two_grades_has_the_training_sets_classes(read, tmp_path):
    write(tmp_path, {"set/test.csv": "image,size,grade\nc.jpg,1,1\n"})
    flags = {"tag_column": "size,grade", "test_list": tmp_path / "set/test.csv"}
    read("image,size,grade\na.jpg,1,2\nb.jpg,3,1\n", known=False, **flags)
    assert named_labels(opened(tmp_path / "out/test")) == {"c": {"size=1": 1, "grade=1": 1}}


@pytest.mark.parametrize(
    ("text", "is_single"),
    [
        ("image,label\na.jpg,cat\nb.jpg,dog\n", True),
        ("image,grade\na.jpg,0\nb.jpg,2\nc.jpg,1\n", True),
        ("image,label\na.jpg,cat\nb.jpg,dog\nc.jpg,\n", False),
        ("image,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog\n", False),
        ("image,label,confidence\na.jpg,cat,0.8\nb.jpg,dog,1\n", False),
    ],
)
def test_one_answer_for_every_picture_is_single_label(read, text, is_single):
    assert read(text, known=False).single_label == is_single


def task(image, *answers):
    results = [{"from_name": name, "type": "choices", "value": {"choices": [choice]}} for name, choice in answers]
    return {"id": 1, "data": {"image": f"/data/upload/1/{image}.jpg"}, "annotations": [{"result": results}]}


def test_label_studios_answers_go_by_their_question_and_not_by_the_clicks(read):
    tasks = [
        task("a", ("blurry", "Yes"), ("indoor", "No"), ("light", "low")),
        task("b", ("light", "high"), ("indoor", "Yes"), ("blurry", "No")),
        task("c", ("indoor", "Yes"), ("light", "low")),
    ]
    assert named_labels(read(json.dumps(tasks), "l.json", known=False)) == {
        "a": {"blurry": 1, "light=low": 1},
        "b": {"indoor": 1, "light=high": 1},
        "c": {"indoor": 1, "light=low": 1, "blurry": -1},
    }


@pytest.mark.parametrize("names", ["b.jpg\n", "b\n", "filename\nb.jpg\n", "images/b.jpg\n", '["b.jpg"]'])
@pytest.mark.parametrize("split", ["val", "test"])
def test_a_list_of_bare_names_takes_its_pictures_out_of_training(read, tmp_path, names, split):
    write(tmp_path, {"test_list.txt": names})
    train = read(table("image,tags", "{i}.jpg,{t}"), **{f"{split}_list": tmp_path / "test_list.txt"})
    assert named_labels(opened(tmp_path / "out" / split)) == {"b": RIGHT["b"]}
    assert named_labels(train) == {"a": RIGHT["a"], "c": RIGHT["c"]}


def test_bare_names_divide_class_folders_unless_they_fit_none_or_several(tmp_path):
    save_pictures(tmp_path / "in", ["cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/3.jpg"])

    def held_out(names):
        write(tmp_path, {"test.txt": names})
        built(None, tmp_path / "out", images=tmp_path / "in", test_list=tmp_path / "test.txt", workers=1)
        return labels_of(opened(tmp_path / "out/test"))

    for names, message in (("1.jpg\n", "could be any of"), ("9.jpg\n", "none of its images")):
        with pytest.raises(UserError, match=message):
            held_out(names)
    assert held_out("dog/1\n2.jpg\n") == {"dog/1.jpg": {1: 1}, "cat/2.jpg": {0: 1}}


def test_folders_that_join_classes_stop_or_are_divided(tmp_path):
    save_pictures(tmp_path / "in", ["cat/a.jpg", "dog owl/b.jpg", "cat dog/c.jpg", "dog/d.jpg", "owl/e.jpg"])
    with pytest.raises(UserError, match="'cat dog', 'dog owl' seem to join"):
        built(None, tmp_path / "out", images=tmp_path / "in")
    dataset = built(None, tmp_path / "out", images=tmp_path / "in", tag_separator="space", workers=1)
    assert named_labels(dataset) == RIGHT | {"d": {"dog": 1}, "e": {"owl": 1}}
    assert built(None, tmp_path / "whole", images=tmp_path / "in", tag_separator="none", workers=1).class_num == 5


@pytest.mark.parametrize(
    ("pictures", "files"),
    [(["colour/cat/a.jpg", "colour/dog/b.jpg", "grey/cat/a.jpg"], {}), (["x/a.jpg", "y/b.jpg"], {"x/a.txt": "cat"})],
)
def test_folders_that_may_not_be_the_classes_stop(tmp_path, pictures, files):
    save_pictures(tmp_path / "in", pictures)
    write(tmp_path / "in", files)
    with pytest.raises(UserError, match="--format=folders"):
        built(None, tmp_path / "out", images=tmp_path / "in")
    assert built(None, tmp_path / "out", images=tmp_path / "in", format="folders", workers=1).class_num == 2


def xmp(tags):
    items = "".join(f"<r:li>{tag}</r:li>" for tag in tags)
    return f'<x:xmpmeta xmlns:x="x" xmlns:r="r" xmlns:d="d"><d:subject><r:Bag>{items}</r:Bag></d:subject></x:xmpmeta>'


def voc(tags):
    return f"<annotation>{''.join(f'<object><name>{tag}</name></object>' for tag in tags)}</annotation>"


SIDECARS = {
    "images/{}.txt": ", ".join,
    "images/{}.jpg.txt": "\n".join,
    "images/{}.tags": " ".join,
    "images/{}.json": list,
    "images/{}.jpg.json": lambda tags: {"width": 24, "tags": list(tags)},
    "images/{}.yaml": lambda tags: f"tags: [{', '.join(tags)}]",
    "images/{}.xmp": xmp,
    "images/{}.xml": voc,
    "labels/{}.json": lambda tags: {
        "imagePath": "x.jpg",
        "flags": {},
        "shapes": [{"label": n, "points": []} for n in tags],
    },
    "labels/{}.txt": lambda tags: "".join(f"{['cat', 'dog', 'owl'].index(tag)} 0.5 0.5 0.1 0.2\n" for tag in tags),
}


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
@pytest.mark.parametrize("name", SIDECARS)
def test_a_label_file_for_each_picture(tmp_path, name, packing):
    save_pictures(tmp_path / "set/images", ["a.jpg", "b.jpg", "c.jpg"])
    write(tmp_path / "set", {name.format(image): SIDECARS[name](tags) for image, tags in RIGHT.items()})
    write(tmp_path / "set", {"data.yaml": "names: [cat, dog, owl]"} if name == "labels/{}.txt" else {})
    source = shutil.make_archive(tmp_path / "all", packing, tmp_path, "set") if packing else tmp_path / "set"
    assert named_labels(built(source, tmp_path / "out", workers=1)) == RIGHT


def test_a_picture_without_its_label_file_is_rejected(tmp_path):
    save_pictures(tmp_path / "set", ["a.jpg", "b.jpg", "c.jpg"])
    write(tmp_path / "set", {"a.txt": "cat, dog", "b.txt": ""})
    dataset = built(None, tmp_path / "out", images=tmp_path / "set", max_rejects=0.5, workers=1)
    assert named_labels(dataset) == {"a": {"cat": 1, "dog": 1}, "b": {}}
    assert "c.jpg,has no label file" in (tmp_path / "out/rejects.csv").read_text()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "cat", "a.jpg.txt": "dog"}, "not the only label file"),
        ({"a.txt": "0 0.5 0.5 0.1 0.1", "classes.txt": "cat\ndog", "more/classes.txt": "dog\ncat"}, "differently"),
        ({"a.txt": "0 0.5 0.5 0.1 0.1", "val.txt": "a.jpg"}, "--val_list"),
        ({"a.txt": "Apple 12.5 3.25 100.5 200.5"}, "not in YOLO's form"),
        ({"a.txt": "0 5 6 10 12\n1 5 6 10 12"}, "not in YOLO's form"),
    ],
)
def test_label_files_that_may_mislead_stop(tmp_path, files, message):
    save_pictures(tmp_path / "set", ["a.jpg"])
    write(tmp_path / "set", files)
    with pytest.raises(UserError, match=message):
        built(tmp_path / "set", tmp_path / "out")


def test_yolos_confidences_and_keypoints(tmp_path):
    save_pictures(tmp_path / "set", ["a.jpg", "b.jpg"])
    write(tmp_path / "set", {"a.txt": "1 0.5 0.5 0.1 0.1 0.25", "b.txt": "0 0.5 0.5 0.1 0.1 0.3 0.3 2"})
    assert labels_of(built(tmp_path / "set", tmp_path / "out", workers=1)) == {"a.jpg": {1: 0.25}, "b.jpg": {0: 1}}


def test_a_merged_cell_labels_all_its_rows(read, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    for row in (["image", "label"], ["a.jpg", "cat"], ["b.jpg"], ["c.jpg", "dog"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "set/l.xlsx")
    assert named_labels(read(None, "l.xlsx")) == {"a": {"cat": 1}, "b": {"cat": 1}, "c": {"dog": 1}}


def test_an_attribute_of_cvat_may_hold_the_labels(read):
    tags = "".join(
        f'<image name="{image}.jpg"><tag label="animal"><attribute name="kind">{kind}</attribute></tag></image>'
        for image, kind in (("a", "cat"), ("b", "dog"))
    )
    dataset = read(f"<annotations>{tags}</annotations>", "l.xml", known=False, tag_column="kind")
    assert named_labels(dataset) == {"a": {"cat": 1}, "b": {"dog": 1}}


def test_shards_of_webdataset_may_use_the_same_keys(tmp_path):
    for shard in range(2):
        save_pictures(tmp_path / str(shard), ["0.jpg"], first_seed=shard)
        write(tmp_path / str(shard), {"0.cls": str(shard), "0.json": {"url": "https://example.com", "width": 24}})
        shutil.make_archive(tmp_path / f"shards/part-{shard}", "tar", tmp_path / str(shard))
    dataset = built(tmp_path / "shards", tmp_path / "out", workers=1)
    assert labels_of(dataset) == {"part-0/0.jpg": {0: 1}, "part-1/0.jpg": {1: 1}}


def test_a_damaged_archive_is_named(tmp_path):
    write(tmp_path, {"set.tar": "no archive"})
    with pytest.raises(UserError, match="cannot be unpacked"):
        built(tmp_path / "set.tar", tmp_path / "out")


CVAT = "".join(
    f'<image name="frame_0.jpg" subset="{s}"><tag label="{n}"/></image>'
    for s, n in (("Train", "cat"), ("Validation", "dog"))
)


@pytest.mark.parametrize(
    "files",
    [
        {"l.xml": f"<annotations>{CVAT}</annotations>"},
        {"l.csv": "image,label,split\nframe_0,cat,train\nframe_0,dog,val\n"},
    ],
)
def test_each_subset_has_its_own_picture_of_a_shared_name(tmp_path, files):
    save_pictures(tmp_path / "set/images", ["Train/frame_0.jpg", "Validation/frame_0.jpg"])
    write(tmp_path / "set", files)
    train = built(tmp_path / "set" / next(iter(files)), tmp_path / "out", workers=1)
    for seed_, dataset in enumerate((train, opened(tmp_path / "out/val"))):
        assert (dataset.read(0).image, dataset.read(0).indices.tolist()) == (picture(seed_), [seed_])


@pytest.mark.parametrize("below", ["", "batch2/"])
def test_annotations_and_lists_in_subfolders_are_read(tmp_path, below):
    save_pictures(tmp_path / "JPEGImages", ["a.jpg", f"{below}b.jpg", f"{below}c.jpg"])
    write(tmp_path / "Annotations", {f"{'batch2/' * (i != 'a')}{i}.xml": voc(tags) for i, tags in RIGHT.items()})
    assert named_labels(built(tmp_path / "Annotations", tmp_path / "voc", workers=1)) == RIGHT
    write(tmp_path / "lists", {"1.txt": "a.jpg 0:1", "more/2.txt": f"{below}b.jpg 1:1"})
    assert len(built(tmp_path / "lists", tmp_path / "out", images=tmp_path / "JPEGImages", workers=1)) == 2


def test_a_list_in_each_folder_labels_the_pictures_beside_it(tmp_path):
    save_pictures(tmp_path / "in", ["x/a.jpg", "y/a.jpg"])
    write(tmp_path / "in", {"x/labels.txt": "a.jpg 0", "y/labels.txt": "a.jpg 1"})
    assert labels_of(built(tmp_path / "in", tmp_path / "out", workers=1)) == {"x/a.jpg": {0: 1}, "y/a.jpg": {1: 1}}


def test_two_batches_or_subsets_do_not_share_one_picture(read, tmp_path):
    write(tmp_path / "set/Annotations", {"a.xml": voc(["cat"]), "batch2/a.xml": voc(["dog"])})
    with pytest.raises(UserError, match="both lead to"):
        read(None, "Annotations", images=tmp_path / "set")
    with pytest.raises(UserError, match="a folder for each"):
        read(f"<annotations>{CVAT.replace('frame_0', 'a')}</annotations>", "l.xml")


def test_numbers_without_headings_are_not_merged(read):
    with pytest.raises(UserError, match="several questions"):
        read("a.jpg,0,1\nb.jpg,1,2\nc.jpg,2,0\n", known=False, tag_column="2,3")


def test_lists_that_are_named_after_splits_stay_apart(tmp_path):
    save_pictures(tmp_path, ["a.jpg", "b.jpg"])
    write(tmp_path / "lists", {"train.txt": "a.jpg 0:1", "test.txt": "b.jpg 1:1"})
    assert list(labels_of(built(tmp_path / "lists", tmp_path / "out", images=tmp_path, workers=1))) == ["a.jpg"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "l.xml",
            '<annotations><image name="a.jpg"><tag label="cat"><attribute name="fake">true</attribute>'
            "</tag></image></annotations>",
        ),
        ("a.xml", "<annotation><object><name>cat</name><fake>1</fake></object></annotation>"),
        (
            "l.json",
            '{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [{"id": 1, "name": "cat"}], '
            '"annotations": [{"image_id": 1, "category_id": 1, "attributes": {"occluded": false, "fake": true}}]}',
        ),
    ],
)
def test_an_unknown_key_of_an_object_stops_in_every_format(read, name, text):
    with pytest.raises(UserError, match="--skip_columns=fake"):
        read(text, name)
    assert named_labels(read(text, name, skip_columns="fake")) == {"a": {"cat": 1}}


@pytest.mark.parametrize("where", ["table", "folders"])
def test_a_file_for_each_channel_makes_one_picture(tmp_path, where):
    planes = np.random.default_rng(0).integers(0, 256, (2, 4, 16, 16), np.uint8)
    for number, name in enumerate(["cat/a", "dog/b"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        for plane, colour in zip(planes[number], ("red", "green", "blue", "yellow"), strict=True):
            Image.fromarray(plane).save(tmp_path / f"in/{name}_{colour}.png")
    write(tmp_path, {"in/train.csv": "Id,Target\na,0 1\nb,1\n"} if where == "table" else {})
    labels, images = (tmp_path / "in/train.csv", None) if where == "table" else (None, tmp_path / "in")
    with pytest.raises(UserError, match="--channels=red,green,blue"):
        built(labels, tmp_path / "out", images=images)
    dataset = built(labels, tmp_path / "out", images=images, channels="red,green,blue", workers=1)
    records = sorted(map(dataset.read, range(len(dataset))), key=lambda record: record.name)
    assert np.array_equal([decode(record.image) for record in records], np.moveaxis(planes[:, :3], 1, -1))


def test_an_identifier_nested_in_json_is_a_group(read, caplog):
    read(
        objects(lambda image, tags: {"image": image, "tags": tags, "meta": {"patient": image < "c"}}), tag_column="tags"
    )
    assert "Grouping by the column 'patient'" in caplog.text


@seed(24)
@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.sets(st.sampled_from(["cat", "dog", "owl", "sea lion"]), min_size=1), min_size=1, max_size=5),
    st.permutations(["image", "tags", "age", "patient_id", "mask"]),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from(["|".join, lambda tags: repr(list(tags))]),
)
def test_any_order_of_columns_gives_the_labels_or_a_stop(tmp_path_factory, rows, order, delimiter, join):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    cells = [
        {"image": f"{n}.jpg", "tags": f'"{join(sorted(tags))}"', "age": 30 + n, "patient_id": n, "mask": f"m{n}.png"}
        for n, tags in enumerate(rows)
    ]
    save_pictures(path.parent, ["0.jpg"])
    path.write_text(
        "\n".join(
            delimiter.join(str(row[key]) for key in order) for row in [dict(zip(order, order, strict=True)), *cells]
        )
    )
    try:
        found = read_splits(BuildSettings(list=path, output="unused"), None, path.parent)["train"].rows()
    except UserError as error:
        assert "--tag_separator" in str(error)
    else:
        assert {row.image: set(dict(row.labels)) for row in found} == {f"{n}.jpg": tags for n, tags in enumerate(rows)}


def test_spaces_divide_the_tags_of_a_long_tail_of_classes(tmp_path):
    """In the first half of the rows, most classes occur only once."""
    rows = [f"{n}.jpg,c{n % 11_166} c{n % 7} c{n % 100}" for n in range(20_000)]
    (tmp_path / "l.csv").write_text("\n".join(["image,tags", *rows]))
    save_pictures(tmp_path, ["0.jpg"])
    found = read_splits(BuildSettings(list=tmp_path / "l.csv", output="unused"), None, tmp_path)["train"].rows()
    assert len({name for row in found for name, _ in row.labels}) == 11_166
