import csv
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as reference

from resnet import load_model
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.activation import to_probability
from resnet.inference.selection import read_thresholds, thresholds_as_json
from resnet.model.pretrained import Pretrained, load_weights
from tests.learners import formula_weights
from tests.support import run_resnet
from tests.weights import write_bundle, write_checkpoint, write_records


def test_figures_and_thresholds_agree_with_predict(command, model, model_dir, shapes, val_set, tmp_path):
    paths, truth = val_set
    flags = f"--data_dir={shapes}", "--output=out", "--threshold_prior=0"
    metrics = json.loads(command("evaluate", f"--model_dir={model_dir}", *flags))
    written = json.loads((tmp_path / "out/metrics.json").read_text())
    assert written.keys() - metrics.keys() == {"top10_precision", "top10_recall", "top10_f1"}  # there are eight classes
    assert metrics.items() <= written.items()
    assert (metrics["images"], metrics["unreadable"], metrics["step"]) == (21, 0, 7)
    scores = model.scores(paths)
    assert metrics["mAP"] == pytest.approx(reference.average_precision_score(truth, scores))
    assert metrics["roc_auc"] == pytest.approx(reference.roc_auc_score(truth, scores))
    assert metrics["mAP_low"] < metrics["mAP"] < metrics["mAP_high"]
    with (tmp_path / "out/scores.csv").open() as file:
        rows = {row["image"]: [float(row[name]) for name in model.class_names] for row in csv.DictReader(file)}
    np.testing.assert_allclose([rows[f"val/{path.name}"] for path in paths], scores, atol=1e-5)
    assert metrics["micro_f1"] == pytest.approx(reference.f1_score(truth, scores >= 0.5, average="micro"))

    with (tmp_path / "out/classes.csv").open() as file:
        table = list(csv.DictReader(file))
    assert tuple(row["name"] for row in table) == model.class_names
    assert [float(row["AP"]) for row in table] == pytest.approx(
        reference.average_precision_score(truth, scores, average=None)
    )
    tuned = command("predict", f"--model_dir={model_dir}", "--thresholds=out/thresholds.json", "--format=jsonl", *paths)
    chosen = np.zeros_like(truth)
    for row, line in zip(chosen, tuned.splitlines(), strict=True):
        row[[one["index"] for one in json.loads(line)["predictions"]]] = True
    assert [float(row["best_f1"]) for row in table] == pytest.approx(reference.f1_score(truth, chosen, average=None))


def test_thresholds_of_a_sure_model_work_in_predict_and_python(command, model, lively_weights, shapes, val_set):
    paths, truth = val_set
    weights = lively_weights(model.spec)
    weights["logits/dense/bias"] += 98
    sure = write_checkpoint(Path("sure"), model.spec, weights)
    command("evaluate", f"--model_dir={sure}", f"--data_dir={shapes}", "--output=out", "--threshold_prior=0")
    printed = command("predict", f"--model_dir={sure}", "--thresholds=out", "--format=jsonl", *paths).splitlines()
    chosen = [[one["index"] for one in json.loads(line)["predictions"]] for line in printed]
    assert chosen == [[label.index for label in row] for row in load_model(sure).predict(paths, thresholds="out")]
    accepted = np.array([[index in row for index in range(8)] for row in chosen])
    with Path("out/classes.csv").open() as file:
        best = [float(row["best_f1"]) for row in csv.DictReader(file)]
    assert not accepted.all() and best == pytest.approx(reference.f1_score(truth, accepted, average=None))


@pytest.mark.slow
def test_any_number_of_ranks_gives_the_same_figures(command, model_dir, shapes, tmp_path):
    run = shutil.copytree(model_dir, tmp_path / "run")
    (run / "settings.json").write_text(json.dumps({"data_dir": str(shapes)}))
    alone = json.loads(command("evaluate", f"--model_dir={run}", "--batch_size=1"))
    done = run_resnet("evaluate", f"--model_dir={run}", "--batch_size=1", "--output=two", ranks=2, cwd=tmp_path)
    assert json.loads(done.stdout) == alone
    for name in ("classes.csv", "scores.csv", "suspects.csv"):
        one, two = (np.loadtxt(top / name, str, delimiter=",") for top in (run / "evaluation", tmp_path / "two"))
        assert (one.astype("U5") == two.astype("U5")).mean() > 0.99  # the last digits differ with the threads


@pytest.mark.slow
def test_a_rank_may_have_only_a_bad_record(model_dir, photos, tmp_path):
    write_records(tmp_path / "val", [(photos[0].read_bytes(), np.eye(8)[2]), (b"no image", np.eye(8)[2])])
    flags = [f"--model_dir={model_dir}", "--data_dir=.", "--output=out"]
    done = run_resnet("evaluate", *flags, ranks=2, cwd=tmp_path, status=2)
    assert {"images": 1, "unreadable": 1, "mAP": 1}.items() <= json.loads(done.stdout).items()
    assert done.stderr.count("is left out") == 1


def test_the_originals_fine_tuned_model_gets_accuracy(command, photos, tmp_path):
    weights = formula_weights(ModelSpec(depth=50, width=2, class_num=7))
    weights["logits/dense/bias"] = np.arange(7, dtype=np.float32) * 100
    write_bundle(tmp_path / "model.ckpt", weights)
    write_records(tmp_path / "data", [(photos[0].read_bytes(), label) for label in (6, 5, 2, 1)])
    metrics = json.loads(command("evaluate", "--model_dir=model.ckpt", "--data_dir=data", "--image_size=32"))
    assert (metrics["top1"], metrics["top5"]) == (0.25, 0.75)
    assert (tmp_path / "evaluation/thresholds.json").is_file()


def test_records_of_other_classes_are_refused(command, model_dir, photos, shapes, tmp_path):
    write_records(tmp_path / "nine", [(photos[0].read_bytes(), np.ones(9))])
    with pytest.raises(UserError, match="the model has 8 classes, but nine has 9 classes"):
        command("evaluate", f"--model_dir={model_dir}", "--data_dir=nine")
    loaded = load_weights(model_dir)
    reordered = dataclasses.replace(loaded.spec, class_names=loaded.spec.class_names[::-1])
    write_checkpoint(tmp_path / "reordered", reordered, loaded.weights)
    with pytest.raises(UserError, match="class 0 is 'yellow cross' in the model but 'red disc'"):
        command("evaluate", "--model_dir=reordered", f"--data_dir={shapes}")
    with pytest.raises(UserError, match="give --data_dir"):
        command("evaluate", "--model_dir=reordered")


def test_thresholds_must_be_the_models_own(tmp_path):
    def described(*names, **fields):
        return Pretrained(ModelSpec(class_num=len(names), class_names=names, **fields), {}, "", 3)

    path = tmp_path / "thresholds.json"
    path.write_text(thresholds_as_json(np.array([0.25, np.nan]), described("a", "b")))
    assert to_probability(read_thresholds(path, described("a", "b"))) == pytest.approx([0.25, 0.5])
    assert to_probability(read_thresholds(tmp_path, described("a", "b"), 0.9)) == pytest.approx([0.25, 0.9])
    for other in (described("b", "a"), described("a"), described("a", "b", activation="softmax")):
        with pytest.raises(UserError, match="for this model"):
            read_thresholds(path, other)
    path.write_text(path.read_text().replace("0.25", "25"))
    with pytest.raises(UserError, match="from 0 to 1"):
        read_thresholds(path, described("a", "b"))
