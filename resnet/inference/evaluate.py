"""`resnet evaluate`: the metrics of one split, a table per class, tuned thresholds, and likely wrong labels."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from resnet.comm.world import World
from resnet.config.inference import EvaluateConfig
from resnet.config.shared import check_readable
from resnet.errors import UserError
from resnet.evaluation import disagreements
from resnet.evaluation.targets import Cut, tune_for_targets
from resnet.files import write_atomically
from resnet.guard import Outputs
from resnet.inference import scoring, splits, targets
from resnet.inference.analysis import analyse
from resnet.inference.outputs import aligned, check_output_folder, writing
from resnet.inference.places import evaluation_files
from resnet.inference.results import SCORE_FILES, ClassRow, Results, interval_text, score_of
from resnet.inference.selection import THRESHOLDS_FILE, thresholds_as_json
from resnet.inference.unfamiliar import view_of
from resnet.inference.weights import class_names
from resnet.model.pretrained import Pretrained
from resnet.records.checks import listing

log = logging.getLogger(__name__)
_MOST_SHOWN, _MOST_SUSPECTS = 100, 1000


class Evaluated(NamedTuple):
    metrics: dict[str, Any]
    rows: list[ClassRow]
    thresholds: dict[str, float]  # These were tuned, and there are none for a test set.


def evaluate_model(config: EvaluateConfig, world: World, model: Pretrained | None = None) -> Evaluated:
    """All ranks call this. Rank 0 prints the metrics and writes the files."""
    saved = world.on_root(lambda: scoring.saved_settings(config.model_dir))
    split = world.on_root(lambda: splits.find_split(config, saved))
    files = world.on_root(lambda: evaluation_files(config, saved, split))
    task = scoring.prepare(config, saved, split, world, model)
    asked = world.on_root(lambda: _targets(config, task, files.paths[0].parent))
    world.on_root(lambda: check_output_folder(files.paths[0].parent))
    outcome = scoring.score(task, config.batch_size, world)
    return world.on_root(lambda: _publish(config, task, cast(scoring.Outcome, outcome), asked, files))


def _targets(config: EvaluateConfig, task: scoring.Task, folder: Path) -> dict[str, str]:
    """Return the text of each target's flag, after a check."""
    if task.prior is None and (config.min_recall or config.min_precision):
        raise UserError(
            "--min_recall and --min_precision tune thresholds, which is never done on a test set or with "
            "--thresholds; tune them on the validation set, and give the result as --thresholds"
        )
    asked = {} if task.prior is None else targets.asked_for(config, folder / THRESHOLDS_FILE)
    for flag, text in asked.items():
        targets.per_class(flag, text, class_names(task.model.spec))
    return asked


def _with_targets(outcome: scoring.Outcome, asked: Mapping[str, str], names: Sequence[str]) -> dict[int, Cut]:
    """Change the tuned thresholds of the classes that have a target."""
    wanted = (targets.per_class(flag, asked.get(flag), names) for flag in targets.FLAGS)
    cuts = tune_for_targets(outcome.table, *wanted) if asked else {}
    outcome.thresholds[list(cuts)] = [cut.logit for cut in cuts.values()]
    return cuts


def _publish(
    config: EvaluateConfig, task: scoring.Task, outcome: scoring.Outcome, asked: Mapping[str, str], files: Outputs
) -> Evaluated:
    folder, names = files.paths[0].parent, class_names(task.model.spec)
    model, table, tuned = task.model, outcome.table, outcome.tuned
    cuts = _with_targets(outcome, asked, names)
    metrics, rows, _, jackknife = analyse(task, outcome, config.bootstrap)
    metrics |= {"unreadable": outcome.unreadable, "step": model.step, "records": str(task.split.source)}
    metrics |= {"split": task.split.name, "thresholds": config.thresholds} | outcome.scores.digests
    _show(metrics, rows, task)
    targets.report(cuts, names)

    results, is_softmax = Results(folder, model, task.split.name, table), model.spec.activation == "softmax"
    used = ["best class" if is_softmax else 0.5] * len(rows) if task.cuts is None else list(map(score_of, task.cuts))
    # Wrong labels pull the tuned thresholds towards themselves, so those are not used here.
    suspects = disagreements.suspects(table, task.decision, _MOST_SUSPECTS)
    with writing(folder), files.replacing():
        written = [results.write_metrics(metrics), results.write_classes(rows, used), results.write_suspects(suspects)]
        written += filter(None, [results.write_scores(config.scores)])
        results.write_jackknife(jackknife)
        for name in set(SCORE_FILES) - set(written) if not config.output else ():
            (folder / name).unlink(missing_ok=True)  # It holds the scores of an earlier checkpoint.
        if tuned:
            logits, problems = outcome.thresholds, {index: cut.problem for index, cut in cuts.items()}
            about = {"split": task.split.name, "shared_logit": tuned.shared, "view": view_of(model), **asked}
            text = thresholds_as_json(np.array(list(map(score_of, logits))), model, logits, problems, **about)
            write_atomically(folder / THRESHOLDS_FILE, text)
            written.append(THRESHOLDS_FILE)
    log.info("Wrote %s in %s", ", ".join(written), folder)
    check_readable(outcome.unreadable, outcome.summary["images"], config.max_rejects)
    scores = map(score_of, np.nan_to_num(outcome.thresholds, nan=tuned.shared)) if tuned else ()
    return Evaluated(metrics, rows, dict(zip(names, scores, strict=False)))


def _show(metrics: Mapping[str, Any], rows: list[ClassRow], task: scoring.Task) -> None:
    if len(rows) <= _MOST_SHOWN:
        log.info("%s", _as_table(rows))
    log.info("%s", task.counting())
    if text := interval_text(metrics):
        log.info("%s", text)
    if absent := [row.name for row in rows if not row.positives]:
        log.info("Without a positive image here, so left out of mAP: %s", listing(absent))
    # The best ten of five classes are all of them.
    shown = {key: value for key, value in metrics.items() if not (key.startswith("top10_") and len(rows) < 10)}
    for name, figures in metrics.get("questions", {}).items():
        numbers = {key: value for key, value in figures.items() if not isinstance(value, list)}
        shown["questions"] = shown["questions"] | {name: numbers}
    print(json.dumps(shown, indent=2), flush=True)


def _as_table(rows: list[ClassRow]) -> str:
    header = ["class", "positives", "AP", "AUC", "precision", "recall", "f1", "threshold"]
    return aligned([header, *([row.name[:40], str(row.positives), *row.shown("-")] for row in rows)])
