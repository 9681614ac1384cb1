"""A build or a conversion in a folder that already has something."""

import gzip
import shutil

import pytest

from resnet.config.data import ConvertSettings
from resnet.errors import UserError
from resnet.prepare import BuildSettings, build
from resnet.prepare.convert import convert
from tests.data_support import built, files_in, numbered_list, opened, picture


@pytest.fixture
def labels(tmp_path):
    return numbered_list(tmp_path / "in", 30)


def swap(folder):
    one, two = (folder / name for name in ("1.jpg", "2.jpg"))
    first = one.read_bytes()
    one.write_bytes(two.read_bytes())
    two.write_bytes(first)


@pytest.mark.parametrize("splits", [{}, {"val_fraction": 0.3}, {"folds": 2}])
@pytest.mark.parametrize(
    "harm", [lambda top: (top / "1.jpg").unlink(), lambda top: (top / "1.jpg").write_bytes(picture(99)), swap]
)
def test_records_outlast_pictures_that_are_missing_or_changed(labels, tmp_path, harm, splits):
    out = tmp_path / "out"
    built(labels, out, **splits)
    before = files_in(out)
    built(labels, out, **splits)
    assert files_in(out) == before
    harm(labels.parent)
    with pytest.raises(UserError, match=r"of the 30 pictures .* missing or changed, such as '[12].jpg'"):
        built(labels, out, max_rejects=1, **splits)
    assert files_in(out) == before
    built(labels, out, overwrite=True, **splits)
    assert files_in(out) != before


def test_a_picture_that_was_missing_is_added_without_a_flag(labels, tmp_path):
    (labels.parent / "1.jpg").unlink()
    assert len(built(labels, tmp_path / "out")) == 29
    (labels.parent / "1.jpg").write_bytes(picture(1))
    assert len(built(labels, tmp_path / "out")) == 30
    assert not list((tmp_path / "out").glob("rejects*"))


def test_overwrite_keeps_the_old_records_until_the_new_input_has_proved_good(labels, tmp_path):
    fingerprint = built(labels, tmp_path / "out").fingerprint
    for number in range(10):
        (labels.parent / f"{number}.jpg").write_bytes(b"damaged")
    with pytest.raises(UserError, match="10 rejected"):
        built(labels, tmp_path / "out", val_fraction=0.2, overwrite=True)
    assert opened(tmp_path / "out").fingerprint == fingerprint
    built(labels, tmp_path / "out", val_fraction=0.2, overwrite=True, max_rejects=0.5)
    assert len(opened(tmp_path / "out/train")) + len(opened(tmp_path / "out/val")) == 20
    assert not list((tmp_path / "out").glob(".rebuild*"))


def test_a_numbered_shard_of_the_original_builder_is_replaced_only_by_itself(labels, tmp_path):
    (tmp_path / "lists").mkdir()
    shutil.copy(labels, tmp_path / "lists")
    flags = {"indexs": tmp_path / "lists", "images": labels.parent, "output": tmp_path / "out"}
    for start in (0, 1, 1):
        build(BuildSettings(**flags, start_index=start))
    before = (tmp_path / "out/1.tfrecords").read_bytes()
    (labels.parent / "1.jpg").unlink()
    with pytest.raises(UserError, match="other labels or pictures"):
        build(BuildSettings(**flags, start_index=1))
    assert (tmp_path / "out/1.tfrecords").read_bytes() == before
    build(BuildSettings(**flags, start_index=1, overwrite=True))
    assert len(opened(tmp_path / "out")) == 59


@pytest.mark.parametrize("name", ["rejects.csv", "index.bin", "catalog.npz"])
def test_a_file_of_the_user_with_one_of_our_names_stays(labels, tmp_path, name):
    (labels.parent / name).write_text("mine")
    with pytest.raises(UserError, match=name):
        built(labels, labels.parent)
    assert (labels.parent / name).read_text() == "mine"


def test_a_conversion_keeps_the_files_in_its_output(labels, tmp_path):
    built(labels, tmp_path / "plain")
    for name in ("packed", "out"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.txt").write_text(name)
    [shard] = (tmp_path / "plain").glob("*.tfrecords")
    (tmp_path / "packed/0.tfrecords.gz").write_bytes(gzip.compress(shard.read_bytes()))
    flags = {"data_dir": tmp_path / "packed", "output": tmp_path / "out"}
    with pytest.raises(UserError, match="--overwrite"):
        convert(ConvertSettings(**flags))
    assert files_in(tmp_path / "out") == {"labels.txt": b"out"}
    assert convert(ConvertSettings(**flags, overwrite=True)) == 30
