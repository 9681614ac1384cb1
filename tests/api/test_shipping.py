"""From a DataFrame to a model that is evaluated, reported and exported."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from sklearn import metrics

import resnet
from resnet.cli.main import dispatch
from resnet.export import checking
from resnet.fitting.unfamiliar import statistics_of
from tests.support import shared_data
from tests.weights import from_the_hub

pytestmark = pytest.mark.slow


def columns(model, question):
    return [index for index, name in enumerate(model.class_names) if name.startswith(f"{question}=")]


def strangers():
    colours = np.random.default_rng(1).integers(0, 256, (30, 3, 3, 3), np.uint8)
    blanks = [np.full((32, 32, 3), level, np.uint8) for level in (0, 128, 255)]
    return blanks + [np.asarray(Image.fromarray(each).resize((32, 32))) for each in colours]


@pytest.fixture
def copy(fitted, tmp_path):
    return Path(shutil.copytree(fitted.model_dir, tmp_path / "run"))


def test_a_tables_metrics_are_those_of_its_scores(fitted, leaves):
    test = leaves[1]
    found, scores = fitted.evaluate(test), fitted.scores(test)
    for question in ("grade", "crop"):
        np.testing.assert_allclose(scores[:, columns(fitted, question)].sum(axis=1), 1, atol=1e-5)
    guessed, grade = scores[:, columns(fitted, "grade")].argmax(axis=1), found["questions"]["grade"]
    assert grade["quadratic_kappa"] == pytest.approx(
        metrics.cohen_kappa_score(test.grade, guessed, weights="quadratic")
    )
    assert grade["quadratic_kappa"] > 0.8 and "quadratic_kappa" not in found["questions"]["crop"]
    spotted = metrics.average_precision_score(test.spotted, scores[:, fitted.class_names.index("spotted")])
    assert found.classes.loc["spotted", "AP"] == pytest.approx(spotted) and found["images"] == len(test)
    assert found["mAP"] == pytest.approx(found.classes.AP.mean())


def test_a_table_may_lack_questions_or_some_of_their_answers(fitted, leaves):
    model, test, root = resnet.load_model(fitted.model_dir), leaves[1], leaves[2]["images"]
    whole = model.evaluate(test, images=root)["questions"]
    for name in ("grade", "crop"):
        alone = model.evaluate(test[["image", name]], images=root)
        assert alone["questions"] == {name: whole[name]}
    low = model.evaluate(test[test.grade < 2], images=root)["questions"]["grade"]["confusion_matrix"]
    assert low == whole["grade"]["confusion_matrix"][:2] + [[0] * 5] * 3
    answers = [each.answers["grade"] for each in model.predict(test, images=root, threshold=1)]
    assert np.mean(answers == test.grade.astype(str)) == pytest.approx(whole["grade"]["accuracy"])


def test_a_picture_without_an_answer_is_left_out_of_that_question(fitted, leaves):
    found = fitted.evaluate(leaves[1][["image", "grade", "spotted"]], tag_column=["grade", "spotted"])
    scores = np.delete(fitted.scores(leaves[1]), columns(fitted, "crop"), axis=1)
    hits = (found.classes.recall.fillna(0) * found.classes.positives).sum()
    assert found["micro_precision"] == pytest.approx(hits / (scores >= 0.5).sum())


def test_tables_come_in_many_forms(fitted, leaves, tmp_path):
    rows, root = leaves[1][:5], leaves[2]["images"]
    expected = fitted.scores([root / name for name in rows.image])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    for table in (rows, rows.set_index("image"), rows.to_dict("list"), tmp_path / "rows.csv"):
        np.testing.assert_allclose(fitted.scores(table), expected, atol=1e-6)
    np.testing.assert_allclose(resnet.load_model(fitted.model_dir).scores(rows, images=root), expected, atol=1e-6)
    with pytest.raises(resnet.UserError, match="name it as image_column="):
        fitted.scores(rows.assign(mask=rows.image))


def test_thresholds_may_be_a_mapping_of_names(fitted, leaves):
    [labels] = fitted.predict(leaves[1][:1], threshold=1, thresholds={"spotted": 0, "grade=2": 0.0})
    assert {label.name for label in labels} == {"spotted", "grade=2"}
    assert fitted.evaluate(leaves[1], thresholds={"spotted": 0}).classes.recall["spotted"] == 1
    with pytest.raises(resnet.UserError, match="did you mean spotted"):
        fitted.predict(leaves[1], thresholds={"spoted": 0.5})


def test_errors_name_keywords_and_another_table_replaces_no_run(fitted, leaves, tmp_path):
    table, _, flags = leaves
    with pytest.raises(resnet.UserError, match="did you mean budget"):
        resnet.fit(table, tmp_path / "a", budgt="3m")
    with pytest.raises(resnet.UserError, match="give it to Model.evaluate"):
        resnet.fit(table, tmp_path / "a", min_recall=0.9)
    with pytest.raises(resnet.UserError, match="did you mean top_k"):
        fitted.predict(table, topk=1)
    with pytest.raises(resnet.UserError, match=r"as in ordinal=crop=LOW:MIDDLE:HIGH; they are 'bean', 'rice'"):
        resnet.fit(table[:60], tmp_path / "b", ordinal="crop", **flags)
    with pytest.raises(resnet.UserError, match="began with other input; use another model_dir="):
        resnet.fit(table[:60], fitted.model_dir, ordinal="grade", **flags)
    assert resnet.fit(table, fitted.model_dir, ordinal="grade", **flags).class_names == fitted.class_names


def test_gradient_steps_and_a_lone_question_learn_grades_too(leaves, tmp_path):
    table, test, flags = leaves
    words = table.assign(grade=table.grade.map(dict(enumerate("edcba"))))[["image", "grade"]]
    lone = resnet.fit(words, tmp_path / "a", **flags | {"tag_column": "grade", "ordinal": {"grade": list("edcba")}})
    stepped = resnet.fit(table, tmp_path / "b", ordinal="grade", max_iter=300, lr=0.1, **flags)
    assert lone.evaluate()["questions"]["grade"]["answers"] == list("edcba")
    assert all(each.evaluate()["questions"]["grade"]["quadratic_kappa"] > 0.7 for each in (lone, stepped))
    np.testing.assert_allclose(stepped.scores(test)[:, columns(stepped, "grade")].sum(axis=1), 1, atol=1e-5)


def test_strangers_are_flagged_in_every_format(fitted, leaves, tmp_path, capfd):
    assert np.mean([each.unfamiliar for each in fitted.predict(leaves[1])]) <= 0.03
    Image.new("RGB", (40, 40), "magenta").save(tmp_path / "odd.png")
    flags = [f"--model_dir={fitted.model_dir}", str(tmp_path / "odd.png"), str(leaves[2]["images"] / "600.png")]
    for ending in ("jsonl", "csv", "txt"):
        dispatch(["predict", f"--output={tmp_path}/out.{ending}", "--top_k=1", *flags])
    lines = {ending: (tmp_path / f"out.{ending}").read_text().splitlines() for ending in ("jsonl", "csv", "txt")}
    assert [json.loads(line)["unfamiliar"] for line in lines["jsonl"]] == [True, False]
    assert [row["unfamiliar"] for row in csv.DictReader(lines["csv"])] == ["true", "false"]
    assert ["[unfamiliar: " in line for line in lines["txt"]] == [True, False]


def test_a_model_of_aerial_views_flags_photographs_and_blanks(tmp_path):
    from_the_hub(weights := "hf:facebook/dinov2-small")
    root, photos = shared_data("ucmerced-multilabel"), resnet.list_images(shared_data("voc-coco-fullsize"))[:40]
    flags = {"dictionary": root / "dictionary.txt", "pretrain_ckpt": weights, "image_size": 98, "eval_flips": "none"}
    flags |= {"max_train_records": 300, "max_val_records": 30, "freeze_stages": "all", "budget": "10h"}
    model = resnet.fit(root / "train.txt", tmp_path, **flags)
    own = [root / line.split()[0] for line in (root / "val.txt").read_text().splitlines()[::3]]
    shares = [np.mean([each.unfamiliar for each in model.predict(some)]) for some in (own, photos, strangers()[:3])]
    assert shares[0] <= 0.03 and shares[1] >= 0.95 and shares[2] == 1


def test_statistics_serve_only_their_own_weights_and_view(fitted, copy, caplog):
    assert resnet.load_model(fitted.model_dir, view="pad").predict(strangers()[0])[0].unfamiliar is None
    (copy / "unfamiliar.npz").write_bytes(b"PK damaged")
    assert not resnet.load_model(copy).flags_unfamiliar


def test_the_statistics_hold_no_single_picture():
    random = np.random.default_rng(0)
    features = (3 + random.normal(size=(100, 20)) @ random.normal(size=(20, 400))).astype(np.float32)
    features += random.normal(size=features.shape)
    statistics = statistics_of(np.repeat(features, 3, axis=0), np.arange(300))
    assert sum(value.size for value in statistics.values()) < 0.15 * features.size
    vectors = features * statistics["unfamiliar/scale/gamma"]
    centred = vectors / np.linalg.norm(vectors, axis=1, keepdims=True) + statistics["unfamiliar/centre/bias"]
    assert (
        np.abs(centred @ statistics["unfamiliar/directions/kernel"]).max(1) < 0.9 * np.linalg.norm(centred, axis=1)
    ).all()
    assert statistics_of(np.repeat(features[:19], 9, axis=0), np.arange(171)) is None


def test_a_target_is_kept_by_later_evaluations_and_exports_give_its_decisions(fitted, leaves, copy, tmp_path, caplog):
    model, test, root = resnet.load_model(copy), leaves[1], leaves[2]["images"]
    usual, tuned = model.evaluate().thresholds, model.evaluate(min_recall={"spotted": 0.9, "grade=2": 0.99}).thresholds
    assert {name for name in usual if usual[name] != tuned[name]} == {"spotted", "grade=2"}
    assert model.evaluate().thresholds == tuned
    classes = json.loads((copy / "evaluation/thresholds.json").read_text())["classes"]
    assert {each["name"]: each["meets_target"] for each in classes if "meets_target" in each} == {
        "spotted": True,
        "grade=2": False,
    }
    assert model.evaluate(thresholds=tuned, output=tmp_path / "with").classes.recall["spotted"] > 0.92

    pictures = [np.asarray(Image.open(root / name)) for name in test.image[:30]] + strangers()[:3]
    expected = model.predict(pictures, thresholds=tuned)
    session = onnxruntime.InferenceSession(model.export(tmp_path / "m.onnx"))
    names = [each.name for each in session.get_outputs()]
    saved = tf.saved_model.load(str(model.export(tmp_path / "saved")))
    phone = Interpreter(model_path=str(model.export(tmp_path / "m.tflite"))).get_signature_runner()
    for picture, labels, scores in zip(pictures, expected, model.scores(pictures), strict=True):
        onnx = dict(zip(names, session.run(names, {"images": picture[None]}), strict=True))
        for outputs in (onnx, saved([tf.io.encode_png(picture)]), phone(images=picture[None])):
            np.testing.assert_allclose(outputs["scores"][0], scores, atol=1e-3)
            assert set(np.flatnonzero(outputs["decisions"][0])) == {label.index for label in labels}
            assert bool(outputs["unfamiliar"][0]) == labels.unfamiliar
            assert float(outputs["unfamiliar_score"][0]) == pytest.approx(labels.unfamiliar_score, rel=0.01)
    assert zipfile.ZipFile(tmp_path / "m.tflite").read("labels.txt").decode().split() == list(model.class_names)
    assert model.evaluate(min_recall=0).thresholds == usual


def test_an_export_that_scores_otherwise_is_not_written(fitted, tmp_path, monkeypatch):
    run = checking._RUNNERS["onnx"]
    monkeypatch.setitem(checking._RUNNERS, "onnx", lambda *given: run(*given) + 0.03)
    with pytest.raises(resnet.UserError, match="differ from `predict`'s by 0.03.* on validation pictures"):
        fitted.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_paper_gets_figures_tables_and_true_methods(fitted, copy, tmp_path):
    paper, found = tmp_path / "paper", json.loads((copy / "evaluation/metrics.json").read_text())
    dispatch(["report", f"--model_dir={copy}", f"--figures={paper}", "--mistakes=0"])
    for name in ("reliability", "confusion_matrix_of_grade", "precision_recall_1"):
        assert (paper / f"{name}.pdf").read_bytes().startswith(b"%PDF") and "<image" not in (
            paper / f"{name}.svg"
        ).read_text()
    assert r"mAP, 95\% interval from" in (paper / "metrics.tex").read_text()
    rows = list(csv.DictReader((paper / "classes.csv").open()))
    assert all(float(row["recall_low"]) <= float(row["recall"]) <= float(row["recall_high"]) for row in rows)
    methods = (paper / "methods.md").read_text()
    said = [f"trained on {500 - found['images']} images", f"{found['mAP']:.3f}", "ridge regression", "(Cohen, 1968)"]
    assert all(words in methods for words in said) and "steps" not in methods and str(tmp_path.parent) not in methods
    assert "one of 5 answers to `grade`" in methods and "jackknife over images" in methods
    resnet.load_model(copy).evaluate(min_recall={"grade=2": 0.99})
    dispatch(["report", f"--model_dir={copy}", f"--figures={paper}", "--mistakes=0", f"--thresholds={copy}/evaluation"])
    said = ["tuned on this same set for a recall of at least `grade=2:0.99`", "could not be assured"]
    assert all(words in (paper / "methods.md").read_text() for words in said)
    dispatch(["report", f"--model_dir={copy}", f"--figures={tmp_path}/train", "--mistakes=0", "--split=train"])
    assert f"Another {found['images']} were used for validation" in (tmp_path / "train/methods.md").read_text()
    assert "Threshold" in (paper / "classes.tex").read_text()
    assert "Quadratic kappa" in (copy / "report.html").read_text()
    (paper / "methods.md").write_text("My own words")
    with pytest.raises(resnet.UserError, match="has changed"):
        dispatch(["report", f"--model_dir={copy}", f"--figures={paper}", "--mistakes=0"])


def test_compare_pairs_two_runs_of_the_same_pictures(fitted, leaves, tmp_path):
    other = resnet.fit(leaves[0], tmp_path / "other", **leaves[2] | {"image_size": 16})
    dispatch(["compare", fitted.model_dir, other.model_dir, f"--output={tmp_path}/c.html"])
    gain = other.evaluate()["mAP"] - fitted.evaluate()["mAP"]
    assert f"{gain:+.4f}, with a paired 95% interval of" in (tmp_path / "c.html").read_text()


def test_the_example_notebook_runs(tmp_path):
    from_the_hub("hf:facebook/dinov2-small")
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/leaves.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "Features:" in shown and "(unfamiliar: " in shown and (tmp_path / "leaves.tflite").is_file()
