"""The same labels, as many tools and public data sets write them."""

import json

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from resnet.errors import UserError
from resnet.prepare.importers.literals import is_structured, tags_in
from tests.data_support import named_labels, opened

RIGHT = {"a": {"cat": 1}, "b": {"dog": 1, "owl": 1}, "c": {"cat": 1, "dog": 1}}
TAGS = {f"{image}.jpg": list(labels) for image, labels in RIGHT.items()}
CLASSES = ["cat", "dog", "owl"]


def indices(tags):
    return [CLASSES.index(tag) for tag in tags]


def vector(tags):
    return [int(name in tags) for name in CLASSES]


def table(write, header="image,labels"):
    cells = {image: str(write(tags)).replace('"', '""') for image, tags in TAGS.items()}
    return "\n".join([*filter(None, [header]), *(f'{image},"{text}"' for image, text in cells.items())]) + "\n"


def each(write):
    return [write(image, tags) for image, tags in TAGS.items()]


def lines(write):
    return "\n".join(map(json.dumps, each(write)))


NAMED_CELLS = {
    "python": repr,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "json": json.dumps,
    "numpy": np.array,
    "numpy repr": lambda tags: repr(np.array(tags)),
    "numpy objects": lambda tags: repr(np.array(tags, object)),
    "numpy scalars": lambda tags: list(np.array(tags)),
    "numpy wrapped": lambda tags: str(np.array(tags)).replace(" ", "\n "),
    "bytes": lambda tags: np.array(tags, "S"),
    "nested": lambda tags: [tags],
    "dict keys": lambda tags: dict.fromkeys(tags).keys(),
    "unquoted": lambda tags: f"[{', '.join(tags)}]",
    "postgres": lambda tags: "{" + ",".join(tags) + "}",
    "r": lambda tags: f"c({json.dumps(tags)[1:-1]})" if tags[1:] else tags[0],
    "julia": lambda tags: f"String{json.dumps(tags)}",
    "matlab": lambda tags: "{" + " ".join(map(repr, tags)) + "}",
    "quoted words": lambda tags: repr(tags)[1:-1],
    "label studio": lambda tags: json.dumps({"choices": tags}) if tags[1:] else tags[0],
    "boxes": lambda tags: json.dumps([{"x": 1, "rectanglelabels": [tag]} for tag in tags]),
    "flags": lambda tags: {name: name in tags for name in CLASSES},
    "via": lambda tags: json.dumps({"animal": dict.fromkeys(tags, True)}),
    "scored": lambda tags: [{"name": name, "score": float(name in tags)} for name in CLASSES],
    "pairs": lambda tags: [(name, float(name in tags)) for name in CLASSES],
    "colons": lambda tags: ";".join(f"{name}:{int(name in tags)}" for name in CLASSES),
}
NUMBERED_CELLS = {
    "indices": indices,
    "numpy indices": lambda tags: np.array(indices(tags)),
    "float indices": lambda tags: np.array(indices(tags), float),
    "int64": lambda tags: list(np.array(indices(tags))),
    "tensor": lambda tags: f"tensor({indices(tags)})",
    "tensor on a device": lambda tags: f"tensor({vector(tags)}, device='cuda:0')",
    "tensorflow": lambda tags: f"tf.Tensor({np.array(vector(tags))}, shape=(3,), dtype=int64)",
    "vector": vector,
    "numpy vector": lambda tags: np.array(vector(tags), float),
    "booleans": lambda tags: np.array(vector(tags), bool),
    "json booleans": lambda tags: json.dumps(list(map(bool, vector(tags)))),
    "float32": lambda tags: repr(np.array(vector(tags), "f4")),
    "spaces": lambda tags: " ".join(map(str, vector(tags))),
    "commas": lambda tags: ",".join(map(str, vector(tags))),
    "bars": lambda tags: "|".join(map(str, vector(tags))),
    "bits": lambda tags: "".join(map(str, vector(tags))),
    "savetxt": lambda tags: " ".join(f"{value:.18e}" for value in vector(tags)),
}


