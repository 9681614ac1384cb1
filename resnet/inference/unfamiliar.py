"""The file in which `fit` keeps a model's statistics for flagging unfamiliar pictures."""

import logging
import zipfile
from pathlib import Path

import numpy as np

from resnet.checkpoints.lock import write_in
from resnet.files import atomic_writer, retry
from resnet.model.pretrained import Pretrained
from resnet.model.variables import Weights

log = logging.getLogger(__name__)
FILE, _VERSION = "unfamiliar.npz", 1
LACKING = (
    "This model cannot flag unfamiliar pictures. That needs the folder of a `resnet fit` with labels, "
    "and the model's own size and view."
)


def view_of(model: Pretrained) -> str:
    """Features and scores depend on this, besides the weights."""
    spec = model.spec
    return f"{spec.eval_shape} {spec.view} {spec.eval_crop} {spec.interpolation} {spec.eval_flips}"


def write(folder: Path, model: Pretrained, statistics: Weights) -> None:
    def save() -> None:
        with atomic_writer(folder / FILE) as file:
            np.savez(file, allow_pickle=False, model=_identity(model), **statistics)

    write_in(folder, save)


def read(folder: Path, model: Pretrained) -> Weights | None:
    """Return None unless the folder has statistics of this very model."""

    def load() -> Weights:
        with np.load(folder / FILE) as saved:
            return dict(saved)

    try:
        statistics = retry(load, f"read {folder / FILE}")
        return statistics if str(statistics.pop("model")) == _identity(model) else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        log.warning("WARNING: cannot read %s (%s); the same `resnet fit` writes it again", folder / FILE, error)
        return None


def _identity(model: Pretrained) -> str:
    return f"{_VERSION} {model.digest} {model.step} {view_of(model)}"
