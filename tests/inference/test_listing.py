import io
import os
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from resnet.config.predict import PredictConfig
from resnet.errors import UserError
from resnet.inference.listing import check_listing, list_images, located


def find(*arguments, **flags):
    config, words = PredictConfig(model_dir="unused", **flags), list(map(str, arguments))
    check_listing(config, words)
    return list(map(located, list_images(config, words, "")))


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


@pytest.mark.parametrize(
    "content",
    [
        "sub/a b.jpg 3\né, 2.png 4\n".encode(),
        "sub/a b.jpg\t3\r\n\r\n# a note\r\né, 2.png\t4".encode("utf-8-sig"),
        "sub\\a b.jpg 3\né, 2.png 4\n".encode("utf-16"),
        'My pictures\npath;label\n"sub/a b.jpg";3\n;\n"é, 2.png";4\n'.encode("cp1252"),
        "sub/a b,3\né, 2,4\n".encode(),
        '"label";"path"\n"3";"sub/a\xa0b.jpg"\n"4";"é, 2.png"\n'.encode(),
    ],
)
def test_lists_as_people_save_them(content, tmp_path):
    paths = touch(tmp_path, "sub/a b.jpg", "é, 2.png")
    touch(tmp_path, "sub/a.jpg")
    (tmp_path / "list.txt").write_bytes(content)
    assert [(entry.path, entry.label) for entry in find(tmp_path / "list.txt")] == [(paths[0], "3"), (paths[1], "4")]


def test_where_relative_paths_count_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, "a.jpg", "lists/a.jpg", "root/a.jpg")
    Path("lists/l.txt").write_text("a.jpg\n")
    assert find(list="lists/l.txt")[0].path == Path("lists/a.jpg")
    assert find(list="lists/l.txt", images="root")[0].path == Path("root/a.jpg")
    assert find(images="lists/l.txt")[0].path == Path("a.jpg")


def test_a_missing_image_keeps_its_line_number(tmp_path):
    (tmp_path / "l.txt").write_text("\ngone.jpg\tmask.png\n")
    touch(tmp_path, "mask.png")
    [entry] = find(list=tmp_path / "l.txt")
    assert (entry.name, entry.place) == ("gone.jpg", f"{tmp_path / 'l.txt'}, line 2: ")


def test_another_encoding_can_be_named(tmp_path):
    paths = touch(tmp_path, "кот.jpg")
    (tmp_path / "l.txt").write_bytes("кот.jpg\n".encode("cp1251"))
    assert [entry.path for entry in find(tmp_path / "l.txt", encoding="cp1251")] == paths


def test_a_list_may_be_a_pipe(tmp_path):
    paths = touch(tmp_path, "a.jpg")
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["a.jpg\n"], daemon=True).start()
    assert [entry.path for entry in find(list=tmp_path / "pipe")] == paths


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16"])
def test_standard_input_obeys_the_encoding(tmp_path, monkeypatch, encoding):
    paths = touch(tmp_path, "кот.jpg", "b.jpg")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("кот.jpg\r\nb.jpg\n".encode(encoding))))
    assert [entry.path for entry in find(list="-", images=tmp_path, encoding=encoding)] == paths
    sys.stdin.seek(0)
    with pytest.raises(UserError, match="is not in utf-8; check --encoding"):
        find(list="-", images=tmp_path, encoding="utf-8")


def test_names_on_disk_need_not_be_utf_8(tmp_path, monkeypatch):
    name = os.fsdecode("été/sub/œuf.jpg".encode("cp1252"))
    (tmp_path / "l.txt").write_text("été/sub/œuf.jpg\nété/sub/œuf\n")
    assert not any(entry.path.exists() for entry in find(list=tmp_path / "l.txt"))
    paths = touch(tmp_path, name)
    os.utime(tmp_path, (0, 0))  # the clock may not have ticked since the first look
    assert [entry.path for entry in find(list=tmp_path / "l.txt")] == paths * 2
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(os.fsencode(name))))
    assert [(entry.name, entry.path) for entry in find(list="-", images=tmp_path)] == [(name, paths[0])]


def test_folders_are_walked_in_natural_order_and_once(tmp_path):
    paths = touch(tmp_path, "2.JPG", "10.png", "sub/1.tif")
    touch(tmp_path, "notes.md", "._2.JPG", ".cache/3.jpg")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert [entry.path for entry in find(tmp_path)] == paths


@given(
    st.text("ab ,;#.é$'-", min_size=1, max_size=12).filter(lambda stem: stem == stem.strip()),
    st.sampled_from([" ", "\t", ",", ";"]),
    st.sampled_from(["", "7", "3:1 4:0.5"]),
)
def test_any_name_is_told_from_its_label(tmp_path_factory, stem, separator, label):
    folder = tmp_path_factory.mktemp("list")
    [path] = touch(folder, f"{stem}.jpg")
    (folder / "l.txt").write_text(f"{path.name}{separator}{label}\n")
    assert [(entry.path, entry.label) for entry in find(folder / "l.txt")] == [(path, label)]