@pytest.mark.parametrize("way", NAMED_CELLS)
def test_names_in_a_cell(read, way):
    assert named_labels(read(table(NAMED_CELLS[way]), known=False)) == RIGHT
    assert named_labels(read(table(NAMED_CELLS[way], header=None))) == RIGHT


@pytest.mark.parametrize("way", NUMBERED_CELLS)
def test_numbers_in_a_cell(read, way):
    assert named_labels(read(table(NUMBERED_CELLS[way]))) == RIGHT
    assert named_labels(read(table(NUMBERED_CELLS[way], header=None))) == RIGHT


@seed(15)
@given(
    st.lists(st.text("ab é'\",[]\\:{(", min_size=1, max_size=8).map("x{}x".format), max_size=30),
    st.sampled_from(
        [repr, json.dumps, tuple, np.array, lambda tags: repr(np.array(tags)), lambda t: list(np.array(t))]
    ),
)
def test_any_names_come_back_from_any_writer(names, write):
    text = str(write(names))
    assert is_structured(text)
    assert [name for name, _ in tags_in(text)] == names


@seed(15)
@given(st.lists(st.sampled_from([*"[]{}(),:'\" 01.-c\\\n\0", "array", "np.", "label", '"name"', "null"]), max_size=14))
def test_any_cell_gives_tags_or_a_reason(pieces):
    try:
        tags = tags_in(f"[{''.join(pieces)}]")
    except ValueError as error:
        assert str(error)
    else:
        assert all(isinstance(name, str) and -1 <= value <= 1 for name, value in tags)


