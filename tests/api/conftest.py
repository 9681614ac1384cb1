import numpy as np
import pandas
import pytest
from PIL import Image

import resnet
from resnet.config.model import ModelSpec
from resnet.model.variables import initial_weights
from tests.weights import write_checkpoint


@pytest.fixture(scope="session")
def leaves(tmp_path_factory):
    """Green pictures, redder with their grade. Those of one crop are bluer, and spotted ones are noisier."""
    root, random, rows = tmp_path_factory.mktemp("leaves"), np.random.default_rng(0), []
    for number in range(700):
        grade, is_bean, is_spotted = random.integers(0, 5), random.integers(0, 2), random.integers(0, 2)
        colour = 40 + 25 * grade + random.normal(0, 12), 170, 30 + 60 * is_bean
        coarse = np.clip(colour + random.normal(0, 8 + 20 * is_spotted, (8, 8, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(coarse).resize((32, 32)).save(root / f"{number}.png")
        rows.append((f"{number}.png", grade, ("rice", "bean")[is_bean], is_spotted))
    table = pandas.DataFrame(rows, columns=["image", "grade", "crop", "spotted"])
    spec = ModelSpec(architecture="v1.5", depth=18, width=8, class_num=7, image_size=32)
    flags = {"images": root, "pretrain_ckpt": write_checkpoint(root / "weights", spec, initial_weights(spec, 0))}
    flags |= {"tag_column": ["grade", "crop", "spotted"], "image_size": 32, "eval_flips": "none", "budget": "10h"}
    return table[:500], table[500:], flags | {"val_fraction": 0.4, "freeze_stages": "all", "near_copies": False}


@pytest.fixture(scope="session")
def fitted(leaves, tmp_path_factory):
    return resnet.fit(leaves[0], model_dir=tmp_path_factory.mktemp("fitted") / "run", ordinal="grade", **leaves[2])
