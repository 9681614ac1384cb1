"""What a run validates on, and what its model is scored on afterwards."""

import json
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

from resnet import UserError
from resnet.checkpoints import folder
from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.inference import scoring, splits
from resnet.inference.evaluate import evaluate_model
from resnet.inputs.selection import at_most, order_of
from resnet.prepare import BuildSettings, build
from resnet.splits.runs import divide
from resnet.splits.seen import Seen
from tests.data_support import built, encoded, files_in, labels_of, opened, write_shard
from tests.runs import flags, train_command, train_here
from tests.support import ROOT, read_metrics, run_resnet


def scene(seed, size=(64, 48), how=None):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)).resize(size)
    return encoded(image if how is None else image.transpose(how), "JPEG", quality=90)


def records(top, name, seeds, patients=False, **settings):
    """Pictures named by their seeds. From 1000 on, they are smaller, mirrored copies of those from 0 on."""
    for seed in seeds:
        data = scene(seed) if seed < 1000 else scene(seed - 1000, (48, 36), Image.Transpose.FLIP_LEFT_RIGHT)
        (top / f"{seed}.jpg").write_bytes(data)
    rows = [f"{seed}.jpg,{seed % 2},{int(seed % 3 == 0)}" + f",{seed // 4}" * patients for seed in seeds]
    (top / "labels.csv").write_text("\n".join(["image,a,b" + ",Patient ID" * patients, *rows]))
    built(top / "labels.csv", top / name, workers=1, **settings)
    return top / name


def seeds_of(dataset):
    return {int(name.removesuffix(".jpg")) for name in labels_of(dataset)}


