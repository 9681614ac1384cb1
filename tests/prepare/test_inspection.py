"""`resnet data verify`, `stats` and `convert`."""

import gzip
import json
import os
import shlex
import zlib

import numpy as np
import pytest
from PIL import Image

from resnet.cli.main import dispatch
from resnet.config.data import ConvertSettings, VerifySettings
from resnet.errors import UserError
from resnet.prepare.convert import convert
from resnet.prepare.verify import verify
from tests.data_support import built, encoded, flip_byte, numbered_list, opened, picture, write_shard
from tests.support import run_resnet, shared_data


def record(seed, label=0):
    return {"image": picture(seed), "label": label, "name": b"%d.jpg" % seed}


@pytest.mark.slow
def test_verify_names_every_fault_on_two_ranks(tmp_path):
    cut_image = {**record(1), "image": picture(size=(99, 99))[:-200]}
    offsets = write_shard(tmp_path / "train/0.tfrecords", [record(0), cut_image, record(2), record(3, -4), record(4)])
    flip_byte(tmp_path / "train/0.tfrecords", offsets[2] + 60)
    write_shard(tmp_path / "val/0.tfrecords", [record(5), {**record(6), "image": b""}])
    write_shard(tmp_path / "val/1.tfrecords", [record(7)])
    os.truncate(tmp_path / "val/1.tfrecords", 100)
    done = run_resnet("data", "verify", tmp_path, ranks=2, status=2)
    for fault in (
        "train/0.tfrecords, record 1: 1.jpg: damaged image",
        f"train/0.tfrecords, record 2: checksum mismatch in the record at byte offset {offsets[2]}",
        "train/0.tfrecords, record 3: bad label",
        "val/0.tfrecords, record 1: no image",
        "val/1.tfrecords is cut short",
    ):
        assert fault in done.stdout
    assert len(done.stdout.splitlines()) == 5


@pytest.mark.slow
def test_verify_holds_shards_to_their_manifest(tmp_path):
    built(numbered_list(tmp_path, 12), tmp_path / "out", shards=4)
    settings = VerifySettings(data_dir=tmp_path / "out")
    assert (verify(settings).records, verify(settings).problems) == (12, [])
    shards = sorted((tmp_path / "out").glob("*.tfrecords"))
    shards[0].replace(shards[1])
    shards[2].write_bytes(b"")
    missing, swapped, cut = verify(settings).problems
    assert f"{shards[0]} is missing" in missing
    assert f"{shards[1]} differs" in swapped
    assert f"{shards[2]} is cut short at byte offset 0" in cut


@pytest.fixture
def with_duplicates(tmp_path):
    write_shard(tmp_path / "train/0.tfrecords", [record(0, [0, 1]), record(0, [1]), record(0, [3]), record(1, [])])
    write_shard(tmp_path / "val/0.tfrecords", [record(1, [1]), record(2, [0, 1])])
    return tmp_path


def test_stats_count_labels_and_duplicates(with_duplicates, capsys):
    dispatch(["data", "stats", str(with_duplicates), "--json", "--rare=2"])
    report = json.loads(capsys.readouterr().out)
    train, duplicates = report["splits"]["train"], report["duplicates"]
    assert (train["records"], train["images_by_class"], train["images_by_label_count"]) == (4, [1, 2, 0, 1], [1, 2, 1])
    assert (train["rare_classes"], train["empty_classes"]) == ([0, 3], [2])
    assert (duplicates["pictures"], duplicates["records"], duplicates["pictures_in_several_splits"]) == (2, 5, 1)
    dispatch(["data", "stats", str(with_duplicates)])
    text = capsys.readouterr().out
    assert "3 copies of the same picture, under different labels: probably a placeholder" in text
    assert "2 copies of the same picture across train and val\n" in text


def test_stats_read_the_dictionary_in_a_named_encoding(with_duplicates, capsys):
    (names := with_duplicates / "names.txt").write_bytes("\n".join(["кот", "пёс", "ёж", "лев"]).encode("cp1251"))
    dispatch(["data", "stats", str(with_duplicates), f"--dictionary={names}", "--encoding=cp1251"])
    assert "пёс" in capsys.readouterr().out


def test_stats_print_accents_in_an_ascii_locale(with_duplicates):
    (names := with_duplicates / "names.txt").write_text("a\ncafé\nb\nc\n")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}
    assert "café" in run_resnet("data", "stats", with_duplicates, f"--dictionary={names}", env=locale).stdout


@pytest.mark.slow
def test_stats_are_the_same_on_three_ranks(with_duplicates):
    assert (
        run_resnet("data", "stats", with_duplicates, ranks=3).stdout
        == run_resnet("data", "stats", with_duplicates).stdout
    )


def test_stats_reveal_the_placeholder_in_real_ml_images(capsys):
    dispatch(["data", "stats", str(shared_data("foreign-tfrecords/ml-images"))])
    text = capsys.readouterr().out
    assert "3 of 4 records share their picture" in text
    assert "placeholder" in text


@pytest.mark.slow
def test_the_contact_sheet_shows_the_samples(tmp_path):
    write_shard(
        tmp_path / "0.tfrecords", [{"image": encoded(Image.new("RGB", (40, 40), "blue"), "PNG"), "label": 1}] * 6
    )
    flags = ["--samples=4", "--image_size=160", "--norotate", "--nocolor_jitter", f"--contact_sheet={tmp_path}/s.png"]
    dispatch(["data", "stats", str(tmp_path), *flags])
    assert np.all(np.asarray(Image.open(tmp_path / "s.png")) == (0, 0, 255), axis=2).sum() == 4 * 160 * 160


@pytest.mark.parametrize(
    "pack", [gzip.compress, zlib.compress, lambda b: gzip.compress(b[:99]) + gzip.compress(b[99:])]
)
def test_the_command_in_the_message_converts_compressed_records(tmp_path, pack):
    write_shard(tmp_path / "plain/0.tfrecords", [record(0), {**record(1), "padding": bytes(3 << 20)}])
    for split in ("train", "val"):
        (tmp_path / "it's packed" / split).mkdir(parents=True)
        (tmp_path / "it's packed" / split / "0.tfrecords.gz").write_bytes(
            pack((tmp_path / "plain/0.tfrecords").read_bytes())
        )
    with pytest.raises(UserError, match="is compressed") as refusal:
        opened(tmp_path / "it's packed")
    dispatch(shlex.split(str(refusal.value).partition("run: resnet ")[2]))
    for split in ("train", "val"):
        assert opened(tmp_path / "it's packed-plain" / split).fingerprint == opened(tmp_path / "plain").fingerprint


def test_convert_refuses_a_cut_file_and_its_own_input(tmp_path):
    write_shard(tmp_path / "0.tfrecords", [record(seed) for seed in range(9)])
    (tmp_path / "0.tfrecords").write_bytes(gzip.compress((tmp_path / "0.tfrecords").read_bytes())[:-90])
    for output, message in ((tmp_path, "folder of the input"), (tmp_path / "out", "cut short")):
        with pytest.raises(UserError, match=message):
            convert(ConvertSettings(data_dir=tmp_path, output=output))
    with pytest.raises(UserError, match="not finished"):
        opened(tmp_path / "out")


@pytest.mark.slow
def test_real_gzip_records_convert_and_verify(tmp_path):
    convert(ConvertSettings(data_dir=shared_data("foreign-tfrecords/tfrecorder-gzip"), output=tmp_path))
    findings = verify(VerifySettings(data_dir=tmp_path))
    assert (findings.records, findings.problems) == (2, [])
