"""Finding, indexing and reading shards, whole or damaged."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from resnet.comm.world import World
from resnet.config.inference import ScoringSettings
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.images import decode
from resnet.inference.splits import find_split
from resnet.records import BadRecord, find_splits, framing, open_splits
from tests.data_support import built, files_in, flip_byte, labels_of, numbered_list, opened, picture, write_shard
from tests.support import ROOT, launch_prefix, run

IMAGE = picture()


def numbered(start, stop):
    return [{"image": IMAGE, "label": n % 4, "name": b"%d" % n} for n in range(start, stop)]


def names(dataset):
    return [int(dataset.read(n).name) for n in range(len(dataset))]


@pytest.fixture
def ours(tmp_path):
    built(numbered_list(tmp_path, 12), tmp_path / "out", shards=3)
    return tmp_path / "out"


def test_format_version_1_still_opens(tmp_path):
    """Never regenerate this fixture: it stands for what users have on disk."""
    folder = shutil.copytree(ROOT / "tests/fixtures/shards-v1", tmp_path / "copy")
    for has_manifest in (True, False):
        dataset = opened(folder)
        assert labels_of(dataset) == {"a.jpg": {0: 1, 2: 0.5}, "b.png": {1: -1, 2: 1}, "c.jpg": {}}
        assert (dataset.class_num, dataset.fingerprint) == (3, "46aac5e9c9194c44")
        assert dataset.class_names == (("cat", "dog", "bird") if has_manifest else None)
        assert [dataset.label_counts(least).tolist() for least in (0.5, 0.7)] == [[1, 0, 2], [1, 0, 1]]
        assert decode(dataset.read(0).image).shape == (16, 24, 3)
        (folder / "manifest.json").unlink(missing_ok=True)


def test_records_are_numbered_in_natural_order_of_files(tmp_path):
    for shard in (10, 2, 1):
        write_shard(tmp_path / f"{shard}.tfrecords", numbered(2 * shard, 2 * shard + 2))
    dataset = opened(tmp_path)
    assert names(dataset) == [2, 3, 4, 5, 20, 21]
    assert dataset.locate(5) == f"{tmp_path}/10.tfrecords, record 1"
    with pytest.raises(IndexError):
        dataset.read(6)


def test_fingerprint_follows_content_and_order_not_files(tmp_path):
    records = numbered(0, 9)
    relabelled = [*records[:8], {**records[8], "label": 1}]
    cases = {"one": [records], "three": [records[:1], [], records[1:]], "label": [relabelled], "order": [records[::-1]]}
    for name, shards in cases.items():
        for number, shard in enumerate(shards):
            write_shard(tmp_path / name / f"{number}.tfrecords", shard)
    one, three, *others = (opened(tmp_path / name).fingerprint for name in cases)
    assert one == three
    assert len({one, *others}) == 3


def test_stray_files_are_passed_over(tmp_path):
    write_shard(tmp_path / "no_suffix", numbered(0, 3))
    write_shard(tmp_path / "old.tfrecords.bak", numbered(0, 3))
    write_shard(tmp_path / "events.out.tfevents.1", numbered(0, 3))
    for name in ("README", "._0.tfrecords", "0.tfrecords.md5", "list.txt", "manifest.json"):
        (tmp_path / name).write_text("{} not records")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "notes").mkdir()
    os.mkfifo(tmp_path / "pipe")
    assert names(opened(tmp_path)) == [0, 1, 2]


def test_empty_and_missing_folders_say_so(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        find_splits(tmp_path / "absent")
    with pytest.raises(UserError, match="holds no TFRecord files; `resnet data build`"):
        find_splits(tmp_path)
    write_shard(tmp_path / "mnist/1.0/a.tfrecord", [])
    with pytest.raises(UserError, match=r"did you mean .*mnist/1\.0\?"):
        find_splits(tmp_path)
    with pytest.raises(UserError, match="holds no records"):
        opened(tmp_path / "mnist/1.0")


@pytest.mark.parametrize(
    ("files", "train", "val", "evaluated"),
    [
        (["train/0.tfrecords", "val/1.tfrecords"], "0.tfrecords", "1.tfrecords", "1.tfrecords"),
        (["train-0-of-1", "validation-0-of-1"], "train-0-of-1", "validation-0-of-1", "validation-0-of-1"),
        (["validation-0-of-1"], "validation-0-of-1", None, "validation-0-of-1"),
        (["x-train.tfrecord", "x-test.tfrecord"], "x-train.tfrecord", None, "x-test.tfrecord"),
        (["interval.record"], "interval.record", None, "interval.record"),
    ],
)
def test_splits_are_told_apart(tmp_path, files, train, val, evaluated):
    for name in files:
        write_shard(tmp_path / name, numbered(0, 1))
    found_train, found_val = find_splits(tmp_path)
    assert (found_train.names, found_val and found_val.names[0]) == ((train,), val)
    assert find_split(ScoringSettings(model_dir="run", data_dir=tmp_path), {}).source.names == (evaluated,)


def test_an_empty_val_folder_warns_and_an_empty_train_folder_stops(tmp_path, caplog):
    (tmp_path / "val").mkdir()
    (tmp_path / "train").mkdir()
    with pytest.raises(UserError, match="train holds no TFRecord"):
        find_splits(tmp_path)
    write_shard(tmp_path / "train/0.tfrecords", numbered(0, 1))
    assert find_splits(tmp_path)[1] is None
    assert "val holds no TFRecord" in caplog.text


@pytest.mark.parametrize("into_record", [5, 40])
def test_a_cut_shard_is_named_with_its_offset(tmp_path, into_record):
    offsets = write_shard(tmp_path / "0.tfrecords", numbered(0, 4))
    os.truncate(tmp_path / "0.tfrecords", offsets[2] + into_record)
    with pytest.raises(UserError, match=rf"0\.tfrecords is cut short.* record 2 at byte offset {offsets[2]};"):
        opened(tmp_path)


def test_a_corrupt_length_stops_and_a_corrupt_payload_costs_one_record(tmp_path):
    offsets = write_shard(path := tmp_path / "0.tfrecords", numbered(0, 4))
    flip_byte(path, offsets[1] + 50)
    dataset = opened(tmp_path)
    with pytest.raises(BadRecord, match=f"checksum mismatch .* offset {offsets[1]}$"):
        dataset.read(1)
    assert dataset.read(2).name == "2"
    flip_byte(path, offsets[3] + 1)
    with pytest.raises(UserError, match=f"is corrupt, in record 3 at byte offset {offsets[3]}"):
        opened(tmp_path)


def test_the_manifest_reveals_a_cut_between_records(ours):
    shard = ours / "shard-00001-of-00003.tfrecords"
    offset = int(framing.scan(shard).lengths[0]) + framing.OVERHEAD
    os.truncate(shard, offset)
    with pytest.raises(UserError, match=f"{shard.name} is cut short at byte offset {offset}, after 1 of its 4"):
        opened(ours)


def test_the_manifest_reveals_missing_and_extra_shards(ours):
    shutil.copy(ours / "shard-00001-of-00003.tfrecords", ours / "copy.tfrecords")
    with pytest.raises(UserError, match=r"copy\.tfrecords was not built here"):
        opened(ours)
    (ours / "shard-00001-of-00003.tfrecords").unlink()
    with pytest.raises(UserError, match=r"shard-00001-of-00003\.tfrecords is missing"):
        opened(ours)


def test_a_damaged_index_is_rebuilt_and_a_damaged_or_newer_manifest_refused(ours):
    fingerprint = opened(ours).fingerprint
    flip_byte(ours / "index.bin", 1)
    assert opened(ours).fingerprint == fingerprint
    text = (ours / "manifest.json").read_text()
    for changed, message in ((text[:200], "is damaged"), (json.dumps({**json.loads(text), "version": 2}), "upgrade")):
        (ours / "manifest.json").write_text(changed)
        with pytest.raises(UserError, match=message):
            opened(ours)


def test_shards_are_scanned_once_until_they_change(tmp_path, ours, monkeypatch):
    scanned, scan = [], framing.scan
    monkeypatch.setattr(framing, "scan", lambda path: scanned.append(path) or scan(path))
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "cache"))
    opened(ours)
    assert not scanned
    write_shard(tmp_path / "data/0.tfrecords", numbered(0, 4))
    before = files_in(tmp_path / "data")
    assert opened(tmp_path / "data").fingerprint == opened(tmp_path / "data").fingerprint
    assert len(scanned) == 1
    assert files_in(tmp_path / "data") == before  # so the folder may be read-only
    write_shard(tmp_path / "data/0.tfrecords", numbered(8, 12))
    assert names(opened(tmp_path / "data")) == [8, 9, 10, 11]
    (cached,) = (tmp_path / "cache").rglob("*.npz")
    os.truncate(cached, 300)
    assert names(opened(tmp_path / "data")) == [8, 9, 10, 11]
    assert len(scanned) == 3


def test_an_unwritable_cache_is_no_error(tmp_path, monkeypatch):
    write_shard(tmp_path / "0.tfrecords", numbered(0, 4))
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "0.tfrecords"))
    assert len(opened(tmp_path)) == 4


def test_threads_read_many_files_with_few_descriptors(tmp_path, monkeypatch):
    for shard in range(40):
        write_shard(tmp_path / f"{shard}.tfrecords", numbered(3 * shard, 3 * shard + 3))
    monkeypatch.setattr("resource.getrlimit", lambda _: (40, 40))

    def open_shards():
        return sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files())

    dataset = opened(tmp_path)
    order = [n * 7 % 120 for n in range(1200)]
    with ThreadPoolExecutor(8) as pool:
        assert [int(record.name) for record in pool.map(dataset.read, order)] == order
    assert open_shards() == 5
    dataset.close()
    assert open_shards() == 0


def test_train_and_val_must_agree_on_classes(tmp_path):
    labels = numbered_list(tmp_path, 4, classes=2)
    for split, classes in (("train", "cat\ndog"), ("val", "dog\ncat")):
        (tmp_path / "names.txt").write_text(classes)
        built(labels, tmp_path / "out" / split, dictionary=tmp_path / "names.txt")
    with pytest.raises(UserError, match=r"class 0 is 'cat' in .*train but 'dog' in .*val"):
        open_splits(tmp_path / "out", RecordSettings(), World())
    built(labels, tmp_path / "out/val", class_num=3, overwrite=True)
    with pytest.raises(UserError, match=r"has 2 classes but .* has 3 classes"):
        open_splits(tmp_path / "out", RecordSettings(), World())


_ON_EVERY_RANK = """
import sys
from resnet.comm.world import join
from resnet.config.records import RecordSettings
from resnet.errors import UserError
from resnet.records import classes, framing, open_splits

