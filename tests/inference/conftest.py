import contextlib
import io
import logging

import numpy as np
import pytest
from PIL import Image

from resnet.api.model import Model, load_model
from resnet.cli.main import dispatch
from resnet.config.model import ModelSpec
from resnet.model.pretrained import Pretrained
from resnet.prepare.synthetic import CLASS_NAMES
from tests.learners import formula_weights
from tests.weights import write_checkpoint


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Five coarse, colourful pictures of different shapes, so that any other crop or turn changes the scores."""
    folder, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    sizes = {"1.jpg": (61, 45), "2.png": (40, 77), "3.jpg": (19, 23), "4.jpg": (130, 97), "10.jpg": (48, 48)}
    for name, size in sizes.items():
        Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(folder / name)
    return [folder / name for name in sizes]


@pytest.fixture(scope="session")
def lively_weights(photos):
    """Makes weights whose logits differ among the photos with a deviation of 1; a new network's hardly do."""

    def make(spec):
        weights = formula_weights(spec)
        logits = Model(Pretrained(spec, weights, "")).features(photos) @ weights["logits/dense/kernel"]
        weights["logits/dense/kernel"] /= logits.std(axis=0)
        weights["logits/dense/bias"] = -logits.mean(axis=0) / logits.std(axis=0)
        return weights

    return make


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, lively_weights):
    spec = ModelSpec(depth=18, width=8, class_num=8, class_names=CLASS_NAMES, image_size=32)
    return write_checkpoint(tmp_path_factory.mktemp("model"), spec, lively_weights(spec))


@pytest.fixture(scope="session")
def model(model_dir):
    return load_model(model_dir)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run a subcommand in this process and in `tmp_path`, which saves loading TensorFlow. Returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("resnet"), "propagate", True)

    def run(name, *arguments):
        stdout = io.TextIOWrapper(io.BytesIO(), write_through=True)
        with contextlib.redirect_stdout(stdout):
            assert dispatch([name, *map(str, arguments)]) == 0
        return stdout.buffer.getvalue().decode(errors="surrogateescape")

    return run


@pytest.fixture(scope="session")
def val_set(shapes):
    """The pictures behind the validation records of `shapes`, and which classes each has."""
    lines = [line.split("\t") for line in (shapes / "pictures/val.txt").read_text().splitlines()]
    truth = np.array([[f"{index}:1" in line for index in range(8)] for line in lines])
    return [shapes / "pictures" / line[0] for line in lines], truth
