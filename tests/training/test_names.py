"""Class names as a prior, and as the only knowledge. The text tower is tiny and random."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

import resnet
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation.cache.labels import SparseLabels
from resnet.model.backend import Backend
from resnet.model.frozen import pooled
from resnet.model.network import Network
from resnet.model.pretrained import load_weights
from resnet.model.text import TextTower
from resnet.model.variables import initial_weights
from resnet.parts.heads.linear import CLASSIFIER
from resnet.training import solving
from resnet.training.solving import names
from resnet.training.solving.features import RandomFeatures
from tests.data_support import built, numbered_list
from tests.model.test_second_backbone import train
from tests.model.test_sources import save
from tests.support import run_resnet
from tests.weights import write_siglip

SPEC = ModelSpec(architecture="v1.5", depth=18, width=16, head="kernel", class_num=12, prototypes=1024)
SPEC = dataclasses.replace(SPEC, random_features=True)


def unit(rows):
    return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)


TEXTS = unit(np.random.default_rng(0).normal(size=(12, 64)))


def pictures(count, seed, classes=12):
    """The first half of the channels is an embedding that leans towards the text of the picture's class."""
    random = np.random.default_rng(seed)
    labels = np.eye(12, dtype=np.float32)[np.arange(count) % classes]
    embeddings = unit(2.5 * labels @ TEXTS + random.normal(size=(count, 64)))
    maps = np.concatenate([np.stack([embeddings] * 2, 1), random.normal(size=(count, 2, 64))], axis=-1)
    return maps[:, None, None].astype(np.float32), labels


NEW_MAPS, TRUTH = pictures(360, 1)


def solved(maps, labels, texts, spec=SPEC):
    head = solving.solve_head(pooled(maps), SparseLabels.from_dense(labels), spec, 0.7, texts=texts)
    return Network(spec, initial_weights(spec, 0) | head, Backend(head_only=True)).infer(NEW_MAPS)[1]


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_names_help_few_labels_and_score_a_class_without_pictures(activation):
    (maps, labels), spec = pictures(33, 0, classes=11), dataclasses.replace(SPEC, activation=activation)
    labels[::4, 0] = -1
    without, named = (
        average_precision_score(TRUTH, solved(maps, labels, t, spec), average=None) for t in (None, TEXTS)
    )
    assert named[:11].mean() > without[:11].mean() + 0.2
    assert named[11] > 0.6 > 0.1 > without[11]


def test_names_that_mislead_or_say_nothing_change_no_class_that_has_pictures():
    maps, labels = pictures(220, 0, classes=11)
    without = solved(maps, labels, None)
    np.testing.assert_array_equal(solved(maps, labels, 0 * TEXTS), without)
    misled = solved(maps, labels, np.r_[-TEXTS[:11], TEXTS[11:]])
    found, expected = (average_precision_score(TRUTH, each, average=None) for each in (misled, without))
    np.testing.assert_allclose(found[:11], expected[:11], atol=1e-3)
    assert found[11] > 0.6


def test_left_out_scores_have_the_prior_in_every_block(monkeypatch):
    maps, labels = pictures(36, 0)
    problem = pooled(maps), SparseLabels.from_dense(labels), SPEC, 0.7, np.arange(36)[::-1]
    assert solving.left_out_map(*problem, TEXTS) > solving.left_out_map(*problem) + 0.2
    monkeypatch.setattr(solving, "CLASSES_AT_A_TIME", 6)
    blocks = list(solving.left_out_logits(*problem, TEXTS))
    assert [average_precision_score(each.labels, each.logits) > 0.6 for each in blocks] == [True, True]


@pytest.mark.parametrize("channels", [300, 700])
def test_a_head_absorbs_the_prior_exactly_even_with_fewer_features_than_channels(channels):
    random = np.random.default_rng(0)
    vectors, weights = random.normal(size=(5, 2, channels)), random.normal(size=(64, 1))
    features, coefficients = RandomFeatures(channels, 512, intact=64), np.zeros((512, 2))
    features.add_linear(coefficients, np.array([1]), weights)
    expected = vectors.mean(axis=1)[:, :64] @ np.c_[0 * weights, weights]
    np.testing.assert_allclose(np.hstack([*features(vectors)]) @ coefficients, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bare-soil", "bare soil"),
        ("Tomato___Late_blight", "tomato late blight"),
        ("AnnualCrop", "annual crop"),
        ("colour=red", "red colour"),
        ("grade=2", "grade 2"),
        ("smiling=Yes", "smiling"),
        ("Boeing 737", "boeing 737"),
        ("猫", "猫"),
        *((code, None) for code in ("c17", "n01440764", "3", "A_2", "")),
    ],
)
def test_names_become_words(name, words):
    assert names.prompts_of([name]) == ({0: f"a photo of {words}."} if words else {})


def test_a_few_names_without_a_word_among_many_words_are_names_too():
    words = [f"kind {chr(0x4E00 + number)}" for number in range(38)]
    assert [*names.prompts_of([*words, "F-16", "?"]).items()][38:] == [(38, "a photo of f 16.")]
    assert len(names.prompts_of([*words, "c1", "c2", "c3"])) == 38