scanned, scan = [], framing.scan
framing.scan = lambda path: scanned.append(path.name) or scan(path)
classes._SURVEYED_RECORDS = 2
world, seen = join(), []
for folder in sys.argv[1:]:
    try:
        dataset, _ = open_splits(folder, RecordSettings(), world)
        names = [int(dataset.read(n).name) for n in range(len(dataset))]
        seen.append([dataset.fingerprint, dataset.class_num, names, len(scanned)])
    except UserError as error:
        seen.append(str(error))
seen = world.allgather(seen)
if world.is_root:
    print(__import__("json").dumps(seen))
"""


@pytest.mark.slow
def test_ranks_share_the_scan_the_cache_and_the_errors(tmp_path):
    for shard in range(5):
        write_shard(tmp_path / f"good/{shard}.tfrecords", numbered(3 * shard, 3 * shard + 3))
    shutil.copytree(tmp_path / "good", tmp_path / "cut")
    os.truncate(tmp_path / "cut/1.tfrecords", 30)
    folders = [tmp_path / name for name in ("good", "good", "cut")]
    ranks = json.loads(run([*launch_prefix(3), sys.executable, "-c", _ON_EVERY_RANK, *folders]).stdout)
    for (first, again, error), scans in zip(ranks, (2, 2, 1), strict=True):
        assert first == again == [opened(tmp_path / "good").fingerprint, 4, list(range(15)), scans]
        assert "cut/1.tfrecords is cut short" in error
