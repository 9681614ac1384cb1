"""Which labels are doubted, and which pictures are chosen, on made-up features."""

import numpy as np
import pytest

from resnet.config.model import ModelSpec
from resnet.evaluation import disagreements
from resnet.evaluation.cache.labels import SparseLabels
from resnet.review import choosing
from resnet.review.neighbours import Neighbours
from resnet.review.suspects import doubted_classes, doubted_labels, left_out_spec
from resnet.training import solving
from resnet.training.solving import LeftOut, left_out_logits, ridge


def left_out(features, labels, activation="sigmoid", units=None):
    spec = ModelSpec(class_num=labels.shape[1], head="kernel", prototypes=256, activation=activation)
    return left_out_logits(features[:, None].astype(np.float32), SparseLabels.from_dense(labels), spec, 0.7, units)


def neighbours(features, labels, units=None):
    units = np.arange(len(labels)) if units is None else units
    return Neighbours(features[:, None].astype(np.float32), SparseLabels.from_dense(labels), 0.7, units)


@pytest.fixture
def in_parts(monkeypatch):
    """There are more pictures than features, several spans of them, and several blocks of classes."""
    monkeypatch.setattr(ridge, "ROWS_AT_A_TIME", 250)
    monkeypatch.setattr(solving, "CLASSES_AT_A_TIME", 7)
    monkeypatch.setattr(disagreements, "_MOST_WAITING", 50)


def test_planted_labels_of_both_kinds_come_first(in_parts):
    random = np.random.default_rng(0)
    true = (random.random((600, 20)) < 0.1).astype(np.float32)
    features, given = true @ random.normal(size=(20, 64)) + random.normal(0, 1.2, (600, 64)), true.copy()
    false, missing = (random.choice(np.flatnonzero(true == value), 32, replace=False) for value in (0, 1))
    given.flat[false], given.flat[missing], given.flat[[false[0], missing[0]]] = 1, 0, -1
    decided = [divmod(int(cell), 20) for cell in (false[1], missing[1])]
    found = doubted_labels(left_out(features, given), neighbours(features, given), 500, decided)
    cells = [20 * each.picture + each.class_index for each in found]
    assert min(np.isin(planted[2:], cells[:60]).sum() for planted in (false, missing)) >= 26
    assert not {*false[:2], *missing[:2]} & set(cells)
    assert all(each.is_labelled == given.flat[cell] for each, cell in zip(found, cells, strict=True))
    assert all((each.score < 0.5) == each.is_labelled for each in found[:40])


def test_a_wrong_single_label_is_one_row_with_the_right_class(in_parts):
    random = np.random.default_rng(0)
    true = np.arange(600) % 20
    features, given = random.normal(size=(20, 64))[true] + random.normal(0, 1, (600, 64)), true.copy()
    wrong = random.choice(600, 11, replace=False)
    given[wrong] = (true[wrong] + 9) % 20
    labels, decided = np.eye(20, dtype=np.float32)[given], [(wrong[0], given[wrong[0]])]
    found = doubted_classes(left_out(features, labels, "softmax"), SparseLabels.from_dense(labels), 10, decided)
    expected = {(each, given[each], true[each]) for each in wrong[1:]}
    assert {(each.picture, each.class_index, each.instead) for each in found} == expected
    assert max(each.score for each in found) < 0.1


def test_the_only_picture_of_a_class_is_not_the_first_suspect():
    labels, logits = np.zeros((100, 2), np.float32), np.full((100, 2), -5.0)
    labels[0, 0], labels[:30, 1], logits[2:30, 1], logits[:2, 1] = 1, 1, 5, -4
    block = LeftOut(np.arange(100), np.arange(2), logits, labels)
    found = doubted_labels(
        [block], neighbours(np.tile(logits, 8) + np.random.default_rng(0).normal(size=(100, 16)), labels), 9
    )
    assert [each.class_index for each in found] == [1, 1, 0]


def test_neighbours_vote_without_the_own_group_and_without_unknown_labels():
    random = np.random.default_rng(0)
    features = random.normal(size=(2, 16))[np.arange(100) // 50] + random.normal(0, 0.1, (100, 16))
    labels = np.zeros((100, 3), np.float32)
    labels[:40, 0], labels[:10, 1], labels[10:, 1], labels[1:, 2] = 1, 1, -1, -1
    asked = np.zeros(3, int), np.arange(3)
    alone = neighbours(features, labels).vote(*asked)
    assert (alone[0] > 0, alone[1] > 4, alone[2]) == (True, True, 0)
    assert neighbours(features, labels, np.arange(100).clip(39)).vote(*asked)[0] < -4


@pytest.mark.parametrize("most", [6144, 150])
def test_chosen_pictures_are_doubted_and_unlike_each_other_and_the_labelled(monkeypatch, most):
    monkeypatch.setattr(choosing, "_MOST_CANDIDATES", most)
    random = np.random.default_rng(0)
    kinds, centres = np.arange(200) % 10, random.normal(size=(10, 64))
    pool = (centres[kinds] + random.normal(0, 0.1, (200, 64)))[:, None].astype(np.float32)
    chosen = choosing.choose(pool[kinds < 3] + 0.01, pool, np.where(kinds == 9, 0.001, 1), 6)
    assert sorted(kinds[chosen]) == [3, 4, 5, 6, 7, 8]
    assert sorted(choosing.choose(pool[:0], pool[:2], np.zeros(2), 5)) == [0, 1]


def test_only_a_large_set_gets_fewer_features():
    small, large = (left_out_spec(ModelSpec(class_num=10), count, False).prototypes for count in (8192, 8193))
    assert (small, large) == (65_536, 4096)
