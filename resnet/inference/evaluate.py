"""`resnet evaluate`: the metrics of one split, a table per class, tuned thresholds, and likely wrong labels."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.config.shared import check_readable
from resnet.evaluation import disagreements
from resnet.files import write_atomically
from resnet.guard import Outputs
from resnet.inference import scoring, splits
from resnet.inference.outputs import aligned, check_output_folder, writing
from resnet.inference.places import evaluation_files
from resnet.inference.results import SCORE_FILES, ClassRow, Results, class_rows, interval_of, interval_text, score_of
from resnet.inference.selection import thresholds_as_json
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained
from resnet.records.checks import listing

log = logging.getLogger(__name__)
_MOST_SHOWN, _MOST_SUSPECTS = 100, 1000


def evaluate_model(config: EvaluateConfig, world: World, model: Pretrained | None = None) -> None:
    """All ranks call this. Rank 0 prints the metrics and writes the files."""
    saved = world.on_root(lambda: scoring.saved_settings(config.model_dir))
    split = world.on_root(lambda: splits.find_split(config, saved))
    files = world.on_root(lambda: evaluation_files(config, saved, split))
    task = scoring.prepare(config, saved, split, world, model)
    world.on_root(lambda: check_output_folder(files.paths[0].parent))
    outcome = scoring.score(task, config.batch_size, world)
    world.on_root(lambda: _publish(config, task, outcome, files) if outcome else None)


def _publish(config: EvaluateConfig, task: scoring.Task, outcome: scoring.Outcome, files: Outputs) -> None:
    folder = files.paths[0].parent
    model, table, tuned = task.model, outcome.table, outcome.tuned
    about = {"unreadable": outcome.unreadable, "step": model.step, "records": str(task.split.source)}
    about |= {"split": task.split.name, "thresholds": config.thresholds} | outcome.scores.digests
    metrics = outcome.summary | interval_of(table, config.bootstrap) | about
    rows = class_rows(outcome.scores, class_names(model.spec), outcome.thresholds, outcome.auc)
    if len(rows) <= _MOST_SHOWN:
        log.info("%s", _as_table(rows))
    log.info("%s", task.counting())
    if text := interval_text(metrics):
        log.info("%s", text)
    if absent := [row.name for row in rows if not row.positives]:
        log.info("Without a positive image here, so left out of mAP: %s", listing(absent))
    print(json.dumps(_worth_printing(metrics, len(rows)), indent=2), flush=True)

    results, is_softmax = Results(folder, model, task.split.name, table), model.spec.activation == "softmax"
    used = ["best class" if is_softmax else 0.5] * len(rows) if task.cuts is None else list(map(score_of, task.cuts))
    # Wrong labels pull the tuned thresholds towards themselves, so those are not used here.
    suspects = disagreements.suspects(table, task.decision, _MOST_SUSPECTS)
    with writing(folder), files.replacing():
        written = [results.write_metrics(metrics), results.write_classes(rows, used), results.write_suspects(suspects)]
        written += filter(None, [results.write_scores(config.scores)])
        for name in set(SCORE_FILES) - set(written) if not config.output else ():
            (folder / name).unlink(missing_ok=True)  # It holds the scores of an earlier checkpoint.
        if tuned:
            scores = np.array(list(map(score_of, tuned.logits)))
            text = thresholds_as_json(scores, model, tuned.logits, split=task.split.name, shared_logit=tuned.shared)
            write_atomically(folder / "thresholds.json", text)
            written.append("thresholds.json")
    log.info("Wrote %s in %s", ", ".join(written), folder)
    check_readable(outcome.unreadable, outcome.summary["images"], config.max_rejects)


def _worth_printing(metrics: Mapping[str, Any], class_num: int) -> dict[str, Any]:
    """The best ten of five classes are all of them."""
    return {key: value for key, value in metrics.items() if not (key.startswith("top10_") and class_num < 10)}


def _as_table(rows: list[ClassRow]) -> str:
    header = ["class", "positives", "AP", "AUC", "precision", "recall", "f1", "threshold"]
    return aligned([header, *([row.name[:40], str(row.positives), *row.shown("-")] for row in rows)])
