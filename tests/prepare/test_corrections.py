"""--corrections: what it changes, what it refuses, and that it moves no picture to another split."""

import pytest
from PIL import Image

from resnet import UserError
from resnet.comm.world import World
from resnet.prepare import BuildSettings, build, was_built_from
from resnet.splits.runs import divide
from tests.data_support import labels_of, opened, save_pictures

TAGS = "image,tags\na.jpg,cat;dog\nb.jpg,dog\nc.jpg,owl\n"
ONE_EACH = "image,tags\na.jpg,cat\nb.jpg,dog\nc.jpg,owl\n"
HEADER = "image,class,label,new\n"


@pytest.fixture
def correct(read, tmp_path):
    def correct(text, labels=TAGS, **settings):
        (tmp_path / "fix.csv").write_text(text)
        read(labels, corrections=tmp_path / "fix.csv", **settings)
        assert (tmp_path / "set/labels.csv").read_text() == labels
        return labels_of(opened(tmp_path / "out"))

    return correct


@pytest.mark.parametrize(
    "text",
    [
        "image,class,label\na.jpg,dog,absent\nb.jpg,owl,present\nc.jpg,cat,unknown\nc.jpg,owl,present\n",
        "My notes\r\nWhy;Label;Class;Image\r\ntail;0;Dog;./a.jpg\r\n;yes;2;b.jpg\r\n# later\r\n;?;cat;c.jpg\r\n",
    ],
)
def test_corrections_overrule_the_labels(correct, text):
    assert correct(text) == {"a.jpg": {0: 1}, "b.jpg": {1: 1, 2: 1}, "c.jpg": {0: -1, 2: 1}}


def test_a_present_class_replaces_a_single_label(correct):
    assert correct(HEADER + "a.jpg,owl,present\n", ONE_EACH)["a.jpg"] == {2: 1}
    for rows in ("a.jpg,cat,absent\n", "a.jpg,owl,present\na.jpg,dog,present\n"):
        with pytest.raises(UserError, match=r"fix\.csv:2: 'a\.jpg' would not have exactly one class"):
            correct(HEADER + rows, ONE_EACH)


def test_a_question_keeps_one_answer_and_other_tags_add_up(correct, tmp_path):
    save_pictures(tmp_path / "set", ["d.jpg"], 10)
    table = "image,grade,pets\na.jpg,0,cat\nb.jpg,1,cat;dog\nc.jpg,2,dog\n"
    rows = "a.jpg,grade=2,present\na.jpg,pets=dog,present\nb.jpg,grade=1,absent\nd.jpg,pets=cat,present,yes\n"
    assert correct(HEADER + rows, table, tag_column="grade,pets", known=False) == {
        "a.jpg": {2: 1, 3: 1, 4: 1},
        "b.jpg": {0: -1, 2: -1, 3: 1, 4: 1},
        "c.jpg": {2: 1, 4: 1},
        "d.jpg": {0: -1, 1: -1, 2: -1, 3: 1},
    }
    with pytest.raises(UserError, match="several answers to one question"):
        correct(HEADER + "a.jpg,grade=2,present\na.jpg,grade=1,present\n", table, tag_column="grade,pets", known=False)


def test_every_row_of_a_repeated_picture_is_overruled(correct):
    assert correct(HEADER + "a.jpg,dog,absent\n", TAGS + "a.jpg,dog\n")["a.jpg"] == {0: 1}


def test_new_pictures_are_added(correct, tmp_path):
    save_pictures(tmp_path / "set", ["d.jpg"], 10)
    save_pictures(tmp_path, ["e.jpg"], 11)
    found = correct(f"{HEADER}{tmp_path}/set/d.jpg,owl,present,yes\nd.jpg,cat,present,yes\n{tmp_path}/e.jpg,,,yes\n")
    assert (len(found), found["d.jpg"], found[f"{tmp_path}/e.jpg"]) == (5, {0: 1, 2: 1}, {})


