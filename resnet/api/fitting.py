"""`resnet.fit`: the command of that name, as a function."""

import logging
import os
from pathlib import Path
from typing import Any

from resnet.api import calls, tables
from resnet.api.model import Model, load_model
from resnet.clock import elapsed
from resnet.config.fit import FitFlags, FitRequest, ZeroShotRequest, is_zero_shot
from resnet.config.train import TrainConfig
from resnet.errors import UserError
from resnet.fitting import run
from resnet.fitting.zero_shot import fit_zero_shot

log = logging.getLogger(__name__)


def fit(
    table: tables.Table = None,
    model_dir: str | os.PathLike[str] = TrainConfig.model_dir,
    *,
    verbose: bool = False,
    **flags: Any,
) -> Model:
    """Fit a model to a DataFrame, or to anything that --list takes. The keywords are the flags of `resnet fit`.

    The same call resumes. Under a launcher, call it on every rank. `verbose` shows the command's whole log.
    """
    with calls.running(FitFlags, verbose):
        if table is not None and flags.get("list") is not None:
            raise UserError("the table and list= both give the labels; drop one")
        keywords = {"list": table, "model_dir": model_dir} | {
            key: each for key, each in flags.items() if each is not None
        }
        given = calls.as_flags(FitFlags, tables.with_files(keywords, Path(model_dir, "tables")), "config")
        if is_zero_shot(given):
            fit_zero_shot(ZeroShotRequest.of(given))
        elif stopped_by := run.fit(FitRequest.of(given)):
            if stopped_by == "signal":
                raise KeyboardInterrupt("the fit is saved; the same call resumes it")
            raise UserError(f"the fit stopped at its {stopped_by}; the same call resumes it")
        elif given.get("check_only"):
            raise UserError("the settings and the data are sound; drop --check_only to get a model")
        model = load_model(model_dir, plugins=given.get("plugins", ""))
        model.remember_reading(given)
        log.info("Fitted in %.0f s: %r", elapsed(), model)
    return model
