import csv
import errno
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from resnet.comm.pool import own_cores
from resnet.comm.world import World
from resnet.errors import UserError
from resnet.prepare import BuildSettings, build, shards
from resnet.prepare.output import scratch_folder
from resnet.records import framing
from tests.data_support import built, files_in, labels_of, numbered_list, opened, picture, write_shard
from tests.support import TINY_MODEL, environment, read_metrics, run_resnet, shared_data


@pytest.fixture
def labels(tmp_path):
    return numbered_list(tmp_path / "in", 30)


def test_shards_are_shuffled_even_and_numbered_alike(labels, tmp_path):
    one, seven = (built(labels, tmp_path / str(count), shards=count) for count in (1, 7))
    in_list_order = {f"{n}.jpg": {n % 5: 1} for n in range(30)}
    assert labels_of(one) == in_list_order
    assert list(in_list_order) != list(labels_of(one)) == list(labels_of(seven))
    assert one.fingerprint == seven.fingerprint != built(labels, tmp_path / "other", seed=1).fingerprint
    assert {len(framing.scan(path).lengths) for path in (tmp_path / "7").glob("*.tfrecords")} == {4, 5}
    assert seven.label_counts().tolist() == [6] * 5


def test_the_split_is_seeded_and_keeps_a_repeated_image_on_one_side(labels, tmp_path):
    labels.write_text(labels.read_text() * 2)
    held_out = []
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train = labels_of(built(labels, tmp_path / name, val_fraction=0.2, seed=seed))
        held_out.append(set(labels_of(opened(tmp_path / name / "val"))))
        assert (len(train) + len(held_out[-1]), held_out[-1] & set(train)) == (30, set())
    assert held_out[0] == held_out[1] != held_out[2]


def test_rejects_are_named_and_cost_no_other_record(labels, tmp_path):
    for name, content in {
        "cut.jpg": picture(size=(99, 99))[:-200],
        "empty.jpg": b"",
        "gif.jpg": picture(kind="GIF"),
    }.items():
        (labels.parent / name).write_bytes(content)
    bad = {
        "=gone.jpg 1:1": "missing",
        "cut.jpg 1:1": "damaged image",
        "empty.jpg 1:1": "empty",
        "1.jpg 5:1": "class 5 is outside 0 to 4",
        "1.jpg -1:1": "class -1 is outside",
        "1.jpg cat:1": "not index:confidence",
        "1.jpg 1:nan": "not a number",
        "1.jpg 1:-0.5": "neither within",
        "1.jpg 1:1 1:0.5": "two confidences",
    }
    labels.write_text("\n".join([*bad, "gif.jpg 0:1", labels.read_text()]))
    flags = ("data", "build", f"--list={labels}", "--class_num=5", f"--output={tmp_path}/out")
    failed = run_resnet(*flags, status=2)
    assert "40 images of 5 classes: 31 written" in failed.stderr
    assert "9 rejected" in failed.stderr
    with (tmp_path / "out/rejects.csv").open() as file:
        rows = {int(row["line"]): row for row in csv.DictReader(file)}
    for line, reason in enumerate(bad.values(), 1):
        assert reason in rows[line]["reason"]
        assert f"{labels}:{line}: " in failed.stderr
    assert rows[1]["image"] == "'=gone.jpg"
    assert "31 written" in run_resnet(*flags, "--max_rejects=0.25").stdout
    assert len(opened(tmp_path / "out")) == 31


def test_a_wrong_image_folder_leaves_no_data_set(labels, tmp_path):
    with pytest.raises(UserError, match=r"has none of the 30 tried.* are in .*/in: .* --images"):
        built(labels, tmp_path / "out", images=tmp_path, max_rejects=1)
    assert not (tmp_path / "out").exists()


