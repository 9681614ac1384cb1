"""Score the float and the int8 model on the same pictures, and say what was lost."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from resnet.comm.world import World
from resnet.evaluation.metrics import Scorer
from resnet.export.int8.calibration import open_session
from resnet.export.onnx_model import Backbone, build_onnx
from resnet.inputs.pipeline import Batch
from resnet.inputs.viewing import over_turns
from resnet.model.pretrained import Pretrained

log = logging.getLogger(__name__)
TOLERATED_POINTS = 0.5


@dataclass(frozen=True)
class Comparison:
    images: int
    float_map: float
    int8_map: float

    @property
    def points_lost(self) -> float:
        return round(100 * (self.float_map - self.int8_map), 2) + 0.0  # adding 0 turns -0.0 into 0.0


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