def test_a_numbering_has_no_words_but_its_descriptions():
    described = ["a well-fed Cat", "An aerial photo of a farm", *[""] * 98]
    found = names.prompts_of([f"class_{number}" for number in range(100)], described)
    assert found == {0: "a photo of a well fed cat.", 1: "an aerial photo of a farm"}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RESNET_FEATURE_CACHE_GB", raising=False)
    return str(write_siglip(tmp_path / "siglip"))


def test_a_text_is_embedded_once_for_each_tower(source, tmp_path, monkeypatch):
    classes = ["cat", "c17", "dog"]
    texts = names.class_texts(source, classes)
    np.testing.assert_allclose(np.linalg.norm(texts, axis=1), [1, 0, 1], atol=1e-6)
    loaded = []
    monkeypatch.setattr(TextTower, "load", loaded.append)
    np.testing.assert_array_equal(names.class_texts(source, classes), texts)
    names.class_texts(other := str(write_siglip(tmp_path / "other")), classes)
    assert loaded == [other]
    assert names.class_texts(str(save("dinov2", tmp_path)), classes) is None


def test_a_limit_keeps_the_rarest_classes_and_some_to_judge_by(source):
    classes, frequency = [f"cat {letter}" for letter in "abcdefgh"], np.array([0, 0, 1, 1, 1, 1, 1, 1])
    is_embedded = names.class_texts(source, classes, most=4, frequency=frequency).any(axis=1)
    assert (is_embedded[:2].sum(), is_embedded[2:].sum()) == (2, 2)


def test_without_labels_a_class_is_predicted_for_an_embedding_near_its_text(source, caplog):
    spec = dataclasses.replace(load_weights(source).spec, class_num=2, class_names=("cat", "c17"), image_size=32)
    texts = names.class_texts(source, spec.class_names)
    network = Network(spec, initial_weights(spec, 0) | names.zero_shot_head(texts, spec), Backend(head_only=True))
    maps = np.c_[[texts[0], -texts[0], 0 * texts[0]], np.full((3, 12), 9)].astype(np.float32)
    assert (np.asarray(network.infer(maps[:, None, None, None])[1]) > 0).tolist() == [[1, 0], [0, 0], [0, 0]]
    assert "such as 'c17', will never be predicted" in caplog.text
    with pytest.raises(UserError, match="column `description`"):
        names.zero_shot_head(0 * texts, spec)


def test_training_embeds_the_descriptions_that_the_records_were_built_with(source, tmp_path, monkeypatch):
    (tmp_path / "names.csv").write_text("name,description\nc0,a grey bird\ndog,\nc2,\nc3,a class without pictures\n")
    built(numbered_list(tmp_path, 12, 3), tmp_path / "records", dictionary=str(tmp_path / "names.csv"))
    seen, embed = [], TextTower.embed
    monkeypatch.setattr(TextTower, "embed", lambda tower, texts: seen.extend(texts) or embed(tower, texts))
    settings = {"head": "kernel", "cache_features": True, "prototypes": 2048, "name_prior": True}
    model = train(tmp_path / "records", tmp_path / "run", pretrain_ckpt=source, **settings)
    assert seen[:3] == ["a photo of a grey bird.", "a photo of dog.", "a photo of a class without pictures."]
    assert model.weights[f"{CLASSIFIER}/kernel"][:, 3].any()


def test_codes_give_the_very_model_that_no_prior_gives(source, tmp_path, caplog):
    (tmp_path / "names.txt").write_text("c0\nc1\nc2\n")
    built(numbered_list(tmp_path, 12, 3), tmp_path / "records", dictionary=str(tmp_path / "names.txt"))
    settings = {"pretrain_ckpt": source, "head": "kernel", "cache_features": True, "prototypes": 2048}
    plain, named = (train(tmp_path / "records", tmp_path / str(on), name_prior=on, **settings) for on in (False, True))
    np.testing.assert_equal(named.weights, plain.weights)
    train(tmp_path / "records", tmp_path / "linear", pretrain_ckpt=source, name_prior=True)
    assert "--name_prior does nothing without --head=kernel" in caplog.text


@pytest.mark.slow
def test_two_backbones_on_two_ranks_score_a_class_without_pictures_by_its_name(source, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(classes := ("cat", "dog", "owl", "a zebra")))
    built(numbered_list(tmp_path, 24, 3), tmp_path / "records", dictionary=str(tmp_path / "names.txt"))
    (tmp_path / "second").mkdir()
    flags = [f"--pretrain_ckpt={source}", f"--second_backbone={save('dinov2', tmp_path / 'second')}", "--name_prior"]
    flags += ["--head=kernel", "--cache_features", "--max_iter=0", "--image_size=32", "--view=squash", "--loss=bce"]
    run_resnet("train", "--data_dir=records", "--model_dir=run", *flags, ranks=2, cwd=tmp_path)
    model, paths = resnet.load_model(tmp_path / "run"), sorted(tmp_path.glob("*.jpg"))
    likeness = model.features(paths)[:, :12] @ names.class_texts(source, classes)[3]
    assert model.spec.second
    assert np.corrcoef(model.scores(paths)[:, 3], likeness)[0, 1] > 0.8