FILES = {
    "celeba.txt": ("3\ncat dog owl \na.jpg  1 -1 -1\nb.jpg -1  1  1\nc.jpg  1  1 -1\n", {"minus_one": "absent"}),
    "deepfashion.txt": (
        "3\nimage_name  attribute_labels\na.jpg    1 -1 -1\nb.jpg   -1  1  1\nc.jpg    1  1 -1\n",
        {"minus_one": "absent"},
    ),
    "signs.csv": ("id,cat,dog,owl\na,+1,-1.0,-1\nb,\u22121,1.0,1e0\nc,1.00,1,-1.000\n", {"minus_one": "absent"}),
    "plus.csv": ("id,cat,dog,owl\na,+,-,-\nb,-,+,+\nc,+,+,-\n", {}),
    "corel": ("a 1  \nb 2 3 \nc 1 2\n", {"label_offset": 1}),
    "from one.csv": ("image,labels\na.jpg,1\nb.jpg,2 3\nc.jpg,1 2\n", {"label_offset": 1}),
    "paddle.txt": ("a.jpg\t1,0,0\nb.jpg\t0,1,1\nc.jpg\t1,1,0\n", {}),
    "vectors.txt": ("a.jpg 1 0 0\nb.jpg 0 1 1\nc.jpg 1 1 0\n", {}),
    "float vectors.txt": ("a 1.0 0.0 0.0\nb 0.0 1.0 1.0\nc 1.0 1.0 0.0\n", {}),
    "words.txt": ("a.jpg cat\nb.jpg dog owl\nc.jpg cat dog\n", {}),
    "printed.txt": ("a.jpg ['cat']\nb.jpg ['dog', 'owl']\nc.jpg ['cat', 'dog']\n", {}),
    "printed.csv": ("a.jpg,['cat']\nb.jpg,['dog', 'owl']\nc.jpg,['cat', 'dog']\n", {}),
    "long.txt": ("a.jpg 0\nb.jpg 1\nc.jpg 0\nb.jpg 2\nc.jpg 1\n", {}),
    "padded.txt": ("a.jpg 0 -1 -1\nb.jpg 1 2 -1\nc.jpg 0 1 -1\n", {"label_kind": "indices"}),
    "ragged.csv": ("a.jpg,cat\nb.jpg,dog,owl\nc.jpg,cat,dog\n", {}),
    "numbered.csv": ("image,label1,label2\na.jpg,cat,\nb.jpg,dog,owl\nc.jpg,cat,dog\n", {}),
    "ucmerced.txt": ("IMAGE\\LABEL\tcat\tdog\towl\na\t1\t0\t0\nb\t0\t1\t1\nc\t1\t1\t0\n", {}),
    "r.txt": ('"cat" "dog" "owl"\n"a.jpg" TRUE FALSE FALSE\n"b.jpg" FALSE TRUE TRUE\n"c.jpg" TRUE TRUE FALSE\n', {}),
    "posters.csv": (
        "Id,Genre,cat,dog,owl\na,['cat'],1,0,0\nb,\"['dog', 'owl']\",0,1,1\nc,\"['cat', 'dog']\",1,1,0\n",
        {},
    ),
    "chestxray.csv": (
        "Image Index,Finding Labels,Follow-up #,Patient ID,OriginalImage[Width,Height],\n"
        "a.jpg,cat,0,1,2682,2749,\nb.jpg,dog|owl,1,1,2894,2729,\nc.jpg,cat|dog,0,2,2500,2048,\n",
        {},
    ),
    "fastai.csv": ("fname,labels,is_valid\na.jpg,cat,True\nb.jpg,dog owl,False\nc.jpg,cat dog,False\n", {}),
    "valid.csv": ("fname,cat,dog,owl,is_valid\na.jpg,1,0,0,1\nb.jpg,0,1,1,0\nc.jpg,1,1,0,0\n", {}),
    "fold.csv": ("fname,cat,dog,owl,fold\na.jpg,1,0,0,1\nb.jpg,0,1,1,0\nc.jpg,1,1,0,0\n", {}),
    "present.csv": (
        "image,label,present\na.jpg,cat,1\na.jpg,dog,0\nb.jpg,dog,1\nb.jpg,owl,1\nc.jpg,cat,1\nc.jpg,dog,1\n",
        {},
    ),
    "vertex.csv": ("TRAINING,gs://x/a.jpg,cat\nTRAINING,gs://x/b.jpg,dog,owl\nTEST,gs://x/c.jpg,cat,dog\n", {}),
    "windows.csv": ("path,tags\nC:\\data\\a.jpg,cat\nC:\\data\\b.jpg,dog;owl\nC:\\data\\c.jpg,cat;dog\n", {}),
    "mxnet.lst": ("7\t1.000000\t0.000000\t0.000000\ta.jpg\n3\t0\t1\t1\tb.jpg\n5\t1\t1\t0\tc.jpg\n", {}),
    "metadata.jsonl": (lines(lambda image, tags: {"file_name": image, "labels": tags}), {}),
    "indices.jsonl": (lines(lambda image, tags: {"file_name": image, "label": indices(tags)}), {}),
    "objects.jsonl": (
        lines(lambda image, tags: {"file_name": image, "objects": {"bbox": [[1, 2]], "categories": indices(tags)}}),
        {},
    ),
    "columns.jsonl": (lines(lambda image, tags: {"file_name": image, **dict.fromkeys(tags, True)}), {}),
    "azure.jsonl": (
        lines(
            lambda image, tags: {
                "image_url": f"azureml://x/{image}",
                "label": CLASSES,
                "label_confidence": vector(tags),
            }
        ),
        {},
    ),
    "vertex.jsonl": (
        lines(
            lambda i, t: {"imageGcsUri": f"gs://x/{i}", "classificationAnnotations": [{"displayName": n} for n in t]}
        ),
        {},
    ),
    "sagemaker.manifest": (
        lines(lambda i, t: {"source-ref": f"s3://x/{i}", "labels": indices(t), "labels-metadata": {"job-name": "j"}}),
        {},
    ),
    "array.json": (each(lambda image, tags: {"img_path": image, "target": vector(tags)}), {}),
    "corel.json": ({"samples": each(lambda i, t: {"image_name": i, "image_labels": t}), "labels": CLASSES}, {}),
    "keyed.json": (TAGS, {}),
    "by class.json": ({name: [image for image in TAGS if name in TAGS[image]] for name in CLASSES}, {}),
    "pairs.json": (list(TAGS.items()), {}),
    "lists.json": ({"image": list(TAGS), "labels": list(TAGS.values())}, {}),
    "pandas.json": ({"image": dict(enumerate(TAGS)), "labels": dict(enumerate(TAGS.values()))}, {}),
    "split.json": ({"columns": ["image", "labels"], "index": [0, 1, 2], "data": list(TAGS.items())}, {}),
    "fiftyone.json": ({"classes": CLASSES, "labels": {image[0]: indices(tags) for image, tags in TAGS.items()}}, {}),
    "mmpretrain.json": (
        {"metainfo": {"classes": CLASSES}, "data_list": each(lambda i, t: {"img_path": i, "gt_label": indices(t)})},
        {},
    ),
    "createml.json": (each(lambda i, t: {"image": i, "annotations": [{"label": n, "coordinates": {}} for n in t]}), {}),
    "imaterialist.json": (
        {
            "images": each(lambda image, _: {"imageId": image[0], "url": "https://example.com/large"}),
            "annotations": each(lambda i, t: {"imageId": i[0], "labelId": [str(n + 1) for n in indices(t)]}),
        },
        {"label_offset": 1},
    ),
    "label studio.json": (
        each(
            lambda image, tags: {
                "id": 1,
                "data": {"image": f"/data/upload/1/0a1b2c3d-{image}"},
                "annotations": [{"result": [{"from_name": "choice", "value": {"choices": tags}}]}],
                "predictions": [{"result": [{"from_name": "choice", "value": {"choices": ["owl"]}}]}],
            }
        ),
        {},
    ),
    "via.json": (
        {
            f"{image}123": {
                "filename": image,
                "size": 123,
                "regions": [],
                "file_attributes": {"kind": dict.fromkeys(tags, True)},
            }
            for image, tags in TAGS.items()
        },
        {},
    ),
    "cvat.xml": (
        "<annotations>"
        + "".join(each(lambda i, t: f'<image name="{i}">' + "".join(f'<tag label="{n}"/>' for n in t) + "</image>"))
        + "</annotations>",
        {},
    ),
}
NEED_NAMES = ("deepfashion.txt", "corel", "from one.csv", "paddle.txt", "vectors.txt", "float vectors.txt", "long.txt")
NEED_NAMES += ("padded.txt", "mxnet.lst", "indices.jsonl", "objects.jsonl", "sagemaker.manifest", "array.json")
NEED_NAMES += ("imaterialist.json",)


