"""The report lists only settings that took effect, and `compare` says when scores are of different sets."""

import dataclasses
import json
import re
import shutil

import pytest

from resnet.config.train import TrainConfig
from resnet.evaluation import DIGESTS
from resnet.prepare import BuildSettings, build
from resnet.report.settings import effective
from tests.runs import train_here
from tests.support import read_metrics

_USUAL = dataclasses.asdict(TrainConfig()) | {
    **{"architecture": "mlimages", "resnet_size": 18, "head": "linear", "view": "crop", "random_crop": True},
    **{"loss": "asl", "optimizer": "lars", "lr_schedule": "step", "max_iter": 9, "warmup": 2},
}


@pytest.mark.parametrize(
    ("change", "dropped", "kept"),
    [
        ({"max_iter": 0}, "random_crop flip_horizontal optimizer lr loss batch_size", "max_iter eval_flips mask_thres"),
        ({"cache_features": True}, "random_crop rotate mosaic layer_decay batch_norm_decay", "mixup sampler lr"),
        ({"freeze_stages": 5}, "batch_norm_decay bn_weight_decay layer_decay", "random_crop rotate"),
        ({"warmup": 0}, "lr_warmup lr_warmup_decay_step", "warmup lr"),
        ({"optimizer": "sgd"}, "opt_momentum lars_eta", "weight_decay"),
        ({"optimizer": "adamw"}, "lars_eta", "opt_momentum"),
        ({"loss": "mlimages"}, "asl_margin asl_gamma_neg", "neg_select label_smoothing"),
        ({"lr_schedule": "cosine"}, "lr_decay_step lr_decay_factor", "warmup max_iter"),
        ({"view": "squash", "random_crop": False}, "eval_crop crop_min_area", "view"),
        ({"loss": "a_users_own", "augmentations": "randaugment"}, "", "asl_margin randaugment_ops"),
    ],
)
def test_settings_without_effect_are_left_out(change, dropped, kept):
    before, after = effective(_USUAL).keys(), effective(_USUAL | change).keys()
    assert set(dropped.split()) <= before - after
    assert set(kept.split()) <= after
    assert not before & {"neg_select", "balance_power", "mosaic_layout", "randaugment_ops", "prototypes"}


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    """A run that took no steps, on each of four builds. Each build has one list as its val and its test set."""
    top = tmp_path_factory.mktemp("sets")
    pictures = shutil.copytree(shapes / "pictures", top / "pictures")
    lines = (pictures / "val.txt").read_text().splitlines()
    (name, *labels), (_, *others) = lines[0].split("\t"), lines[1].split("\t")
    assert labels != others
    lists = {
        "first": lines[:-1],
        "reordered": lines[-2::-1],
        "relabelled": ["\t".join([name, *others]), *lines[1:-1]],
        "others": lines[1:],
    }
    for run, rows in lists.items():
        (held_out := pictures / f"{run}.txt").write_text("\n".join(rows))
        records = top / f"{run}-records"
        given = {"list": pictures / "train.txt", "val_list": held_out, "dictionary": pictures / "dictionary.txt"}
        build(BuildSettings(**given, output=records, workers=1))
        train_here(records, top / run, max_iter=0, cache_features=True, loss="bce")
    return top


def compared(command, caplog, *folders):
    caplog.clear()
    table = [line.split() for line in command("compare", *folders).splitlines()]
    return table, " ".join(record.getMessage() for record in caplog.records if record.levelname == "WARNING")


def test_compare_tells_other_pictures_and_other_labels_from_the_same_set(command, runs, caplog, tmp_path):
    (header, *_), warned = compared(command, caplog, runs / "first", runs / "reordered")
    assert "val/set" not in header and not warned

    (header, *rows), warned = compared(command, caplog, *(runs / name for name in ("first", "relabelled", "others")))
    assert [row[header.index("val/set")] for row in rows] == ["#1", "#2", "#3"]
    assert "relabelled) has the pictures of #1 with other labels" in warned
    assert "others) has 20 pictures, not the same as those of #1" in warned
    assert "The validation sets differ" in (tmp_path / "compare.html").read_text()


def test_compare_checks_test_sets_too(command, runs, caplog, tmp_path):
    for name, records in (("a", "first"), ("b", "others")):
        shutil.copytree(runs / "first", tmp_path / name)
        test = shutil.copytree(runs / f"{records}-records/val", tmp_path / name / "held-out")
        command("evaluate", f"--model_dir={name}", f"--data_dir={test}", "--split=test")
    written, line = json.loads((tmp_path / "a/evaluation/test/metrics.json").read_text()), read_metrics("a", "val/mAP")
    assert [written[key] for key in DIGESTS] == [line[-1][key] for key in DIGESTS]
    (header, row), warned = compared(command, caplog, "a", "b")
    assert "test/set" in header and "#1,#2" in row
    assert "The test sets differ" in warned and "validation" not in warned


def test_results_without_digests_are_not_taken_for_the_same(command, runs, caplog, tmp_path):
    for name, run in (("a", "first"), ("b", "first"), ("c", "others")):
        path = shutil.copytree(runs / run, tmp_path / name) / "metrics.jsonl"
        path.write_text(re.sub(r', "\w+_digest": "\w+"', "", path.read_text()))
    assert "sets may differ" in compared(command, caplog, "a", "c")[1]
    warned = compared(command, caplog, "a", "b")[1]
    assert "have no digest" in warned and "differ" not in warned
    command("evaluate", "--model_dir=a", "--split=val")
    assert not compared(command, caplog, "a", runs / "reordered")[1]


def test_the_report_of_a_run_without_steps_has_the_interval_and_no_optimiser(command, runs, tmp_path):
    flags = f"--model_dir={runs / 'first'}", "--split=train"
    metrics = json.loads(command("evaluate", *flags))
    command("report", *flags, "--mistakes=0", "--output=page.html")
    page = (tmp_path / "page.html").read_text()
    assert f"{metrics['mAP_low']:.3f} to {metrics['mAP_high']:.3f}" in page
    assert "<th>image_size</th>" in page
    assert not re.search("<th>(lr|optimizer|random_crop|flip_horizontal)</th>", page)
