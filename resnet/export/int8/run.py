"""Calibrate, quantise, score, and note the figures in the model."""

import contextlib
import json
import logging
from collections.abc import Generator, Iterator

import numpy as np
from onnx import ModelProto

from resnet.comm.world import World
from resnet.config.export import ExportConfig
from resnet.config.model import ModelSpec
from resnet.errors import UserError
from resnet.export.int8.backbone import quantize_backbone
from resnet.export.int8.comparison import compare, report
from resnet.export.int8.records import open_records
from resnet.export.onnx_model import build_onnx, check_exportable, normalisation
from resnet.inference.scoring import report_bad
from resnet.inputs.pipeline import Batch, evaluation_batches
from resnet.model.pretrained import Pretrained
from resnet.progress import ProgressBar
from resnet.records import Dataset

log = logging.getLogger(__name__)
_BATCH_SIZE = 8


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
    """In the model's view. None is empty."""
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
