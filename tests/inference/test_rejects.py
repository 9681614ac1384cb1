"""Above --max_rejects of unreadable input a command fails, and keeps what it made."""

import shutil

import pytest
from PIL import Image

from resnet import UserError
from resnet.checkpoints import folder
from resnet.cli.main import dispatch
from tests.runs import train_here
from tests.support import read_metrics

pytestmark = pytest.mark.slow
TOO_MANY = "over --max_rejects=0.05"


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("run")
    train_here(shapes, model_dir, max_iter=1)
    return model_dir


def damaged(shapes, tmp_path, split):
    """A quarter of a split's bytes are lost."""
    data_dir = shutil.copytree(shapes, tmp_path / "data")
    for shard in data_dir.glob(f"{split}/*.tfrecords"):
        content = shard.read_bytes()
        shard.write_bytes(content[: -(lost := len(content) // 4)] + bytes(lost))
    return data_dir


@pytest.mark.parametrize(("command", "name"), [("predict", "out.csv"), ("features", "out.npy"), ("explain", "out")])
def test_pictures(run, tmp_path, command, name):
    (pictures := tmp_path / "pictures").mkdir()
    for number in range(3):
        Image.new("RGB", (32, 32)).save(pictures / f"{number}.png")
    (pictures / "empty.png").touch()
    flags = [f"--model_dir={run}", f"--output={tmp_path / name}", str(pictures)]
    with pytest.raises(UserError, match=f"1 of 4 images.*{TOO_MANY}"):
        dispatch([command, *flags])
    assert (tmp_path / name).exists()
    assert dispatch([command, *flags, "--max_rejects=0.25"]) == 0


@pytest.mark.parametrize(("command", "name"), [("evaluate", "out"), ("report", "out.html")])
def test_records(run, shapes, tmp_path, command, name):
    flags = [f"--model_dir={run}", f"--data_dir={damaged(shapes, tmp_path, 'val')}", f"--output={tmp_path / name}"]
    with pytest.raises(UserError, match=f"of 21 images.*{TOO_MANY}"):
        dispatch([command, *flags])
    assert (tmp_path / name).exists()
    assert dispatch([command, *flags, "--max_rejects=0.5"]) == 0


@pytest.mark.parametrize("split", ["train", "val"])
def test_training_saves_and_stops_each_time_and_records_no_score(shapes, tmp_path, split):
    data_dir, run = damaged(shapes, tmp_path, split), tmp_path / "run"
    for _ in range(2):
        with pytest.raises(UserError, match=f"records in {split} are unreadable.*{TOO_MANY}"):
            train_here(data_dir, run, max_iter=11)
    assert folder.newest(run) and not read_metrics(run, "val/mAP")
    assert train_here(data_dir, run, max_iter=11, max_rejects=0.5).scores
