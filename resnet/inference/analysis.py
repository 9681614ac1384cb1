"""All figures of one split, as `evaluate` writes them and the report shows them."""

from typing import Any, NamedTuple

from resnet.evaluation.intervals import USUAL_RESAMPLES, Jackknife, class_intervals, jackknife
from resnet.evaluation.questions import question_metrics
from resnet.evaluation.reliability import Reliability, reliability
from resnet.inference.results import ClassRow, class_rows
from resnet.inference.scoring import Outcome, Task
from resnet.inference.weights import class_names


class Analysis(NamedTuple):
    metrics: dict[str, Any]
    rows: list[ClassRow]
    reliability: Reliability
    jackknife: Jackknife | None


def analyse(task: Task, outcome: Outcome, resamples: int = USUAL_RESAMPLES) -> Analysis:
    spec, table, names = task.model.spec, outcome.table, class_names(task.model.spec)
    calibration = reliability(table, spec.activation)
    metrics, found, intervals = outcome.summary | {"calibration_error": calibration.error}, None, None
    if resamples:
        found = jackknife(table, resamples)
        metrics |= dict(zip(("mAP_low", "mAP_high"), found.interval(), strict=True))
        metrics["bootstrap"] = found.deviations.shape[1]
        intervals = class_intervals(table, found, task.cuts if spec.activation == "softmax" else task.decision)
    if questions := question_metrics(table, spec, names):
        metrics["questions"] = questions
    rows = class_rows(outcome.scores, names, outcome.thresholds, outcome.auc, intervals)
    return Analysis(metrics, rows, calibration, found)
