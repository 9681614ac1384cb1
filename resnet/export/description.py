"""What every export says about itself. That description also marks a folder that a new export may replace."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resnet.errors import UserError
from resnet.evaluation.activation import to_probability
from resnet.files import PARTIAL_SUFFIX
from resnet.images.ranges import FLOAT, full_range
from resnet.inference.outputs import writing
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained

DESCRIPTION = Path("assets.extra", "resnet.json")
TORCH_DESCRIPTION = "resnet.json"
_OWN_FILES = {
    *(TORCH_DESCRIPTION, "README.md", "model.py", "head.safetensors", "config.json", "model.safetensors"),
    *("second", "second/config.json", "second/model.safetensors"),
    *("saved_model.pb", "fingerprint.pb", "assets", "assets.extra", str(DESCRIPTION), "variables"),
    *("variables/variables.index", "variables/variables.data-00000-of-00001"),
}


def description(model: Pretrained) -> dict[str, Any]:
    spec = model.spec
    sample_types = ["uint16", FLOAT, *dict(spec.conversion.ranges)]
    return {
        "version": 1,
        "class_names": class_names(spec),
        "activation": spec.activation,
        "bands": spec.conversion.picked_bands or None,
        "pixel_ranges": {name: spec.conversion.range_of(name) or full_range(name) for name in sample_types},
        "image_size": spec.eval_size or spec.image_size,
        "view": spec.view,
        "eval_crop": spec.eval_crop,
        "interpolation": spec.interpolation,
        "eval_flips": spec.eval_flips,
        "architecture": spec.architecture,
        "depth": spec.depth,
        "step": model.step,
        "questions": {question.name: question.classes for question in spec.questions},
        "thresholds": None if model.cuts is None else to_probability(model.cuts).tolist(),
        "flags_unfamiliar": bool(model.unfamiliar),
    }


@contextlib.contextmanager
def replacing_export(output: Path) -> Iterator[Path]:
    with writing(output):
        target = output.resolve()
        work = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        (work / "new").mkdir(parents=True)
        try:
            yield work / "new"
            check_replaceable(target)
            if target.exists():
                target.rename(work / "old")
            (work / "new").rename(target)
        finally:
            shutil.rmtree(work)


def check_replaceable(target: Path) -> None:
    """Even --overwrite removes no folder of other things."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    is_ours = (target / DESCRIPTION).is_file() or (target / TORCH_DESCRIPTION).is_file()
    names = (str(path.relative_to(target)) for path in target.rglob("*"))
    if not is_ours or any(name not in _OWN_FILES and not name.startswith("__pycache__") for name in names):
        raise UserError(f"{target} exists and holds more than an earlier export; give a new folder as --output")
