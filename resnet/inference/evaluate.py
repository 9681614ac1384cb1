"""`resnet evaluate`: the metrics, a table per class, and thresholds tuned for F1."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.evaluation.metrics import Scores
from resnet.files import write_atomically
from resnet.inference import scoring
from resnet.inference.outputs import check_output_folder, default_place, one_line, writing
from resnet.inference.selection import thresholds_as_json
from resnet.inference.weights import class_names
from resnet.records.text import write_table

log = logging.getLogger(__name__)
COLUMNS = ("AP", "precision", "recall", "f1", "best_f1", "threshold")
_MOST_SHOWN = 100


class ClassRow(NamedTuple):
    number: int
    name: str
    positives: int
    figures: list[float]  # those of COLUMNS
    logit: float = math.nan  # of the threshold

    def shown(self, missing: str) -> list[str]:
        """The figures to three places. A threshold that would show as 0 or 1 is given as its logit."""
        cells = [missing if math.isnan(value) else f"{value:.3f}" for value in self.figures]
        return [*cells[:-1], f"logit {self.logit:.4g}"] if cells[-1] in ("0.000", "1.000") else cells


def evaluate_model(config: EvaluateConfig, world: World) -> None:
    """Collective. Rank 0 prints the metrics and writes the files."""
    saved = world.on_root(lambda: scoring.saved_settings(config.model_dir))
    source = world.on_root(lambda: scoring.find_records(config, saved))
    task = scoring.prepare(config, saved, source, world)
    folder = Path(config.output) if config.output else default_place(config.model_dir, "evaluation")
    world.on_root(lambda: check_output_folder(folder))
    evaluation = scoring.score(task, config.batch_size, world)
    about = {"unreadable": len(evaluation.bad), "step": task.model.step, "records": str(source)}
    metrics = {**evaluation.scores.summary, **about}
    world.on_root(lambda: _publish(metrics, evaluation.scores, task, folder))


def class_rows(scores: Scores, names: Sequence[str]) -> list[ClassRow]:
    columns = (scores.average_precision, scores.precision, scores.recall, scores.f1, scores.best_f1, scores.thresholds)
    return [
        ClassRow(index, name, int(scores.positives[index]), [float(column[index]) for column in columns], logit)
        for index, (name, logit) in enumerate(zip(names, scores.threshold_logits.tolist(), strict=True))
    ]


def _publish(metrics: dict[str, Any], scores: Scores, task: scoring.Task, folder: Path) -> None:
    rows = class_rows(scores, class_names(task.model.spec))
    if len(rows) <= _MOST_SHOWN:
        log.info("%s", _as_table(rows))
    text = json.dumps(metrics, indent=2)
    print(text, flush=True)
    cells = ([*row[:3], *("" if math.isnan(value) else value for value in row.figures)] for row in rows)
    thresholds = thresholds_as_json(scores.thresholds, task.model, scores.threshold_logits)
    with writing(folder):
        write_atomically(folder / "metrics.json", text + "\n")
        write_table(folder / "classes.csv", ["index", "name", "positives", *COLUMNS], cells)
        write_atomically(folder / "thresholds.json", thresholds)
    log.info("Wrote metrics.json, classes.csv and thresholds.json in %s", folder)


def _as_table(rows: list[ClassRow]) -> str:
    lines = [["class", "positives", *COLUMNS]]
    lines += ([one_line(row.name)[:40], str(row.positives), *row.shown("-")] for row in rows)
    width = max(len(line[0]) for line in lines)
    return "\n".join(name.ljust(width) + "".join(f" {cell:>10}" for cell in cells) for name, *cells in lines)
