"""The scripts of data/, on small imitations of the published files, served from loopback."""

import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import pytest

from tests.data_support import labels_of, opened, save_pictures
from tests.support import ROOT, run

pytestmark = pytest.mark.slow


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        """A file with the suffix .busy beside a picture throttles it."""
        if not Path(self.translate_path(self.path) + ".busy").exists():
            return super().do_GET()
        self.send_response(429)
        self.send_header("Retry-After", "3600")
        self.end_headers()


@pytest.fixture
def site(tmp_path):
    """The address at which tmp_path/site is served."""
    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def prepare(tmp_path, site):
    def run_script(name, status=0, **variables):
        env = {"VOC_URL": site, "COCO_URL": site, "no_proxy": "*", "NO_PROXY": "*", **variables}
        done = run([ROOT / "data" / name, tmp_path / "my $ource", tmp_path / "out"], env=env, status=status)
        return done.stderr if status else [labels_of(opened(tmp_path / "out" / split)) for split in ("train", "val")]

    return run_script


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_voc(tmp_path, prepare):
    assert "cannot download" in prepare("voc.sh", status=2)
    root = tmp_path / "raw/VOCdevkit/VOC2012"
    save_pictures(root / "JPEGImages", ["cat.jpg", "dog.jpg"])
    for split, name in (("train", "dog"), ("val", "cat")):
        xml = f"<annotation><filename>{name}.jpg</filename><object><name>{name}</name></object></annotation>"
        write(root, {f"Annotations/{name}.xml": xml, f"ImageSets/Main/{split}.txt": f"{name}\n"})
    shutil.make_archive(str(tmp_path / "site/VOCtrainval_11-May-2012"), "tar", tmp_path / "raw")
    assert prepare("voc.sh") == [{"dog.jpg": {1: 1}}, {"cat.jpg": {0: 1}}]
    shutil.rmtree(tmp_path / "site")
    assert prepare("voc.sh") == [{"dog.jpg": {1: 1}}, {"cat.jpg": {0: 1}}]


def test_coco(tmp_path, prepare):
    raw = tmp_path / "raw"
    for split, category in (("train", 90), ("val", 1)):
        save_pictures(raw, [f"{split}2017/{split}.jpg"], category)
        instances = {
            "images": [{"id": 1, "file_name": f"{split}.jpg"}],
            "annotations": [{"image_id": 1, "category_id": category}],
            "categories": [{"id": 1, "name": "person"}, {"id": 90, "name": "toothbrush"}],
        }
        write(raw, {f"annotations/instances_{split}2017.json": json.dumps(instances)})
        shutil.make_archive(str(tmp_path / f"site/zips/{split}2017"), "zip", raw, f"{split}2017")
    shutil.make_archive(str(tmp_path / "site/annotations/annotations_trainval2017"), "zip", raw, "annotations")
    assert prepare("coco.sh") == [{"train.jpg": {1: 1}}, {"val.jpg": {0: 1}}]


def test_imagenet(tmp_path, prepare):
    assert "kaggle competitions download" in prepare("imagenet.sh", status=2)
    save_pictures(tmp_path / "raw/ILSVRC/Data/CLS-LOC", ["train/n00000002/a.JPEG", "val/v1.JPEG"])
    files = {
        "LOC_synset_mapping.txt": "n00000001 tench, Tinca tinca\nn00000002 goldfish\n",
        "LOC_val_solution.csv": "ImageId,PredictionString\nv1,n00000001 1 2 3 4 n00000001 5 6 7 8 \n",
    }
    write(tmp_path / "raw", files)
    shutil.make_archive(str(tmp_path / "my $ource/imagenet-object-localization-challenge"), "zip", tmp_path / "raw")
    assert prepare("imagenet.sh") == [{"n00000002/a.JPEG": {1: 1}}, {"v1.JPEG": {0: 1}}]
    assert opened(tmp_path / "out").single_label
    assert opened(tmp_path / "out").class_names == ("tench, Tinca tinca", "goldfish")


def test_ml_images(tmp_path, prepare, site):
    assert "put dictionary_and_semantic_hierarchy.txt" in prepare("ml_images.sh", status=2)
    source = tmp_path / "my $ource"
    write(source, {"dictionary_and_semantic_hierarchy.txt": "0\tn00000001\t-1\tthing\n1\tn00000002\t0\tpart\n"})
    for split in ("train", "val"):
        save_pictures(tmp_path, [f"site/{split}.jpg", f"{source.name}/imagenet/n1/{split}.JPEG"], len(split))
        write(source, {f"{split}_urls_from_openimages.txt": f"{site}/{split}.jpg\t0:0.9\n{site}/gone.jpg\t0:1\n"})
        write(source, {f"{split}_image_id_from_imagenet.txt": f"n1/{split}.JPEG 1:1 0:1\n"})
    for labels in prepare("ml_images.sh"):
        assert {name.split("/")[0]: row for name, row in labels.items()} == {
            "imagenet": {0: 1, 1: 1},
            "openimages": {0: 0.9},
        }


def test_ml_images_builds_nothing_while_throttled_and_goes_on_later(tmp_path, prepare, site):
    source, names = tmp_path / "my $ource", [f"{number}.jpg" for number in range(20)]
    save_pictures(tmp_path / "site", names)
    write(tmp_path / "site", {f"{name}.busy": "" for name in names[2:]})
    write(source, {"dictionary_and_semantic_hierarchy.txt": "0\tn00000001\t-1\tthing\n"})
    for split, own in (("train", names), ("val", names[:1])):
        write(source, {f"{split}_urls_from_openimages.txt": "".join(f"{site}/{name}\t0:1\n" for name in own)})
    said = prepare("ml_images.sh", status=75, NUM_THREADS=1)
    assert "18 of 20 live URLs" in said
    assert "run this again later" in said
    assert "ended early" in prepare("ml_images.sh", status=2, LAUNCHER="true")
    assert not (tmp_path / "out").exists()
    for path in [*tmp_path.glob("site/*.busy"), tmp_path / "site/1.jpg"]:  # what has arrived is not fetched again
        path.unlink()
    assert list(map(len, prepare("ml_images.sh"))) == [19, 1]  # one is in both lists
