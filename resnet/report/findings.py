"""What the report shows of a model beyond its figures."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from resnet.comm.runtime import start_tensorflow
from resnet.evaluation.curves import precision_recall
from resnet.evaluation.disagreements import Confusion, confusions
from resnet.evaluation.table import PRESENT, Column, ScoreTable
from resnet.images import BadImage
from resnet.inference.results import ClassRow, class_rows, score_of
from resnet.inference.scoring import Outcome, Task
from resnet.inference.weights import class_names
from resnet.records import BadRecord
from resnet.report.mistakes import Mistake, as_jpeg, with_pictures

_CURVES, _CONFUSIONS, _CLASSES_WITH_MISTAKES, _OWN_MISTAKES, _SMALL = 24, 20, 100, 3, 160


@dataclass(frozen=True)
class Findings:
    rows: Sequence[ClassRow]
    mistakes: Mapping[str, Sequence[Mistake]] = field(default_factory=dict)  # by kind
    curves: Mapping[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # precision and recall, by class
    confusions: Sequence[Confusion] = ()
    own_mistakes: Mapping[int, Sequence[Mistake]] = field(default_factory=dict)
    heat_maps: Sequence[Mistake] = ()  # right predictions too


def find(task: Task, outcome: Outcome, mistakes: Mapping[str, Sequence[Mistake]], pictures: int) -> Findings:
    """`pictures` is the number of each kind."""
    spec, table, dataset = task.model.spec, outcome.table, task.dataset
    rows = class_rows(outcome.scores, class_names(spec), outcome.thresholds, outcome.auc)
    scored = [row for row in rows if row.positives]
    commonest = [row.number for row in sorted(scored, key=lambda row: -row.positives)]
    worst = [row.number for row in sorted(scored, key=lambda row: row.ap)][: _CLASSES_WITH_MISTAKES * bool(pictures)]
    wanted = {*commonest[: max(_CURVES, pictures)], *worst}
    columns = {column.index: column for column in table.columns() if column.index in wanted}
    own = {index: _own_mistakes(table, columns[index], task.decision[index]) for index in worst}
    surest = [_surest_hit(table, columns[index]) for index in commonest[:pictures]]
    return Findings(
        rows=rows,
        mistakes={kind: with_pictures(found, dataset) for kind, found in mistakes.items()},
        curves={index: precision_recall(columns[index]) for index in commonest[:_CURVES]},
        confusions=confusions(table, spec.activation, _CONFUSIONS),
        own_mistakes={index: with_pictures(found, dataset, _SMALL) for index, found in own.items() if found},
        heat_maps=_with_heat(task, [*surest[: pictures // 2], *mistakes["false"][: pictures - pictures // 2]]),
    )


def _case(table: ScoreTable, column: Column, place: int) -> Mistake:
    record, logit = int(column.records[place]), float(column.scores[place])
    labels = tuple(np.flatnonzero(table.labels[record] == PRESENT).tolist())
    return Mistake(abs(logit), record, column.index, score_of(logit), labels)


def _own_mistakes(table: ScoreTable, column: Column, cut: float) -> list[Mistake]:
    rising = np.argsort(column.scores, kind="stable")
    wrong = rising[(column.is_present != (column.scores >= cut))[rising]]
    false, missed = wrong[~column.is_present[wrong]][::-1], wrong[column.is_present[wrong]]
    return [_case(table, column, place) for place in (*false[:_OWN_MISTAKES], *missed[:_OWN_MISTAKES])]


def _surest_hit(table: ScoreTable, column: Column) -> Mistake:
    return _case(table, column, int(np.where(column.is_present, column.scores, -np.inf).argmax()))


def _with_heat(task: Task, cases: Sequence[Mistake]) -> list[Mistake]:
    from resnet.inference.engine import Engine
    from resnet.inference.overlay import overlaid
    from resnet.inference.selection import Label

    if not cases:
        return []
    spec = dataclasses.replace(task.model.spec, rendering=task.dataset.pending_rendering)
    engine, drawn = Engine(dataclasses.replace(task.model, spec=spec), start_tensorflow().threads), []
    for case in with_pictures(cases, task.dataset):
        try:
            label = Label(case.index, "", case.score)
            pixels, [(_, heat)] = engine.explain(task.dataset.read(case.record).image, lambda _: [label])  # noqa: B023
        except (BadImage, BadRecord):
            continue
        drawn.append(dataclasses.replace(case, heat=as_jpeg(overlaid(pixels, heat, 256))))
    return drawn
