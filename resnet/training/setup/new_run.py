"""A new run may be given a folder that has files of the same names as its own, such as a project's settings.json."""

from pathlib import Path

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.history import METRICS_FILE
from resnet.files import read_json
from resnet.guard import Outputs, refuse_url
from resnet.training.reporting.run_logger import SETTINGS_FILE, VERSIONS_FILE


def guard_new_run(model_dir: Path, weights: str | None) -> None:
    """What a try left that saved no checkpoint may be replaced."""
    refuse_url(model_dir)
    if not checkpoints.newest(model_dir):
        paths = [model_dir / name for name in (SETTINGS_FILE, METRICS_FILE, VERSIONS_FILE, checkpoints.BEST)]
        inputs = [weights] if weights else []
        cure = "move it away, or use another --model_dir"
        Outputs("train", paths, inputs, looks_like_ours=_is_of_a_run, cure=cure).guard()


def _is_of_a_run(path: Path) -> bool:
    if path.name == VERSIONS_FILE:  # it is written first
        return "after_step" in read_json(path)[0]
    return {"data_dir", "model_dir", "max_iter"} <= set(read_json(path.with_name(SETTINGS_FILE)))