@pytest.mark.parametrize("name", FILES)
def test_files_of_tools_and_public_sets(read, name):
    content, settings = FILES[name]
    text = content if isinstance(content, str) else json.dumps(content, indent=len(name) % 2 or None)
    settings = {"split_column": "none"} | settings
    assert named_labels(read(text, name, **settings)) == RIGHT
    if name not in NEED_NAMES:
        assert named_labels(read(text, name, known=False, **settings)) == RIGHT


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.txt", FILES["celeba.txt"][0], "--minus_one"),
        ("l.csv", FILES["signs.csv"][0], "--minus_one"),
        ("l.csv", 'image,labels\na.jpg,"[1, -1, -1]"\nb.jpg,"[-1, 1, 1]"\n', "--minus_one"),
        ("l.txt", FILES["corel"][0], "--label_offset=1"),
        ("l.csv", FILES["from one.csv"][0], "--label_offset=1"),
        ("l.csv", "image,labels\na.jpg,1 0 0 0\nb.jpg,0 1 1 0\n", "4 numbers for 3 classes.*--label_kind"),
        ("l.txt", "a.jpg 2 0 0\nb.jpg 0 0 1\nc.jpg 0 2 0\n", "--label_kind"),
        ("l.csv", "image,labels\na.jpg,1 0 0\nb.jpg,0 1 1 0\nc.jpg,1 1\n", "differ in length"),
        ("l.txt", "b 2 3\n", "--label_offset"),
        ("l.csv", "image,label,confidence\na.jpg,cat,87\n", "'confidence' holds '87'"),
        ("l.csv", "image,labels\na.jpg,[0 0 1 ... 0 1 0]\n", "NumPy has cut"),
        ("l.jsonl", '{"file_name": "a.jpg", "labels": ["cat"]}\n{"file_name": "b.jpg"', ":2 is not valid JSON"),
        ("l.json", '{"a.jpg": ["cat"], "a.jpg": ["dog"]}', "has two values"),
        ("l.json", "[" * 100_000, "not valid JSON"),
        ("a.txt", "0 0.5 0.5 0.2 0.1\n2 0.3 0.3 0.1 0.1\n", "names an image|no image|missing"),
    ],
    ids=range(15),
)
def test_what_is_ambiguous_stops_with_its_cause(read, tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read(text, name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("l.csv", "b.jpg,['dog' 'owl']", {}),
        ("l.csv", "b.jpg,[1 2]", {}),
        ("l.csv", 'b.jpg,"[0, 1, 1]"', {}),
        ("l.csv", "b.jpg,0 1 1", {}),
        ("l.txt", "3\ncat dog owl\nb.jpg -1  1  1", {"minus_one": "absent"}),
        ("l.txt", "b 2 3", {"label_offset": 1}),
        ("l.json", '{"file_name": "b.jpg", "labels": ["dog", "owl"]}', {}),
        ("l.json", '{"data": [{"file_name": "b.jpg", "labels": ["dog", "owl"]}]}', {}),
    ],
)
def test_one_row_is_enough(read, name, text, settings):
    assert named_labels(read(text, name, **settings)) == {"b": RIGHT["b"]}