def test_corrections_may_be_the_only_labels(tmp_path, monkeypatch):
    save_pictures(tmp_path, ["a.jpg", "b.jpg"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    settings = BuildSettings(corrections="fix.csv", dictionary="names.txt", output="out")
    for rows, message in [("", "adds no picture"), ("a.jpg,dog,present\n", "label files do not list")]:
        (tmp_path / "fix.csv").write_text(HEADER + rows)
        with pytest.raises(UserError, match=message):
            build(settings)
    (tmp_path / "fix.csv").write_text(f"{HEADER}{tmp_path}/a.jpg,dog,present,yes\nb.jpg,cat,absent,yes\n")
    build(settings)
    assert labels_of(opened(tmp_path / "out")) == {"a.jpg": {1: 1}, "b.jpg": {}}
    with pytest.raises(UserError, match="give --dictionary"):
        BuildSettings(corrections="fix.csv", output="out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "x/A.png,cat,present\n", ":2: the label files do not list 'x/A.png' but 'a.jpg'"),
        (HEADER + "z.jpg,cat,present,yes\n", ":2: the new picture .*z.jpg does not exist"),
        (HEADER + "a.jpg,cats,present\n", ":2: 'cats' is not in the dictionary"),
        (HEADER + "a.jpg,3,present\n", "run from 0 to 2"),
        (HEADER + "a.jpg,cat,\n", "a row needs"),
        (HEADER + "a.jpg,cat,maybe\n", "write present or absent"),
        (HEADER + "a.jpg,cat,present\na.jpg,Cat,absent\n", ":3: .* but present on line 2"),
        ("image,class,label\na.jpg,cat,dog,present\n", "more cells than the header"),
        ("a.jpg,cat,present\n", "first line must be image,class,label"),
        ("rank,image,class,label,score\n1,a.jpg,cat,present,0.1\n", "lists suspects"),
    ],
)
def test_mistakes_stop_the_build(correct, text, message):
    with pytest.raises(UserError, match=message):
        correct(text)


def test_an_ancestor_cannot_be_absent_above_a_present_class(tmp_path):
    save_pictures(tmp_path, ["a.jpg"])
    (tmp_path / "tree.txt").write_text("0 n0 -1 animal\n1 n1 0 cat\n")
    (tmp_path / "labels.csv").write_text("image,tags\na.jpg,cat\n")
    (tmp_path / "fix.csv").write_text(HEADER + "a.jpg,animal,absent\n")
    files = {"list": "labels.csv", "dictionary": "tree.txt", "corrections": "fix.csv", "output": "out"}
    with pytest.raises(UserError, match="keeps a class below 'animal'"):
        build(BuildSettings(**{flag: tmp_path / name for flag, name in files.items()}, add_ancestors=True))


def test_records_with_other_corrections_are_not_the_same(correct, tmp_path):
    correct(HEADER + "a.jpg,dog,absent\n")
    settings = {"list": tmp_path / "set/labels.csv", "dictionary": tmp_path / "names.txt", "output": tmp_path / "out"}
    corrected = BuildSettings(**settings, corrections=tmp_path / "fix.csv")
    assert was_built_from(corrected, World())
    assert not was_built_from(BuildSettings(**settings), World())
    (tmp_path / "fix.csv").write_text(HEADER + "a.jpg,dog,absent\nb.jpg,dog,present\n")
    assert not was_built_from(corrected, World())


@pytest.mark.parametrize("how", [{}, {"val_fraction": 0.3, "test_fraction": 0.2, "stratify": True}])
def test_corrections_move_no_picture(tmp_path, monkeypatch, how):
    """Each picture gets a class of its own, which would otherwise pull it into training."""
    names, new = [f"{number}.jpg" for number in range(30)], [f"new{letter}.jpg" for letter in "abcdefghij"]
    save_pictures(tmp_path, names + new)
    (tmp_path / "names.txt").write_text("\n".join(["odd", "even", *(f"own {name}" for name in names)]))
    rows = (f"{name},{'odd' if number % 2 else 'odd;even'}\n" for number, name in enumerate(names))
    (tmp_path / "labels.csv").write_text("image,tags\n" + "".join(rows))

    def splits(output, **settings):
        monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / f"cache-{output}"))
        files = {"list": tmp_path / "labels.csv", "dictionary": tmp_path / "names.txt", "output": tmp_path / output}
        build(BuildSettings(**files, **how, **settings, workers=1))
        if how:
            return {split: set(labels_of(opened(tmp_path / output / split))) for split in ("train", "val", "test")}
        parts = divide({"train": opened(tmp_path / output)}, {"val_fraction": 0.3}, World())
        return {split: set(labels_of(dataset)) for split, dataset in parts.items()}

    expected = splits("before")
    # A larger copy would otherwise give its unit another key.
    for name in expected["val"]:
        Image.open(tmp_path / name).save(tmp_path / f"copy{name}.png")
    copies = {f"copy{name}.png" for name in expected["val"]}
    rows = [f"{name},own {name},present\n" for name in names] + [f"{name},odd,1,yes\n" for name in [*new, *copies]]
    (tmp_path / "fix.csv").write_text(HEADER + "".join(rows))
    expected["train"] |= set(new)
    expected["val"] |= copies
    assert splits("after", corrections=tmp_path / "fix.csv") == expected