def test_other_data_in_the_output_is_never_lost_or_mixed_in(labels, tmp_path):
    built(labels, tmp_path / "out", shards=3)
    before = files_in(tmp_path / "out")
    for other in ({"shards": 2}, {"val_fraction": 0.5}, {"shards": 3, "class_num": 9}):
        with pytest.raises(UserError, match="--overwrite"):
            built(labels, tmp_path / "out", **other)
    assert files_in(tmp_path / "out") == before
    built(labels, tmp_path / "out", val_fraction=0.5, overwrite=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["train", "val"]
    write_shard(tmp_path / "theirs/0.tfrecords", [{"label": 1}])
    with pytest.raises(UserError, match="was not built here"):
        built(labels, tmp_path / "theirs", overwrite=True)


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_second_build_in_the_same_folder_is_refused(labels, tmp_path, monkeypatch, has_flock):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    if not has_flock:
        monkeypatch.setattr("fcntl.flock", refuse)
        monkeypatch.setattr("resnet.checkpoints.lock.HEARTBEAT_SECONDS", 0.3)
    with scratch_folder(tmp_path / "out/.plan-0"):
        with pytest.raises(UserError, match="another build is writing"):
            built(labels, tmp_path / "out")
        assert (tmp_path / "out/.plan-0").is_dir()


def test_a_full_disk_is_one_line_and_the_resume_notices_changed_images(labels, tmp_path, monkeypatch):
    write = shards._write

    def fill_disk(shard, *arguments):
        if shard.start >= 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(shard, *arguments)

    first = built(labels, tmp_path / "probe").read(0).name
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(shards, "_write", fill_disk)
        built(labels, tmp_path / "out", shards=3)
    with pytest.raises(UserError, match="is not finished"):
        opened(tmp_path / "out")
    kept = (tmp_path / "out/shard-00001-of-00003.tfrecords").stat().st_ino
    (labels.parent / first).write_bytes(picture(99))
    assert built(labels, tmp_path / "out", shards=3).read(0).image == picture(99)
    assert (tmp_path / "out/shard-00001-of-00003.tfrecords").stat().st_ino == kept


@pytest.mark.slow
def test_a_killed_build_resumes_on_two_ranks_to_the_same_bytes(labels, tmp_path):
    labels.write_text(labels.read_text() * 100)
    flags = ["data", "build", f"--list={labels}", "--shards=30", "--keep_repeats", f"--output={tmp_path}/out"]
    with subprocess.Popen([sys.executable, "-m", "resnet", *flags, "--workers=3"], env=environment()) as first:
        while not list((tmp_path / "out").glob(".unfinished*/shard-00001*.json")):
            assert first.poll() is None
            time.sleep(0.005)
        workers = psutil.Process(first.pid).children()
        first.kill()
    assert len(workers) >= 3
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert "shards from an interrupted build" in run_resnet(*flags, ranks=2).stderr
    build(BuildSettings(list=labels, shards=30, keep_repeats=True, output=tmp_path / "undisturbed", workers=1))
    assert files_in(tmp_path / "out") == files_in(tmp_path / "undisturbed")


def test_flags_of_the_original_builder(labels, tmp_path):
    (tmp_path / "lists").mkdir()
    lines = labels.read_text().splitlines(keepends=True)
    (tmp_path / "lists/2.txt").write_text("".join(lines[:10]))
    (tmp_path / "lists/10.txt").write_text("".join(lines[10:]))
    original = ["data", "build", "-idx", tmp_path / "lists", "-im", labels.parent, "-cls", 5]
    for start in (0, 2):
        run_resnet(*original, "-tfs", tmp_path / "out", "-one", "True", "-sidx", start)
    counts = {path.name: len(framing.scan(path).lengths) for path in (tmp_path / "out").glob("*.tfrecords")}
    assert counts == {"0.tfrecords": 10, "1.tfrecords": 20, "2.tfrecords": 10, "3.tfrecords": 20}
    assert len(opened(tmp_path / "out")) == 60
    run_resnet(*original, "-tfs", tmp_path / "single", "-one", "False")
    assert opened(tmp_path / "single").single_label
    assert len(built(tmp_path / "lists", tmp_path / "folder", images=labels.parent)) == 30


@pytest.mark.slow
def test_tensorflow_alone_reads_our_records_and_we_read_its(labels, tmp_path):
    import tensorflow as tf

    labels.write_text("3.jpg 1:0.5 2:-1\n")

    def parsed(name, **settings):
        built(labels, tmp_path / name, class_num=4, **settings)
        (record,) = tf.data.TFRecordDataset(list(map(str, (tmp_path / name).glob("*.tfrecords")))).as_numpy_iterator()
        return tf.train.Example.FromString(record)

    sparse = parsed("sparse").features.feature
    assert sparse["image"].bytes_list.value == [picture(3)]
    assert (sparse["label/index"].int64_list.value, sparse["label/value"].float_list.value) == ([1, 2], [0.5, -1])
    as_documented = {"label": tf.io.SparseFeature("label/index", "label/value", tf.float32, size=4)}
    label = tf.io.parse_single_example(parsed("sparse").SerializeToString(), as_documented)["label"]
    assert tf.sparse.to_dense(label).numpy().tolist() == [0, 0.5, -1, 0]
    dense = parsed("dense", dense=True)
    assert set(dense.features.feature) == {"image", "label", "name", "width", "height"}
    assert np.frombuffer(dense.features.feature["label"].bytes_list.value[0], "<f4").tolist() == [0, 0.5, -1, 0]
    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        writer.write(dense.SerializeToString())
    assert labels_of(opened(tmp_path / "theirs")) == {"3.jpg": {1: 0.5, 2: -1}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "val_images"),
    [
        ("ucmerced-multilabel", "--list=train.txt --val_list=val.txt --dictionary=dictionary.txt", 395),
        ("voc-coco-fullsize/voc", "--list=Annotations --val_fraction=0.2", 15),
        (
            "voc-coco-fullsize/coco",
            "--list=annotations/instances_train2017.json --val_list=annotations/instances_val2017.json",
            25,
        ),
    ],
    ids=["ucmerced", "voc", "coco"],
)
def test_real_sets_train_after_two_commands(tmp_path, name, flags, val_images):
    run_resnet("data", "build", *flags.split(), f"--output={tmp_path}/records", cwd=shared_data(name))
    run_resnet("train", f"--data_dir={tmp_path}/records", f"--model_dir={tmp_path}/run", "--max_iter=2", *TINY_MODEL)
    assert read_metrics(tmp_path / "run", "val/mAP")[-1]["val/images"] == val_images


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 16), ("300000 100000", 3), ("50000 100000", 1)])
def test_workers_follow_the_cpu_quota_and_not_openmp(tmp_path, monkeypatch, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr("resnet.comm.threads._CGROUP_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert own_cores(World()) == cores
