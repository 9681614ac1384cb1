"""The thresholds that an export carries."""

import contextlib
import logging

import numpy as np

from resnet.files import read_json
from resnet.inference.selection import THRESHOLDS_FILE, Thresholds, cuts_of
from resnet.inference.unfamiliar import view_of
from resnet.inference.weights import run_folder
from resnet.model.pretrained import Pretrained

log = logging.getLogger(__name__)
NONE = "none"


def thresholds_for(model: Pretrained, model_dir: str, asked: Thresholds) -> np.ndarray | None:
    """Return logits. By default they are the run's, if those were tuned for these very weights and this view."""
    tuned = run_folder(model_dir) / "evaluation" / THRESHOLDS_FILE
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        saved, own = read_json(tuned), (model.digest, model.step, view_of(model))
        # Earlier releases did not note the view.
        if not asked and (saved.get("model"), saved.get("step"), saved.get("view", own[-1])) == own:
            log.info("The decisions use the thresholds of %s", tuned)
            asked = tuned
    if asked and asked != NONE:
        return cuts_of(asked, model)
    usual = "are for the best class" if model.spec.activation == "softmax" else "use a threshold of 0.5"
    log.info("The decisions %s; `resnet evaluate` tunes thresholds, and --thresholds names them", usual)
    return None