def scored(model, **settings):
    """The pictures that `evaluate` would score."""
    config = EvaluateConfig(model_dir=str(model), **settings)
    saved = scoring.saved_settings(config.model_dir)
    return seeds_of(scoring.prepare(config, saved, splits.find_split(config, saved), World()).dataset)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With its records inside its folder, as `fit` keeps them."""
    top = tmp_path_factory.mktemp("seen")
    train_here(records(top, "run/records", range(40), patients=True), top / "run", val_fraction=0.3, max_iter=1)
    return top / "run"


def test_the_trainers_own_split_keeps_the_builds_groups_together(run):
    val, train = scored(run), scored(run, split="train")
    assert val | train == set(range(40))
    assert not {seed // 4 for seed in val} & {seed // 4 for seed in train}
    assert read_metrics(run, "val/mAP")[-1]["val/images"] == len(val)


def test_records_that_lost_their_groups_are_refused(run, tmp_path):
    shutil.copytree(run / "records", tmp_path / "records", ignore=shutil.ignore_patterns("catalog.npz"))
    with pytest.raises(UserError, match="groups of the column 'Patient ID' are not known"):
        train_here(tmp_path / "records", tmp_path / "run", val_fraction=0.3, max_iter=1)


def test_a_moved_or_copied_model_is_scored_on_its_own_validation_pictures(run, tmp_path):
    val = scored(run)
    shutil.copytree(run, tmp_path / "copy")
    shutil.copytree(run / "records", tmp_path / "elsewhere")
    run.rename(moved := tmp_path / "moved")
    try:
        assert scored(moved) == scored(tmp_path / "copy") == val
        assert (
            scored(moved, data_dir=str(moved / "records")) == scored(moved, data_dir=str(tmp_path / "elsewhere")) == val
        )
    finally:
        moved.rename(run)


@pytest.mark.parametrize("kept", ["all", "no records", "no seen.npz", "a checkpoint alone"])
def test_seen_pictures_and_their_copies_are_left_out_of_any_set(run, tmp_path, caplog, kept):
    caplog.set_level(logging.INFO, "resnet")
    train, model = sorted(scored(run, split="train")), tmp_path / "model"
    mixed = str(records(tmp_path, "mixed", [*train[:3], *(1000 + seed for seed in train[3:7]), *range(100, 106)]))
    shutil.copytree(run, model, ignore=shutil.ignore_patterns("seen.npz" if kept == "no seen.npz" else "none"))
    if kept == "no records":
        shutil.rmtree(model / "records")
        (model / "records").mkdir()
    elif kept == "a checkpoint alone":
        model = shutil.copy(folder.newest(run), tmp_path / "weights.safetensors")
    assert scored(model, data_dir=mixed) == set(range(100, 106))
    assert "7 of the 13 pictures" in caplog.text
    assert (
        len(scored(model, data_dir=mixed, keep_copies=True)) == len(scored(model, data_dir=mixed, split="train")) == 13
    )


def test_a_set_of_seen_pictures_alone_is_refused(run, tmp_path):
    with pytest.raises(UserError, match=r"all 4 pictures .* --split=train"):
        scored(run, data_dir=str(records(tmp_path, "seen", sorted(scored(run, split="train"))[:4])))


def test_a_model_knows_what_its_starting_weights_saw(run, tmp_path):
    theirs = sorted(scored(run, split="train"))
    records(tmp_path, "data/train", range(100, 112))
    records(tmp_path, "data/val", [theirs[0], 1000 + theirs[1], *range(200, 206)])
    shutil.copytree(run, tmp_path / "first")
    for steps in (1, 2):  # and resumes alike once those weights are gone
        train_here(tmp_path / "data", tmp_path / "second", pretrain_ckpt=str(tmp_path / "first"), max_iter=steps)
        assert read_metrics(tmp_path / "second", "val/mAP")[-1]["val/images"] == 6
        shutil.rmtree(tmp_path / "first", ignore_errors=True)
    assert scored(tmp_path / "second") == set(range(200, 206))
    assert scored(tmp_path / "second", data_dir=str(records(tmp_path, "new", [theirs[5], 100, 300]))) == {300}
    assert Seen.read(tmp_path / "second").pictures.nbytes == 40 * (len(theirs) + 12)


def test_patients_are_kept_apart_in_splits_that_were_built_one_by_one(tmp_path):
    for split, seeds in {"train": range(2, 22), "val": range(22, 28), "test": [0, 1, 40, 41]}.items():
        records(tmp_path, f"data/{split}", seeds, patients=True)
    train_here(tmp_path / "data", tmp_path / "run", max_iter=1)
    assert scored(tmp_path / "run", split="test") == {40, 41}
    assert folder.read_newest(tmp_path / "run").state["data_count"] == 18


def test_a_benchmarks_own_overlap_is_kept_from_the_build_to_the_score(tmp_path):
    records(tmp_path, "unused", [0, 1, 20, 21])
    (tmp_path / "labels.csv").rename(tmp_path / "test.csv")
    data = records(tmp_path, "data", range(12), test_list=tmp_path / "test.csv", keep_copies=True)
    train_here(data, tmp_path / "run", max_iter=1)
    assert (scored(tmp_path / "run"), len(scored(tmp_path / "run", split="train"))) == ({0, 1, 20, 21}, 12)


def test_intervals_get_the_groups(run, monkeypatch, tmp_path):
    tables, analysed = [], scoring._analysed
    monkeypatch.setattr(scoring, "_analysed", lambda *given: tables.append(given[2]) or analysed(*given))
    evaluate_model(EvaluateConfig(model_dir=str(run), output=str(tmp_path)), World())
    patients = np.array([int(name.removesuffix(".jpg")) // 4 for name in tables[0].names])
    assert ((tables[0].groups[:, None] == tables[0].groups) == (patients[:, None] == patients)).all()


def foreign(path, seeds):
    images = [scene(seed) if seed < 1000 else scene(seed - 1000, (48, 36)) for seed in seeds]
    examples = zip(images, seeds, strict=True)
    write_shard(path, [{"image": image, "label": seed % 2, "name": b"%d.jpg" % seed} for image, seed in examples])


def test_copies_in_other_tools_records_stay_on_one_side(tmp_path):
    foreign(tmp_path / "all.tfrecords", [*range(30), *range(1000, 1030)])
    train, val = divide({"train": opened(tmp_path)}, {"val_fraction": 0.3}, World()).values()
    assert sorted(seed % 1000 for part in (train, val) for seed in seeds_of(part) if seed < 1000) == list(range(30))
    assert not {seed % 1000 for seed in seeds_of(train)} & {seed % 1000 for seed in seeds_of(val)}


@pytest.mark.slow
def test_ranks_leave_a_validation_sets_copies_out_of_training(tmp_path):
    foreign(tmp_path / "data/train.tfrecords", range(20))
    foreign(tmp_path / "data/val.tfrecords", [0, 1001, 1002, 50, 51])
    for steps in (1, 2):
        output = train_command(flags(tmp_path / "data", tmp_path / "run", max_iter=steps))
        assert "3 of the 20 training pictures" in output.stderr + output.stdout
    assert folder.read_newest(tmp_path / "run").state["data_count"] == 17
    (tmp_path / "run/seen.npz").unlink()
    foreign(tmp_path / "other/test.tfrecords", [1000, 1005, 6, 60, 61])
    run_resnet(
        "evaluate", f"--model_dir={tmp_path}/run", f"--data_dir={tmp_path}/other", f"--output={tmp_path}/e", ranks=2
    )
    assert json.loads((tmp_path / "e/metrics.json").read_text())["images"] == 3


@pytest.mark.parametrize(("most", "trained_on"), [(None, "8ddf8111519edf3e"), (3, "d32a118dbe6d1a5a")])
def test_a_run_of_release_7b828c4_keeps_its_split(most, trained_on):
    whole = opened(ROOT / "tests/fixtures/run-v1/data")
    parts = divide({"train": whole}, {"val_fraction": 0.25, "max_train_records": most}, World(), trained_on)
    assert (at_most(parts["train"], most).fingerprint, parts["val"].numbers.tolist()) == (trained_on, [1, 4])


def test_records_of_an_earlier_release_are_not_built_again(tmp_path):
    data = records(tmp_path, "data", range(6))
    manifest = json.loads((data / "manifest.json").read_text())
    (data / "manifest.json").write_text(json.dumps(manifest | {"build": manifest["labels"], "labels": None}))
    (data / "catalog.npz").unlink()
    before = files_in(data)
    assert build(BuildSettings(list=tmp_path / "labels.csv", output=data)).records == {data: 6}
    assert files_in(data) == before


def test_a_smaller_sample_begins_a_larger(run):
    train = divide({"train": opened(run / "records")}, {"val_fraction": 0.3}, World())["train"]
    few, more = at_most(train, 5), at_most(train, 9)
    assert (list(labels_of(few)), order_of(few)) == (list(labels_of(more))[:5], order_of(more))
    assert few.fingerprint != more.fingerprint
