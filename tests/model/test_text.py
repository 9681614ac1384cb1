import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from resnet.errors import UserError
from resnet.model.pretrained import load_weights
from resnet.model.text import TextTower
from tests.model import source_outputs
from tests.model.test_sources import save
from tests.weights import from_the_hub, write_siglip


@pytest.mark.slow
def test_the_published_tower_gives_the_librarys_tokens_and_embeddings():
    from_the_hub(source := f"hf:{source_outputs.TEXT_MODEL}")
    tower, expected = TextTower.load(source), json.loads(source_outputs.TEXT_OUTPUTS.read_text())
    assert tower.tokens(source_outputs.TEXTS).tolist() == expected["tokens"]
    found = tower.embed(source_outputs.TEXTS)[:, :: source_outputs.EVERY]
    np.testing.assert_allclose(found, expected["embeddings"], atol=1e-5, rtol=0)
    assert [tower.scale, tower.bias] == pytest.approx(expected["scale_and_bias"])


def test_a_texts_embedding_depends_only_on_its_words(tmp_path, monkeypatch):
    tower = TextTower.load(str(write_siglip(tmp_path)))
    monkeypatch.setattr("resnet.model.text._TEXTS_AT_ONCE", 2)
    rows = tower.embed(["dog", "a cat", "A <Cat>.\udcff", "cat " * 99, ""])
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-6)
    assert (rows[1] == rows[2]).all()
    assert len(np.unique(rows.round(3), axis=0)) == 4
    assert tower.embed([]).shape == (0, 12)
    monkeypatch.setattr("resnet.model.text.library.load", lambda choice: None)
    np.testing.assert_allclose(tower.embed(["dog"]), rows[:1], atol=1e-5)


@pytest.mark.parametrize("spoiled", ["text_model.head.bias", "vision_model.head.probe"])
def test_each_tower_reads_only_its_own_tensors(spoiled, tmp_path):
    path = write_siglip(tmp_path) / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {spoiled: np.zeros(1, np.int8)}, path)
    own, other = (TextTower.load, load_weights)[:: 1 if spoiled.startswith("text") else -1]
    assert other(str(path))
    with pytest.raises(UserError, match="of type 'I8'"):
        own(str(path))


@pytest.mark.parametrize("name", ["dinov2", "siglip"])
def test_a_model_for_pictures_alone_has_none(name, tmp_path):
    assert TextTower.load(str(save(name, tmp_path))) is None


def test_a_tower_with_another_tokenizer_is_not_used(tmp_path, caplog):
    (write_siglip(tmp_path) / "tokenizer_config.json").write_text('{"tokenizer_class": "GemmaTokenizer"}')
    assert TextTower.load(str(tmp_path)) is None
    assert "GemmaTokenizer is not built" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"), [({"hidden_act": "gelu"}, "hidden_act=gelu"), ({"num_hidden_layers": 3}, "missing")]
)
def test_what_would_compute_otherwise_is_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        TextTower.load(str(write_siglip(tmp_path, **changes)))


def test_missing_files_name_the_cure(tmp_path, monkeypatch):
    (write_siglip(tmp_path) / "tokenizer.json").unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for source in (str(tmp_path), f"hf:{source_outputs.TEXT_MODEL}"):
        with pytest.raises(UserError, match="hf download"):
            TextTower.load(source)
