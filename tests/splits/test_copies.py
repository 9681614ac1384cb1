"""Copies of a picture are found, and pictures that only look alike are not taken for copies."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from resnet.cli.data import stats_command
from resnet.images import perceptual
from resnet.prepare import BuildSettings, build
from resnet.splits.copies import near_pairs, unit_keys
from tests.data_support import encoded, labels_of, opened
from tests.support import shared_data


def near_duplicates(folder, train, val, capsys):
    for split, files in {"train": train, "val": val}.items():
        for name, data in files.items():
            (folder / name).write_bytes(data)
        (folder / f"{split}.txt").write_text("".join(f"{name} {n % 2}:1\n" for n, name in enumerate(files)))
    build(
        BuildSettings(
            list=folder / "train.txt", val_list=folder / "val.txt", output=folder / "out", workers=1, keep_copies=True
        )
    )
    stats_command([str(folder / "out"), "--json"])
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


def scene(seed, size=(160, 120)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)).resize(size)


def listed(folder, files, name="labels.txt"):
    for file, data in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(data)
    (folder / name).write_text("".join(f"{file} {n % 2}:1\n" for n, file in enumerate(files)))
    return folder / name


def test_no_kind_of_copy_lies_across_a_drawn_split(tmp_path):
    files = {}
    for n in range(20):
        data = encoded(image := scene(n), "JPEG", quality=90)
        turned = [encoded(image.transpose(how), "JPEG") for how in Image.Transpose]
        files |= {f"{'abcdefghijkl'[k]}/{n}.jpg": each for k, each in enumerate([data, data, *copies(data), *turned])}
    summary = build(
        BuildSettings(list=listed(tmp_path, files), output=tmp_path / "out", val_fraction=0.3, test_fraction=0.3)
    )
    scenes = [{name[2:] for name in labels_of(opened(folder))} for folder in summary.records]
    assert (sum(map(len, scenes)), sum(summary.records.values())) == (20, 240)


def test_copies_of_given_splits_leave_training_and_then_validation(tmp_path):
    files = [encoded(scene(n), "JPEG") for n in range(12)]
    train = listed(tmp_path, {f"{n}.jpg": files[n] for n in range(8)})
    val = listed(tmp_path, {"v0.jpg": copies(files[0])[0], "v8.jpg": files[8], "v9.jpg": files[9]}, "val.txt")
    test = listed(tmp_path, {"t1.jpg": files[1], "t9.jpg": copies(files[9])[1], "t10.jpg": files[10]}, "test.txt")
    lists = {"list": train, "val_list": val, "test_list": test, "shard_size": 1}
    summary = build(BuildSettings(output=tmp_path / "out", **lists))
    found = [set(labels_of(opened(folder))) for folder in summary.records]
    assert found == [{f"{n}.jpg" for n in range(2, 8)}, {"v0.jpg", "v8.jpg"}, {"t1.jpg", "t9.jpg", "t10.jpg"}]
    assert summary.left_out == 3
    assert list(build(BuildSettings(output=tmp_path / "kept", keep_copies=True, **lists)).records.values()) == [8, 3, 3]


@pytest.mark.parametrize("difference", ["a spot", "the grain", "the colour"])
def test_pictures_that_only_look_alike_are_no_copies(tmp_path, difference):
    generator, base, files = np.random.default_rng(0), np.asarray(scene(0, (128, 128)).convert("L")) * 0.5 + 40, {}
    for n in range(6):
        pixels = np.repeat(base[..., None], 3, axis=2)
        if difference == "a spot":
            pixels[20 + 15 * n :][:6, 50:56] += 50
        elif difference == "the grain":
            pixels += generator.normal(0, 6, (128, 128, 1))
        else:
            pixels[..., n % 3] += 70 if n < 3 else -40
        files[f"{n}.png"] = encoded(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "PNG")
    train, val = dict(list(files.items())[:3]), dict(list(files.items())[3:])
    lists = {"list": listed(tmp_path, train), "val_list": listed(tmp_path, val, "val.txt")}
    assert build(BuildSettings(output=tmp_path / "out", **lists)).left_out == 0


@pytest.mark.parametrize("noise", [0, 4])
def test_a_fixed_cameras_pictures_are_no_copies_but_their_mirror_images_are(tmp_path, noise):
    generator, base, files = np.random.default_rng(0), np.asarray(scene(0, (512, 512))) * 0.4 + 60, {}
    for n in range(8):
        pixels = base + generator.normal(0, noise, (512, 512, 1))
        pixels[40 + 50 * n :][:5, 200:205, n % 2] += 0 if noise else 70
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        files[f"{n}.jpg"] = encoded(image, "JPEG", quality=95)
    val = {name: files.pop(name) for name in ("0.jpg", "1.jpg")}
    val["mirror.jpg"] = encoded(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "JPEG", quality=90)
    lists = {"list": listed(tmp_path, files), "val_list": listed(tmp_path, val, "val.txt")}
    assert build(BuildSettings(output=tmp_path / "out", **lists)).left_out == 1
    assert build(BuildSettings(output=tmp_path / "off", near_copies=False, **lists)).left_out == 0


def test_the_stored_hash_never_changes():
    pixels = (np.arange(768) ** 2 % 251).astype(np.uint8).reshape(1, 16, 16, 3)
    assert (
        perceptual.perceptual_hashes(pixels).tobytes().hex()
        == "7625883ac6aabf4e250cd1bead0cda996bb247504086c9ffd29baecc90114b39"
    )


def test_turned_and_blurred_hashes_are_found_among_many():
    generator = np.random.default_rng(0)
    hashes = generator.integers(1, 2**32, (150_000, 8), np.uint32)
    noise = np.packbits(generator.random((1000, 256)) < 0.025, axis=1).view("<u4")
    orders = perceptual.word_orders()[generator.integers(0, 8, 1000)]
    hashes[-1000:] = np.take_along_axis(hashes[:1000], orders, axis=1) ^ noise
    pairs = near_pairs(hashes)
    assert set(pairs.second - pairs.first) == {149_000}
    assert len(pairs.first) >= 995


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(10, 20)), min_size=1, max_size=15))
def test_a_unit_is_all_that_groups_and_pictures_link(rows):
    groups, pictures = np.array(rows, np.uint64).T
    links = (pictures[:, None] == pictures) | ((groups[:, None] == groups) & (groups != 0))
    units = unit_keys(groups, pictures)
    assert ((units[:, None] == units) == np.linalg.matrix_power(links, 16)).all()
