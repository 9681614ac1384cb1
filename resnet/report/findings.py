"""What the report shows of a model beyond its figures: curves, confusions, its surest mistakes and heat maps."""

import dataclasses
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from resnet import images
from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.evaluation.activation import ranking_scores, to_probability
from resnet.evaluation.disagreements import Confusion, confusions
from resnet.evaluation.table import PRESENT, Column, ScoreTable, precision_recall
from resnet.images import BadImage
from resnet.inference.results import ClassRow, score_of
from resnet.inference.scoring import Outcome, Task
from resnet.records import BadRecord, Dataset

_THUMBNAIL = 256
_CURVES, _CONFUSIONS, _CLASSES_WITH_MISTAKES, _OWN_MISTAKES, _SMALL = 24, 20, 100, 3, 160


@dataclass(frozen=True)
class Mistake:
    confidence: float
    record: int
    index: int  # The model is wrong about this class.
    score: float
    labels: tuple[int, ...]  # These classes are present.
    place: str = ""
    jpeg: bytes = b""
    heat: bytes = b""  # The heat map is a JPEG too.


class MistakeFinder:
    """Keeps each image's worst mistake of either kind, for the `count` worst images."""

    def __init__(self, activation: str, positive_from: float, count: int) -> None:
        self._activation, self._positive_from, self._count = activation, np.float32(positive_from), count
        self._found: dict[str, list[Mistake]] = {"false": [], "missed": []}

    def add(self, logits: np.ndarray, labels: np.ndarray, records: np.ndarray) -> None:
        scores, present = ranking_scores(logits, self._activation), labels >= self._positive_from
        # A label between 0 and the threshold is unsure itself, so predicting it is no clear mistake.
        if self._activation == "softmax":
            kinds = {"false": ((scores == scores.max(axis=1, keepdims=True)) & (labels == 0), scores)}
        else:
            kinds = {"false": ((scores >= 0) & (labels == 0), scores), "missed": ((scores < 0) & present, -scores)}
        for kind, (is_wrong, confidence) in kinds.items():
            for row in np.flatnonzero(is_wrong.any(axis=1)):
                index = int(np.where(is_wrong[row], confidence[row], -np.inf).argmax())
                score = float(to_probability(scores[row, index]))
                known = tuple(np.flatnonzero(present[row]).tolist())
                self._found[kind].append(Mistake(float(confidence[row, index]), int(records[row]), index, score, known))
            self._found[kind] = self._worst(self._found[kind])

    def finish(self, world: World) -> dict[str, list[Mistake]]:
        """All ranks call this, and get the worst mistakes of any."""
        parts = world.allgather(self._found)
        return {kind: self._worst(one for part in parts for one in part[kind]) for kind in self._found}

    def _worst(self, mistakes: Iterable[Mistake]) -> list[Mistake]:
        return sorted(mistakes, key=lambda mistake: (-mistake.confidence, mistake.record))[: self._count]


def with_pictures(mistakes: Iterable[Mistake], dataset: Dataset, side: int = _THUMBNAIL) -> list[Mistake]:
    return [_with_picture(mistake, dataset, side) for mistake in mistakes]


def _with_picture(mistake: Mistake, dataset: Dataset, side: int) -> Mistake:
    place = dataset.locate(mistake.record)
    try:
        record = dataset.read(mistake.record)
        picture = images.load(record.image, side, dataset.pending_conversion)
    except (BadImage, BadRecord):  # TensorFlow decodes a few damaged JPEGs that Pillow refuses.
        return dataclasses.replace(mistake, place=place)
    picture.thumbnail((side, side))
    return dataclasses.replace(mistake, place=record.name or place, jpeg=as_jpeg(picture))


def as_jpeg(picture: Image.Image) -> bytes:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=80)
    return jpeg.getvalue()


@dataclass(frozen=True)
class Findings:
    rows: Sequence[ClassRow]
    mistakes: Mapping[str, Sequence[Mistake]] = field(default_factory=dict)  # The keys are "false" and "missed".
    # Each class has its precision and recall.
    curves: Mapping[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    confusions: Sequence[Confusion] = ()
    own_mistakes: Mapping[int, Sequence[Mistake]] = field(default_factory=dict)
    heat_maps: Sequence[Mistake] = ()  # They include right predictions.


def find(
    task: Task,
    outcome: Outcome,
    rows: Sequence[ClassRow],
    mistakes: Mapping[str, Sequence[Mistake]],
    pictures: int,
    heat_maps: int,
) -> Findings:
    """`pictures` is the number of each kind."""
    spec, table, dataset = task.model.spec, outcome.table, task.dataset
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
        heat_maps=_with_heat(task, [*surest[: heat_maps // 2], *mistakes["false"][: heat_maps - heat_maps // 2]]),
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
    from resnet.inference.explain import overlaid
    from resnet.inference.selection import Label

    if not cases:
        return []
    # These maps are most of a report's time, and mirror images would double it.
    spec = dataclasses.replace(task.model.spec, conversion=task.dataset.pending_conversion, eval_flips="none")
    engine, drawn = Engine(dataclasses.replace(task.model, spec=spec), start_tensorflow().threads), []
    for case in with_pictures(cases, task.dataset):
        try:
            label = Label(case.index, "", case.score)
            pixels, [(_, heat)] = engine.explain(task.dataset.read(case.record).image, lambda _: [label])  # noqa: B023
        except (BadImage, BadRecord):
            continue
        drawn.append(dataclasses.replace(case, heat=as_jpeg(overlaid(pixels, heat, 256))))
    return drawn