def test_yolo_boxes_are_not_taken_for_vectors(read, tmp_path):
    (tmp_path / "set/labels").mkdir()
    for name in "ab":
        (tmp_path / f"set/labels/{name}.txt").write_text("0 0.5 0.5 0.2 0.1\n")
    with pytest.raises(UserError, match="YOLO"):
        read(None, "labels")


@pytest.mark.parametrize("empty", ["", "[]", "set()", "nan", "NA", "None", "character(0)", "['']"])
def test_an_empty_cell_is_no_class(read, empty):
    dataset = read(f"image,labels\na.jpg,{empty}\nb.jpg,\"['dog', 'owl']\"\nc.jpg,['dog']\n", known=False)
    assert named_labels(dataset) == {"a": {}, "b": RIGHT["b"], "c": {"dog": 1}}


def test_names_with_brackets_and_apostrophes_stay_whole(read):
    dataset = read(
        "image,labels\na.jpg,bat (animal)|men's shoe\nb.jpg,(no genres listed)\nc.jpg,18'|70's\n", known=False
    )
    assert dataset.class_names == ("(no genres listed)", "18'", "70's", "bat (animal)", "men's shoe")


def test_a_workbook_with_a_title_and_two_sheets(read, tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the labels"])
    for title, images in (("first", ["a.jpg", "b.jpg"]), ("second", ["c.jpg"])):
        sheet = book.create_sheet(title)
        for row in (["Animals, 2024"], [], ["Filenames", *CLASSES], *([i, *vector(TAGS[i])] for i in images)):
            sheet.append(row)
    book.save(tmp_path / "set/labels.xlsx")
    with pytest.raises(UserError, match=r"'first', 'second'; choose with --sheet"):
        read(None, "labels.xlsx")
    train = read(None, "labels.xlsx", known=False, sheet="first", val_sheet="second")
    assert named_labels(train) | named_labels(opened(tmp_path / "out/val")) == RIGHT
    assert len(train) == 2
    (tmp_path / "set/cut.xlsx").write_bytes((tmp_path / "set/labels.xlsx").read_bytes()[:900])
    with pytest.raises(UserError, match="not a workbook"):
        read(None, "cut.xlsx")


@pytest.mark.parametrize("has_pictures", [False, True])
def test_parquet_with_the_class_names_of_hugging_face(read, tmp_path, has_pictures):
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [
        {"bytes": (tmp_path / "set" / name).read_bytes() if has_pictures else None, "path": name} for name in TAGS
    ]
    features = {"labels": {"feature": {"names": CLASSES, "_type": "ClassLabel"}, "_type": "Sequence"}}
    rows = pa.table({"image": images, "labels": list(map(indices, TAGS.values()))})
    rows = rows.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(rows, tmp_path / "set/train-0.parquet")
    for name in TAGS if has_pictures else ():
        (tmp_path / "set" / name).unlink()
    assert named_labels(read(None, "train-0.parquet", known=False)) == RIGHT


OPEN_IMAGES = "ImageID,Source,LabelName,Confidence\na,human,cat,1\nb,human,dog,1\na,human,owl,0\n"


def test_unlisted_labels_can_be_unknown_at_no_cost_in_size(read, tmp_path):
    assert named_labels(read(OPEN_IMAGES, unlisted="absent")) == {"a": {"cat": 1}, "b": {"dog": 1}}
    dataset = read(OPEN_IMAGES)
    assert named_labels(dataset) == {"a": {"cat": 1, "dog": -1}, "b": {"cat": -1, "dog": 1, "owl": -1}}
    sizes = []
    for classes in (200, 10_000):
        dataset = read("a.jpg 0:1 2:0\nb.jpg 1:1\n", "l.txt", known=False, class_num=classes, unlisted="ignore")
        assert sorted(map(len, named_labels(dataset).values())) == [classes - 1, classes]
        sizes.append(next((tmp_path / "out").glob("*.tfrecords")).stat().st_size)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    "classes",
    [
        {"label2id": {"cat": 7, "dog": 2, "owl": 1}},
        {"id2label": {"7": "cat", "2": "dog", "1": "owl"}},
        {"classes": {"7": "cat", "2": "dog", "1": "owl"}},
        {"info": {"class_to_idx": {"cat": 7, "dog": 2, "owl": 1}}},
        {"categories": [{"id": 7, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 1, "name": "owl"}]},
    ],
)
def test_json_gives_its_classes_their_numbers(read, classes):
    images = each(lambda image, tags: {"file_name": image, "labels": [(7, 2, 1)[index] for index in indices(tags)]})
    for known in (True, False):
        assert named_labels(read(json.dumps({**classes, "images": images}), "l.json", known)) == RIGHT


