"""The records that a model is calibrated on, and those that it is then scored on."""

import dataclasses
import logging
from dataclasses import dataclass

from resnet.comm.world import World
from resnet.config.export import ExportConfig
from resnet.config.inference import ScoringSettings
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import ModelSpec
from resnet.inference import scoring, splits
from resnet.inputs.selection import at_most
from resnet.records import Dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Records:
    calibration: Dataset
    validation: Dataset | None
    positive_from: float


def open_records(config: ExportConfig, spec: ModelSpec) -> Records:
    shared = {field.name for field in dataclasses.fields(ScoringSettings)} & vars(config).keys()
    settings = ScoringSettings(**{name: getattr(config, name) for name in shared})
    saved = scoring.saved_settings(config.model_dir)
    train, val = splits.train_and_val(settings, saved)
    calibration = at_most(scoring.open_split(settings, saved, train, spec, World()), config.calibration_records)
    validation = at_most(scoring.open_split(settings, saved, val, spec, World()), config.max_records) if val else None
    if validation is None:
        log.warning(
            "WARNING: %s has no validation set, so the mAP that int8 loses will not be measured; "
            "to measure it, give a --data_dir with train/ and val/",
            config.data_dir or saved["data_dir"],
        )
    return Records(calibration, validation, config.mask_thres or saved.get("mask_thres") or PRESENT_FROM)
