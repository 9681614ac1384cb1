"""`resnet review` on a tiny model, and its page in a browser, through two rounds of corrections."""

import csv
import logging
import shutil

import numpy as np
import pytest
from PIL import Image

from resnet import UserError
from resnet.cli import fit, models, train
from resnet.config.model import ModelSpec
from resnet.model.pretrained import load_weights
from resnet.model.variables import initial_weights
from resnet.prepare import BuildSettings, build
from resnet.records.text import unescape_formula, write_table
from resnet.review import page
from resnet.training import solving
from tests.data_support import labels_of, opened
from tests.model.test_sources import save
from tests.review.browser import Browser
from tests.weights import write_checkpoint, write_siglip

pytestmark = pytest.mark.slow
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
SOLVED = ("--head=kernel", "--freeze_stages=all", "--max_iter=0")
NAMES = ["</script><script>alert(1)</script>", "=1+1", 'say "blue", \u00e9']
IMAGES = [f"{number}.png" if number > 1 else ("=A1 <b>'.png", '#"1",.png')[number] for number in range(80)]
TRUE = np.array([[(number % 7 + 1) >> bit & 1 for bit in range(3)] for number in range(80)])
PLANTED = {(IMAGES[0], NAMES[0]), (IMAGES[1], NAMES[2]), (IMAGES[36], NAMES[1])}


def save_tinted(path, tint, random):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray((random.integers(0, 60, (32, 32, 3)) + 150 * tint).astype(np.uint8)).save(path)


def built(root, output, **settings):
    settings |= {"val_fraction": 0.25, "test_fraction": 0.1, "seed": 1, "near_copies": False, "workers": 1}
    build(BuildSettings(list=root / "labels.csv", dictionary=root / "names.txt", output=output, **settings))
    return {split: labels_of(opened(output / split)) for split in ("train", "val", "test")}


def trained(root, records, model_dir, *flags):
    flags = flags or SOLVED
    train.main([f"--data_dir={records}", f"--pretrain_ckpt={root / 'weights'}", f"--model_dir={model_dir}", *flags])
    return model_dir


