"""Thresholds and ranking where scores round to 0 or 1."""

import json
import logging

import numpy as np
import pytest
from scipy.special import softmax

from resnet import UserError
from resnet.comm.world import World
from resnet.config.model import ModelSpec
from resnet.evaluation import Scorer
from resnet.evaluation.activation import probabilities, to_probability
from resnet.files import MAX_JSON_BYTES
from resnet.inference.results import class_rows
from resnet.inference.scoring import saved_settings
from resnet.inference.selection import Selector, thresholds_as_json
from resnet.model.pretrained import Pretrained


@pytest.fixture(autouse=True)
def _all_logs(monkeypatch):
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)


def model_of(activation="sigmoid", classes=2):
    return Pretrained(ModelSpec(class_num=classes, activation=activation), {}, "test", 1)


def chosen(logits, model, top_k=None, threshold=None, thresholds=None):
    selector = Selector(model, top_k, threshold, thresholds)
    return [[label.index for label in labels] for labels in selector.labels(np.float32(logits))]


@pytest.mark.parametrize(("top_k", "threshold"), [(1, None), (7, None), (99, None), (7, 0.8), (None, 0.8), (3, 1.0)])
def test_the_best_classes_are_those_of_a_stable_sort(top_k, threshold):
    logits = np.random.default_rng(0).integers(-30, 4, (9, 40))
    ranked = [sorted(range(40), key=lambda index, row=row: -row[index]) for row in logits]
    passes = to_probability(logits) >= (threshold or 0)
    expected = [[index for index in order if own[index]][:top_k] for order, own in zip(ranked, passes, strict=True)]
    assert chosen(logits, model_of(classes=40), top_k, threshold) == expected


def saved(path, *classes):
    header = {"format": "resnet-horovod-thresholds", "version": 1, "activation": "sigmoid", "step": 1}
    path.write_text(json.dumps(header | {"classes": [{"name": str(i), **each} for i, each in enumerate(classes)]}))
    return path


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("lowest", [96, -2, -900, 5000])
def test_tuned_thresholds_separate_what_the_logits_do(tmp_path, caplog, activation, lowest):
    logits = np.float32([[lowest + step, 0] for step in range(5)])
    scorer, model = Scorer(2, activation), model_of(activation)
    scorer.add(logits, [[0, 1], [0, 1], [0, 1], [1, 1], [1, 1]])
    scores = scorer.finish(World())
    assert (scores.summary["mAP"], scores.threshold_logits[0]) == (1, lowest + 2.5)
    (tmp_path / "thresholds.json").write_text(
        thresholds_as_json(to_probability(scores.threshold_logits), model, scores.threshold_logits)
    )
    assert [sorted(row) for row in chosen(logits, model, thresholds=tmp_path)] == [[1], [1], [1], [0, 1], [0, 1]]
    assert not caplog.text
    row = class_rows(scores, "ab", scores.threshold_logits, np.ones(2))[0]
    assert row.shown("")[-1] == ("0.622" if lowest == -2 else f"logit {lowest + 2.5:.4g}")


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_the_top_classes_are_those_of_the_highest_logits(activation):
    model = model_of(activation, 4)
    assert chosen([[96, 100, 98, 100], [-990, 0, -980, -970]], model, top_k=3) == [[1, 3, 2], [1, 3, 2]]


@pytest.mark.parametrize("classes", [1, 2, 7])
def test_softmax_scores_are_scipys(classes):
    logits = np.random.default_rng(0).normal(0, 8, (50, classes)).round().astype(np.float32)
    np.testing.assert_allclose(probabilities(logits, "softmax"), softmax(logits.astype(float), axis=1), rtol=1e-5)


def test_a_score_that_was_printed_passes_as_a_threshold():
    logits = np.random.default_rng(0).normal(0, 4, (40, 1)).astype(np.float32)
    for logit, [score] in zip(logits, probabilities(logits, "sigmoid"), strict=True):
        assert chosen([[logit[0], logit[0] - 1e-4]], model_of(), threshold=score) == [[0]]
    assert chosen([[0, -900]], model_of(), threshold=0) == [[0, 1]]


def test_old_and_edited_files_go_by_their_thresholds(tmp_path, caplog):
    logits, path = [[2, 30], [2.3, 96]], tmp_path / "thresholds.json"
    saved(path, {"threshold": 0.9}, {"threshold": 1.0})
    assert chosen(logits, model_of(), thresholds=path) == [[], [1, 0]]
    assert "'1' is 1 and has no logit" in caplog.text
    saved(path, {"threshold": 0.9, "logit": -3}, {"threshold": 1.0, "logit": 97})
    assert chosen(logits, model_of(), thresholds=path) == [[], [0]]
    assert "'0' differs from its logit" in caplog.text


@pytest.mark.parametrize("logit", ["high", [1, 2], {}, 10**400])
def test_a_logit_must_be_a_number(tmp_path, logit):
    with pytest.raises(UserError, match="not a file of thresholds"):
        chosen([], model_of(), thresholds=saved(tmp_path / "t", *[{"threshold": 0.5, "logit": logit}] * 2))


def test_huge_and_deep_files_are_refused(tmp_path, caplog):
    path = tmp_path / "settings.json"
    path.write_text("[" * 100_000)
    with pytest.raises(UserError, match="not a file of thresholds"):
        chosen([], model_of(), thresholds=path)
    assert saved_settings(str(tmp_path)) == {} and "nested too deeply" in caplog.text
    with path.open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(UserError, match="it is over 16 MiB"):
        chosen([], model_of(), thresholds=path)
