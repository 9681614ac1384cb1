"""A model that was trained on a file for each channel joins such files wherever it gets them."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

import resnet
from resnet.errors import UserError
from resnet.images import decode
from resnet.model.pretrained import load_weights
from tests.data_support import built, picture
from tests.weights import write_checkpoint


def test_the_channels_go_from_the_build_through_the_model_to_its_predictions(command, model_dir, tmp_path):
    (tmp_path / "in").mkdir()
    pictures = [decode(picture(seed, (40, 40))) for seed in range(2)]
    for name, pixels in zip("ab", pictures, strict=True):
        for index, colour in enumerate(("red", "green", "blue")):
            Image.fromarray(pixels[..., index]).save(tmp_path / f"in/{name}_{colour}.png")
    (tmp_path / "l.csv").write_text("Id,Target\na,0 1\nb,1\n")
    records = built(tmp_path / "l.csv", tmp_path / "records", images=tmp_path / "in", channels="red,green,blue")
    weights = load_weights(model_dir)
    spec = dataclasses.replace(weights.spec, conversion=records.conversion)
    folder = write_checkpoint(tmp_path / "model", spec, weights.weights)

    model = resnet.load_model(folder)
    expected = model.scores(pictures)
    np.testing.assert_allclose(model.scores(tmp_path / "in"), expected, atol=1e-6)
    np.testing.assert_allclose(model.scores(tmp_path / "in/b_blue.png"), expected[1:], atol=1e-6)
    for given in (["in"], sorted(map(str, tmp_path.glob("in/*"))), ["--list=l.csv", "--images=in"]):
        command("predict", f"--model_dir={folder}", "--output=out.jsonl", "--top_k=1", *given)
        rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
        np.testing.assert_allclose([row["predictions"][0]["score"] for row in rows], expected.max(axis=1), atol=1e-4)
    with pytest.raises(UserError, match="in that order"):
        command("predict", f"--model_dir={folder}", "--channels=blue,green,red", "in")
