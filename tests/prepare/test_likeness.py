"""Near duplicates across splits."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from resnet.cli.data import stats
from resnet.prepare.build import BuildSettings, build
from tests.data_support import encoded
from tests.support import shared_data


def near_duplicates(folder, train, val, capsys):
    for split, files in {"train": train, "val": val}.items():
        for name, data in files.items():
            (folder / name).write_bytes(data)
        (folder / f"{split}.txt").write_text("".join(f"{name} {n % 2}:1\n" for n, name in enumerate(files)))
    build(BuildSettings(list=folder / "train.txt", val_list=folder / "val.txt", output=folder / "out", workers=1))
    stats.main([str(folder / "out"), "--json"])
    return {tuple(pair["records"]) for pair in json.loads(capsys.readouterr().out)["near_duplicates"]["pairs"]}


def copies(data):
    image = Image.open(io.BytesIO(data)).convert("RGB")
    smaller, squashed = image.resize((image.width // 2, image.height // 2)), image.resize((224, 224))
    return [encoded(smaller, "JPEG", quality=60), encoded(squashed, "PNG"), encoded(image, "JPEG", quality=30)]


def test_copies_are_found_but_not_other_pictures_or_blank_ones(tmp_path, capsys):
    noise = np.random.default_rng(0).integers(0, 256, (30, 6, 8, 3), np.uint8)
    files = [encoded(Image.fromarray(each).resize((200, 150)), "JPEG") for each in noise]
    train = {f"t{n}.jpg": data for n, data in enumerate(files[:20])} | {"t.png": encoded(Image.new("L", (9, 9)), "PNG")}
    val = {f"v{n}.jpg": data for n, data in enumerate(files[19:])} | {"v.png": encoded(Image.new("L", (8, 8)), "PNG")}
    val |= {f"copy{n}.jpg": copies(files[n])[n] for n in range(3)}
    assert near_duplicates(tmp_path, train, val, capsys) == {(f"t{n}.jpg", f"copy{n}.jpg") for n in range(3)}


@pytest.mark.slow
def test_on_photographs(tmp_path, capsys):
    files = {path.name: path.read_bytes() for path in sorted(shared_data("voc-coco-fullsize").rglob("*.jpg"))}
    names = list(files)
    val = {f"copy-{name}": copies(files[name])[n % 3] for n, name in enumerate(names[:60])}
    val |= {name: files.pop(name) for name in names[100:]}
    assert near_duplicates(tmp_path, files, val, capsys) == {(name, f"copy-{name}") for name in names[:60]}