def test_a_column_of_pandas_is_no_map_of_classes(read):
    document = {"image": dict(enumerate(TAGS)), "labels": dict(enumerate(["cat", "dog;owl", "cat;dog"]))}
    assert read(json.dumps(document), "l.json", known=False).class_names == tuple(CLASSES)


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_may_be_named_like_json_lines(read, indent):
    text = json.dumps(each(lambda image, tags: {"file_name": image, "labels": tags}), indent=indent)
    assert named_labels(read(text, "metadata.jsonl")) == RIGHT


@pytest.mark.parametrize(
    "heading", ["in_train", "train_test", "strat_fold", "fold_idx", "useForTraining", "valid_flag"]
)
def test_a_column_about_splits_is_no_class(read, heading):
    text = f"image,cat,dog,owl,{heading}\na.jpg,1,0,0,1\nb.jpg,0,1,1,0\nc.jpg,1,1,0,1\n"
    assert named_labels(read(text, split_column="none", known=False)) == RIGHT


def test_a_class_may_have_a_splits_word_in_its_name(read):
    dataset = read("image,train_station,test tube,banana_split\na.jpg,1,0,1\nb.jpg,0,1,0\n", known=False)
    assert dataset.class_names == ("train_station", "test tube", "banana_split")


@pytest.mark.parametrize("heading", ["sample_weights", "exclude", "is_ignored"])
def test_a_column_about_the_row_stops(read, heading):
    with pytest.raises(UserError, match=f"--skip_columns={heading}"):
        read(f"image,cat,dog,{heading}\na.jpg,1,0,1\nb.jpg,0,1,0\n", known=False)


