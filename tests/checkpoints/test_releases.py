"""Checkpoints that each release wrote still give the results that the release computed from them.

A fixture is a run of two steps on run-v1/data. The JSON beside it has that release's results for PICTURE.
"""

import dataclasses
import json

import numpy as np
import pytest

import resnet
from resnet.checkpoints import file
from resnet.config.model import ModelSpec
from tests.support import ROOT

RELEASES = ROOT / "tests/fixtures/releases"
PICTURE = np.random.RandomState(0).randint(0, 256, (40, 56, 3), np.uint8)


@pytest.mark.parametrize("name", ["ccc5828-resnet", "7b828c4-resnet", "7b828c4-kernel-head"])
def test_a_released_checkpoint_gives_the_results_of_its_release(name, tmp_path):
    stored, expected = RELEASES / f"{name}.safetensors", json.loads((RELEASES / f"{name}.json").read_text())
    model = resnet.load_model(stored)
    np.testing.assert_allclose(model.scores([PICTURE])[0], expected["scores"], atol=1e-4)
    np.testing.assert_allclose(model.features([PICTURE])[0], expected["features"], atol=1e-4)
    file.write(tmp_path / "again", file.read(stored))
    assert file.read(tmp_path / "again").spec == model.spec


def test_a_model_from_a_later_release_asks_for_an_upgrade(tmp_path):
    later = dataclasses.make_dataclass("Later", [("sparsity", float, 0.5)], bases=(ModelSpec,), frozen=True)
    file.write(tmp_path / "later", file.Checkpoint(later(class_num=2), 1, {}))
    with pytest.raises(resnet.UserError, match="unknown field sparsity; upgrade"):
        file.read(tmp_path / "later")
