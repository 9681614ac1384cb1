import base64
import dataclasses
import io
import json
import os
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score

from resnet.checkpoints.history import History, read_history
from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation import Scorer
from resnet.evaluation.disagreements import Confusion
from resnet.inference.results import class_rows
from resnet.model.pretrained import Pretrained
from resnet.report.findings import Findings, MistakeFinder
from resnet.report.page import Scored, render
from tests.support import run, run_resnet


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attrs)["alt"]] = base64.b64decode(dict(attrs)["src"].partition(";base64,")[2])

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def run_dir(model_dir, shapes, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "run")
    lines = [{"step": step, "loss": 1 / step, "lr": 0.1, "images_per_second": 50} for step in range(1, 8)]
    lines[4]["resumed_from"], lines[5]["loss"] = 4, None
    lines.append({"step": 7, "val/mAP": 0.625, "val/loss": 0.2})
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 8, "lo')
    (folder / "settings.json").write_text(json.dumps({"data_dir": str(shapes)}))
    return folder


def test_the_page_has_curves_classes_and_the_worst_mistakes(command, run_dir, model, val_set):
    assert command("report", f"--model_dir={run_dir}", "--mistakes=1") == f"{run_dir / 'report.html'}\n"
    page = Page((run_dir / "report.html").read_text())
    assert not page.tags & {"script", "link", "iframe"}
    for title in ("Loss", "Validation", "Learning rate", "Images per second"):
        assert b'id="restart-4"' in page.images.pop(f"Chart: {title}")

    paths, truth = val_set
    scores = model.scores(paths)
    for name, value in zip(model.class_names, average_precision_score(truth, scores, average=None), strict=True):
        assert page.texts[page.texts.index(name) + 2].startswith(f"{value:.3f} (")
    worst = [np.where(truth, 0, scores).max(axis=1).argmax(), np.where(truth, scores, 1).min(axis=1).argmin()]
    assert {"Chart: Classes 7 to 8, by their positives", f"Heat map: val/{paths[worst[0]].name}"} <= page.images.keys()
    start, stop = page.texts.index("Most confident mistakes"), page.texts.index("Each class's mistakes")
    assert [text for text in page.texts[start:stop] if text.endswith(".jpg")] == [f"val/{paths[r].name}" for r in worst]
    missed, false = (truth & (scores < 0.5)).astype(int), (~truth & (scores >= 0.5)).astype(int)
    first = page.texts.index("Of its positives") + 1
    one, other = map(model.class_names.index, page.texts[first : first + 2])
    assert int(page.texts[first + 2]) == (missed.T @ false)[one, other] == (missed.T @ false).max()
    for row in worst:
        shown = np.asarray(Image.open(io.BytesIO(page.images[f"val/{paths[row].name}"])), int)
        assert np.abs(shown - np.asarray(Image.open(paths[row]))).mean() < 6


@pytest.mark.slow
def test_two_ranks_write_the_same_page(command, run_dir, tmp_path):
    common = ("report", f"--model_dir={run_dir}", "--batch_size=1")
    command(*common, "--output=one.html")
    run_resnet(*common, "--output=two.html", ranks=2, cwd=tmp_path)
    assert Page((tmp_path / "two.html").read_text()).texts == Page((tmp_path / "one.html").read_text()).texts


@pytest.mark.parametrize("missing", ["records", "checkpoint"])
def test_a_run_that_cannot_be_scored_still_has_its_curves(missing, command, run_dir):
    if missing == "records":
        (run_dir / "settings.json").write_text('{"data_dir": "moved"}')
    else:
        next(run_dir.glob("step-*")).unlink()
    command("report", f"--model_dir={run_dir}")
    page = Page((run_dir / "report.html").read_text())
    assert (len(page.images), "0.625" in page.texts) == (4, True)
    assert any("left out" in text and missing in text for text in page.texts)


def test_a_folder_that_is_no_run_is_refused(command, tmp_path):
    with pytest.raises(UserError, match=r"no metrics\.jsonl"):
        command("report", f"--model_dir={tmp_path}")


def test_a_step_that_was_made_again_is_drawn_once(tmp_path):
    lines = ['{"step": 2, "loss": 9}', '{"step": 1, "loss": 3}', "[]", '{"step": 2, "loss": 1}']
    (tmp_path / "m").write_text("\n".join(lines))
    assert read_history(tmp_path / "m").series("loss") == ([1, 2], [3, 1])


def test_ignored_and_unsure_labels_are_no_mistakes():
    finder = MistakeFinder("sigmoid", 0.7, 5)
    logits, labels = (
        np.float32([[9, 8, 1], [-9, -8, -1], [5, -5, 3]]),
        np.float32([[-1, 0.5, 0], [-1, 0.5, 1], [1, 0, 0]]),
    )
    finder.add(logits, labels, np.array([10, 11, 12]))
    found = {kind: [(one.record, one.index) for one in worst] for kind, worst in finder.finish(World()).items()}
    assert found == {"false": [(12, 2), (10, 2)], "missed": [(11, 2)]}


def test_a_long_run_of_many_classes_stays_small_and_its_text_stays_text():
    markup = '"><script>&'
    labels, logits = np.eye(300, dtype=np.float32)[:-1], np.random.default_rng(0).standard_normal((299, 300), "f")
    scorer, finder = Scorer(300, "sigmoid"), MistakeFinder("sigmoid", 0.7, 1)
    scorer.add(logits, labels)
    finder.add(logits, labels, np.arange(299))
    mistakes = {"false": [dataclasses.replace(finder.finish(World())["false"][0], place=markup, jpeg=b"x")]}
    model = Pretrained(ModelSpec(class_num=300, class_names=(markup,) * 300), {}, "")
    history = History([{"step": step, "loss": step % 7} for step in range(100_000)], [])
    scores, curve = scorer.finish(World()), (np.ones(2), np.ones(2))
    rows = class_rows(scores, model.spec.class_names, scores.threshold_logits, np.ones(300))
    found = Findings(rows, mistakes, {0: curve}, [Confusion(0, 1, 1)], {0: mistakes["false"]}, mistakes["false"])
    html = render(markup, history, {markup: markup}, Scored(model, markup, scores.summary, 0, markup, found), "")
    page = Page(html)
    assert "script" not in page.tags
    assert set(page.images) == {
        "Chart: Loss",
        "Chart: All classes",
        "Chart: Classes 1 to 1, by their positives",
        markup,
    }
    assert "All 299 classes" in page.texts
    assert len(html) < 300_000


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_the_charts(command, run_dir, tmp_path):
    command("report", f"--model_dir={run_dir}", "--curves_only")
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    options = [*quiet.split(), "--disable-component-update", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    places = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    run(["chromium", *options, *places, "--window-size=1280,700", (run_dir / "report.html").as_uri()])
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"), int)
    is_curve = np.abs(pixels - [0x00, 0x72, 0xB2]).sum(axis=2) < 60
    assert all(quarter.sum() > 20 for quarter in np.array_split(is_curve, 4, axis=1))