def reviewed(model_dir, *flags, table="review.csv"):
    models.review_command([f"--model_dir={model_dir}", *flags])
    with (model_dir / table).open(newline="") as file:
        return [{key: unescape_formula(text) for key, text in row.items()} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Tinted pictures with three wrong labels, a run on them, and some more pictures."""
    root, random = tmp_path_factory.mktemp("review"), np.random.default_rng(0)
    rows = []
    for image, tint in zip(IMAGES, TRUE, strict=True):
        save_tinted(root / image, tint, random)
        rows.append([image, *(bit ^ ((image, name) in PLANTED) for name, bit in zip(NAMES, tint, strict=True))])
    write_table(root / "labels.csv", ["image", *NAMES], rows)
    (root / "names.txt").write_text("\n".join(NAMES))
    for number in range(6):
        save_tinted(root / "more" / f"{number}.png", TRUE[number], random)
    (root / "more/broken.png").write_bytes(b"no picture")
    spec = ModelSpec(architecture="v1.5", depth=18, width=4, class_num=7, image_size=32)
    write_checkpoint(root / "weights", spec, initial_weights(spec, 0))
    shutil.copy(root / min(built(root, root / "records")["test"]), root / "more/of the test set.png")
    trained(root, root / "records", root / "run")
    return root


@pytest.fixture
def run(root, tmp_path):
    return shutil.copytree(root / "run", tmp_path / "run")


def test_planted_labels_come_first_and_the_test_set_is_left_alone(run, capsys):
    rows = reviewed(run)
    assert {(row["image"], row["class"]) for row in rows[:3]} == PLANTED
    assert {(row["label"], float(row["score"]) > 0.5) for row in rows[:3]} == {("present", False), ("absent", True)}
    assert {row["split"] for row in rows} == {"train", "val"}
    assert ",'=1+1," in (run / "review.csv").read_text()
    assert "--corrections=corrections.csv and a new --model_dir" in capsys.readouterr().out.splitlines()[-1]

    (run / "review.csv").write_text("my notes")
    with pytest.raises(UserError, match="has changed since"):
        reviewed(run)
    (run / "done.csv").write_text("image,class,label\n36.png,=1+1,present\n")
    again = reviewed(run, "--overwrite", f"--corrections={run / 'done.csv'}", "--suspects=2")
    assert {(row["image"], row["class"]) for row in again} == PLANTED - {("36.png", "=1+1")}


def test_a_fine_tuned_run_is_told_apart(root, tmp_path, caplog):
    caplog.set_level(logging.INFO, "resnet")
    tuned = trained(root, root / "records", tmp_path / "tuned", "--max_iter=1", "--batch_size=8", "--head=csra")
    assert len(reviewed(tuned, f"--unlabelled={root / 'more'}", table="to_label.csv")) == 6
    assert "fine-tuned" in caplog.text
    assert "fine-tuned" in (tuned / "review.html").read_text()


def test_a_fit_that_kept_its_unfrozen_run_is_reviewed_by_the_frozen_one_also_after_a_move(root, tmp_path):
    labels = [f"--list={root / 'labels.csv'}", f"--dictionary={root / 'names.txt'}", "--nonear_copies"]
    steps = [f"--pretrain_ckpt={root / 'weights'}", "--image_size=32", "--max_iter=1", "--batch_size=8", "--lr=0.1"]
    assert fit.main([*labels, *steps, f"--model_dir={tmp_path / 'fit'}"]) == 0
    moved = (tmp_path / "fit").rename(tmp_path / "moved")
    assert load_weights(moved).step == 1
    assert {(row["image"], row["class"]) for row in reviewed(moved)[:3]} == PLANTED
    assert "fine-tuned" not in (moved / "review.html").read_text()


def test_a_single_label_set_gets_one_row_with_the_other_class(root, tmp_path):
    tints = {name: np.flatnonzero(tint).tolist() for name, tint in zip(IMAGES, TRUE, strict=True) if tint.sum() == 1}
    rows = [[name, "abc"[index] if name != "3.png" else "a"] for name, [index] in tints.items()]
    write_table(tmp_path / "labels.csv", ["image", "tag"], rows)
    build(BuildSettings(list=tmp_path / "labels.csv", images=root, output=tmp_path / "records", near_copies=False))
    first = reviewed(trained(root, tmp_path / "records", tmp_path / "run"))[0]
    assert (first["image"], first["class"], first["label"], first["instead"]) == ("3.png", "a", "present", "c")


def test_the_names_and_the_second_backbone_of_a_run_are_used(root, tmp_path, monkeypatch, caplog):
    siglip, seen, prior = write_siglip(tmp_path / "siglip"), [], solving.NamePrior
    flags = (
        f"--pretrain_ckpt={siglip}",
        f"--second_backbone={save('dinov2', tmp_path)}",
        "--name_prior",
        "--image_size=32",
    )
    run = trained(root, root / "records", tmp_path / "run", *SOLVED, *flags)
    monkeypatch.setattr(solving, "NamePrior", lambda *given: seen.append(given) or prior(*given))
    assert {(row["image"], row["class"]) for row in reviewed(run)[:3]} == PLANTED
    [(texts, vectors, _)] = seen
    assert texts.any(axis=1).tolist() == [True, False, True]
    assert vectors.shape[-1] > 4 * texts.shape[1]
    shutil.rmtree(siglip)
    assert {(row["image"], row["class"]) for row in reviewed(run)[:3]} == PLANTED
    assert "WARNING" in caplog.text
    assert len(seen) == 1


@needs_chromium
def test_a_model_from_names_alone_leads_to_a_fit_on_the_first_labels(root, tmp_path, request):
    (tmp_path / "names.txt").write_text("red\ngreen\nblue\n")
    flags = [f"--dictionary={tmp_path / 'names.txt'}", f"--pretrain_ckpt={write_siglip(tmp_path / 'siglip')}"]
    fit.main([*flags, f"--model_dir={tmp_path / 'named'}"])
    with pytest.raises(UserError, match="no labels to review; give --unlabelled"):
        reviewed(tmp_path / "named")
    chosen = reviewed(tmp_path / "named", f"--unlabelled={root}", "--to_label=20", table="to_label.csv")
    browser = Browser(tmp_path)
    request.addfinalizer(browser.close)
    browser.open(tmp_path / "named/review.html")
    assert "--dictionary" in browser.text("advice")
    browser.press(*["/", *"red", "Enter", "y"] * 20)
    flags += [f"--corrections={browser.save(tmp_path / 'first.csv')}", "--freeze_stages=all", "--max_iter=0"]
    assert fit.main([*flags, "--head=kernel", f"--model_dir={tmp_path / 'run'}"]) == 0
    labels = labels_of(opened(tmp_path / "run/records"))
    assert {image: own[0] for image, own in labels.items()} == {row["image"]: 1 for row in chosen}
    again = reviewed(tmp_path / "run", f"--unlabelled={root}", table="to_label.csv")
    assert again
    assert labels.keys().isdisjoint(row["image"] for row in again)


def test_the_page_is_bounded(run, monkeypatch):
    monkeypatch.setattr(page, "_MOST_BYTES", 100)
    assert len(reviewed(run)) >= 3
    assert (run / "review.html").read_text().count("data:image/jpeg") == 1


@needs_chromium
def test_two_rounds_in_a_browser(root, run, tmp_path, request):
    suspects = reviewed(run, f"--unlabelled={root / 'more'}", "--suspects=3")
    chosen = reviewed(run, f"--unlabelled={root / 'more'}", "--suspects=3", table="to_label.csv")
    assert sorted(row["image"] for row in chosen) == [str(root / f"more/{number}.png") for number in range(6)]
    other = shutil.copytree(run, tmp_path / "other")
    reviewed(other, "--suspects=3")
    browser = Browser(tmp_path)
    request.addfinalizer(browser.close)
    browser.open(run / "review.html")
    assert browser.value("document.getElementById('picture').naturalWidth") == 32
    for row in suspects:
        assert row["class"] in browser.text("question")
        assert row["image"] in browser.text("place")
        browser.press("n", "u", "y")
    browser.press("1")
    browser.open(other / "review.html")
    assert browser.text("progress").startswith("0 of 3")
    browser.open(run / "review.html")
    assert browser.text("progress").startswith("3 of 9 decided, 3 accepted")
    assert browser.value("document.querySelector('#ticks input').checked") is False
    browser.press("1", "y", "n", "/", *NAMES[1], "Enter", "y")
    first = browser.save(tmp_path / "first.csv")

    def labels(tint):
        return dict.fromkeys(np.flatnonzero(tint).tolist(), 1)

    added = [row["image"].removeprefix(f"{root}/") for row in chosen]
    before = built(root, tmp_path / "before")
    expected = {split: {image: labels(TRUE[IMAGES.index(image)]) for image in own} for split, own in before.items()}
    expected["train"][added[0]] = labels(TRUE[int(added[0][5])])
    expected["train"][added[2]] = labels(TRUE[int(added[2][5])]) | {1: 1}
    assert built(root, tmp_path / "records", corrections=first) == expected

    second = trained(root, tmp_path / "records", tmp_path / "second")
    chosen = reviewed(second, f"--unlabelled={root / 'more'}", "--suspects=0", table="to_label.csv")
    assert len(chosen) == 4
    browser.open(second / "review.html")
    browser.press("y")
    name = chosen[0]["image"].removeprefix(f"{root}/")
    expected["train"][name] = labels(TRUE[int(name[5])])
    assert built(root, tmp_path / "last", corrections=browser.save(tmp_path / "second.csv")) == expected
    assert not browser.errors
