"""From folds and a test set to a table of runs, as the tutorial goes."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

import resnet
from resnet.prepare import BuildSettings, build
from tests.runs import train_here
from tests.support import read_metrics


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    """Two folds at one rate, and one at another."""
    top, pictures = tmp_path_factory.mktemp("protocol"), shapes / "pictures"
    lists = {"list": pictures / "train.txt", "test_list": pictures / "val.txt", "stratify": True}
    build(BuildSettings(**lists, dictionary=pictures / "dictionary.txt", folds=2, output=top / "records", workers=1))
    for name, fold, lr in (("a-0", 0, 0.1), ("a-1", 1, 0.1), ("<b>", 0, 0.01)):
        train_here(top / "records", top / name, fold=fold, lr=lr, max_iter=2, cache_features=True, loss="bce")
    return top


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_the_test_set_is_scored_with_validations_thresholds_and_leaves_them_be(command, runs, val_set, caplog):
    run = shutil.copytree(runs / "a-1", runs / "copy")
    val = json.loads(command("evaluate", f"--model_dir={run}"))
    assert (val["split"], val["images"]) == ("val", 22)
    assert val["mAP"] == pytest.approx(read_metrics(run, "val/mAP")[-1]["val/mAP"])
    before, tuned = contents(run / "evaluation"), run / "evaluation/thresholds.json"

    test = json.loads(command("evaluate", f"--model_dir={run}", "--split=test", f"--thresholds={tuned}"))
    paths, truth = val_set
    chosen = np.zeros_like(truth)
    for row, labels in zip(chosen, resnet.load_model(run).predict(paths, thresholds=tuned), strict=True):
        row[[label.index for label in labels]] = True
    assert test["micro_f1"] == pytest.approx(f1_score(truth, chosen, average="micro"))
    assert contents(run / "evaluation/test").keys() == before.keys() - {"thresholds.json"}
    for name in ("classes.csv", "scores.csv", "suspects.csv"):
        with (run / "evaluation/test" / name).open() as file:
            assert {(row["split"], row["step"]) for row in csv.DictReader(file)} == {("test", "2")}

    elsewhere = shutil.copytree(runs / "records/test", runs / "more")
    other_set = shutil.copytree(elsewhere, runs / "other/val").parent
    for flag in (
        f"--data_dir={runs}/records/test",
        f"--data_dir={other_set}",
        f"--data_dir={elsewhere}",
        "--split=train",
    ):
        command("evaluate", f"--model_dir={run}", flag, "--bootstrap=0", "--scores=npz")
    assert contents(run / "evaluation") == before
    assert np.load(run / "evaluation/other/scores.npz")["logits"].shape == (21, 8)
    assert not {"scores.csv", "thresholds.json"} & contents(run / "evaluation/test").keys()
    printed = command("report", f"--model_dir={run}", f"--data_dir={runs}/records/test", "--mistakes=0")
    assert printed == f"{run}/report-test.html\n"

    resnet.load_model(runs / "a-0").predict(paths[0], thresholds=tuned)
    assert caplog.text.count("was tuned for another model") == 1


def test_a_held_out_part_of_records_that_have_changed_is_refused(command, shapes, tmp_path):
    records = shutil.copytree(shapes / "val", tmp_path / "records")
    train_here(records, tmp_path / "run", val_fraction=0.3, max_train_records=9, max_iter=0, cache_features=True)
    assert json.loads(command("evaluate", "--model_dir=run"))["images"] == 6
    shutil.copytree(shapes / "train", records, dirs_exist_ok=True)
    with pytest.raises(resnet.UserError, match="has changed since the run"):
        command("evaluate", "--model_dir=run")


def test_a_run_cannot_change_its_fold(runs):
    with pytest.raises(resnet.UserError, match="--fold from 0 to 1"):
        train_here(runs / "records", runs / "a-0", fold=1, max_iter=2, cache_features=True, loss="bce")


def test_compare_joins_folds_and_shows_what_differs(command, runs, tmp_path):
    names = [runs / name for name in ("a-0", "<b>", "a-1", "records")]
    header, both, one = (line.split() for line in command("compare", *names).splitlines())
    assert header == ["run", "runs", "val/mAP", "val/micro_f1", "val/macro_f1", "fold", "lr", "lr_warmup"]
    scores = [read_metrics(runs / name, "val/mAP")[-1]["val/mAP"] for name in ("a-0", "a-1", "<b>")]
    spread = [f"{np.mean(scores[:2]):.4f}", "±", f"{np.std(scores[:2], ddof=1):.4f}"]
    assert both[:5] + both[-3:] == [f"{runs}/a-*", "2", *spread, "0,1", "0.1", "0.01"]
    assert one[1:3] + one[-3:] == ["1", f"{scores[2]:.4f}", "0", "0.01", "0.001"]
    page = (tmp_path / "compare.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;" in page and "Chart: Validation mAP" in page
    assert len(command("compare", *names, "--ignore=lr,lr_warmup").splitlines()) == 2
    with pytest.raises(resnet.UserError, match="does not exist"):
        command("compare", runs / "a-0", runs / "c")


def test_folds_are_one_set_unless_they_come_from_different_records(command, runs, tmp_path, caplog):
    command("compare", *(runs / name for name in ("a-0", "a-1", "<b>")))
    assert "WARNING" not in caplog.text
    path = shutil.copytree(runs / "a-1", tmp_path / "elsewhere") / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"data_dir": "other"}))
    command("compare", runs / "a-0", "elsewhere")
    assert "The validation sets differ" in caplog.text
