"""`--quantize=int8`: calibrate on training records, quantise the backbone, and measure the loss on validation's."""

import contextlib
import functools
import json
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from resnet.comm.world import World
from resnet.config.export import ExportConfig
from resnet.config.labels import PRESENT_FROM
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.evaluation import Scorer
from resnet.export.int8.backbone import open_session, quantize_backbone
from resnet.export.onnx_model import Backbone, build_onnx, check_exportable, normalisation
from resnet.inference import scoring, splits
from resnet.inference.scoring import report_bad
from resnet.inputs.pipeline import Batch, evaluation_batches
from resnet.inputs.selection import at_most
from resnet.inputs.viewing import over_turns
from resnet.model.pretrained import Pretrained
from resnet.progress import ProgressBar
from resnet.records import Dataset

log = logging.getLogger(__name__)
_BATCH_SIZE = 8
TOLERATED_POINTS = 0.5


def build_int8(config: ExportConfig, model: Pretrained, threads: int) -> ModelProto:
    spec = model.spec
    check_exportable(spec)
    if not model.classifies:
        raise UserError("these weights have no classifier, so int8 cannot be scored; train a head, or drop --quantize")
    records = open_records(config, spec)

    log.info("Calibrating on %d training records of %s", len(records.calibration), records.calibration.source)
    views = [view for batch in _batches("Reading", records.calibration, spec, threads) for view in batch.images]
    backbone = quantize_backbone(model, lambda: _planes(views, spec), threads)

    found = None
    if records.validation is not None:
        log.info("Scoring %d validation records of %s", len(records.validation), records.validation.source)
        with contextlib.closing(_batches("Scoring", records.validation, spec, threads)) as batches:
            found = compare(model, backbone, batches, records.positive_from, threads)
    if found:
        report(found)
    about = {
        "type": config.quantize,
        "calibration_images": len(views),
        "validation_images": found.images if found else 0,
        "float_mAP": found and found.float_map,
        "int8_mAP": found and found.int8_map,
        "points_lost": found and found.points_lost,
    }
    exported = build_onnx(model, config.resize, backbone)
    exported.metadata_props.add(key="quantization", value=json.dumps(about))
    return exported


def _batches(what: str, dataset: Dataset, spec: ModelSpec, threads: int) -> Generator[Batch, None, None]:
    """Yield batches in the model's view, and skip empty ones."""
    bad: dict[int, str] = {}
    batches = evaluation_batches(dataset, World(), spec, _BATCH_SIZE, threads)
    with contextlib.closing(batches), ProgressBar(what, "images", len(dataset)) as progress:
        for batch in batches:
            bad |= batch.bad
            if len(batch.records):
                yield batch
            progress.advance(len(batch.records) + len(batch.bad))
    report_bad(bad, dataset)


def _planes(views: list[np.ndarray], spec: ModelSpec) -> Iterator[np.ndarray]:
    mean, std = normalisation(spec)
    with ProgressBar("Calibrating", "images", len(views)) as progress:
        for view in views:
            yield ((view.transpose(2, 0, 1)[None] - mean) / std).astype(np.float32)
            progress.advance()


@dataclass(frozen=True)
class Records:
    calibration: Dataset
    validation: Dataset | None
    positive_from: float


def open_records(config: ExportConfig, spec: ModelSpec) -> Records:
    settings, saved = config.scoring_settings(), scoring.saved_settings(config.model_dir)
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


@dataclass(frozen=True)
class Comparison:
    images: int
    float_map: float
    int8_map: float

    @property
    def points_lost(self) -> float:
        return round(100 * (self.float_map - self.int8_map), 2) + 0.0  # Adding 0 turns -0.0 into 0.0.


def compare(
    model: Pretrained, backbone: Backbone, batches: Iterable[Batch], positive_from: float, threads: int
) -> Comparison | None:
    """Both run in ONNX Runtime, so that they differ in nothing else. None if no picture has a label."""
    spec = model.spec
    sessions = [open_session(build_onnx(model, False, each).SerializeToString(), threads) for each in (None, backbone)]
    scorers = [Scorer(spec.class_num, spec.activation, positive_from) for _ in sessions]
    for batch in batches:
        for session, scorer in zip(sessions, scorers, strict=True):
            scorer.add(over_turns(functools.partial(_infer, session), batch.images, batch.sideways)[1], batch.labels)
    exact, rounded = (scorer.finish(World()) for scorer in scorers)
    if not exact.positives.any():
        log.warning("WARNING: no validation picture has a label, so the mAP that int8 loses is not measured")
        return None
    return Comparison(int(exact.summary["images"]), exact.summary["mAP"], rounded.summary["mAP"])


def _infer(session: Any, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return session.run(["features", "logits"], {"images": np.ascontiguousarray(views)})


def report(found: Comparison) -> None:
    figures = found.images, 100 * found.float_map, 100 * found.int8_map, abs(found.points_lost)
    change = "gained" if found.points_lost < 0 else "lost"
    log.info("mAP on %d validation pictures: %.2f in float, %.2f in int8; %.2f points %s", *figures, change)
    if found.points_lost > TOLERATED_POINTS:
        log.warning(
            "WARNING: int8 loses %.2f points of mAP, which is more than %s; if that matters, drop --quantize",
            found.points_lost,
            TOLERATED_POINTS,
        )