@pytest.mark.parametrize(
    "text",
    [
        "image,label,label2\na.jpg,cat,\nb.jpg,dog,owl\nc.jpg,cat,dog\n",
        "image,label,label.1\na.jpg,cat,\nb.jpg,dog,owl\nc.jpg,cat,dog\n",
        "image,genre,label1,label2\na.jpg,x,cat,\nb.jpg,x,dog,owl\nc.jpg,x,cat,dog\n",
        "TRAIN,a.jpg,cat\nUNASSIGNED,b.jpg,dog,owl\nTRAIN,c.jpg,cat,dog\n",
        lines(lambda image, tags: {"image": image, "labels": CLASSES, "probabilities": vector(tags)}),
        lines(lambda image, tags: {"image": image, "labels": CLASSES, "is_positive": [n in tags for n in CLASSES]}),
        lines(lambda image, tags: {"image": image, "labels": [{"name": n, "selected": n in tags} for n in CLASSES]}),
    ],
    ids=range(7),
)
def test_what_stands_beside_the_tags(read, text):
    assert named_labels(read(text, known=False)) == RIGHT


@pytest.mark.parametrize(
    "write",
    [
        "\N{IDEOGRAPHIC COMMA}".join,
        "\N{FULLWIDTH COMMA}".join,
        lambda tags: " ".join("NY"[value] for value in vector(tags)),
        lambda tags: f"[{' '.join(('no', 'yes')[value] for value in vector(tags))}]",
        lambda tags: int("".join(map(str, vector(tags)))),
    ],
)
def test_cells_as_people_type_them(read, write):
    assert named_labels(read(table(write))) == RIGHT


def test_bits_without_their_leading_zeros_are_not_taken_for_indices(read):
    text = "image,labels\na.jpg,100\nb.jpg,11\nc.jpg,1\n"
    with pytest.raises(UserError, match="--label_kind"):
        read(text, known=False)
    for settings in ({"class_num": 200}, {"label_kind": "indices"}):
        assert named_labels(read(text, known=False, **settings)) == {"a": {100: 1}, "b": {11: 1}, "c": {1: 1}}


@pytest.mark.parametrize("signs", ["FT", "ft", "\N{CROSS MARK}\N{WHITE HEAVY CHECK MARK}"])
def test_letters_and_ticks_in_columns(read, signs):
    rows = each(lambda image, tags: ",".join([image, *(signs[value] for value in vector(tags))]))
    assert named_labels(read("\n".join(["image,cat,dog,owl", *rows]), known=False)) == RIGHT


def test_f_for_female_is_no_value(read):
    with pytest.raises(UserError, match="--skip_columns=sex"):
        read("image,cat,dog,sex\na.jpg,1,0,F\nb.jpg,0,1,F\nc.jpg,1,1,M\n", known=False)


def test_boxes_in_a_list_are_not_taken_for_indices(read):
    with pytest.raises(UserError, match="boxes"):
        read("a.jpg 10,20,30,40,0\nb.jpg 10,20,30,40,1 15,25,35,45,2\n", "l.txt", known=False)
