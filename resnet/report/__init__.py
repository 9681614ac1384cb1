"""`resnet report`: one HTML page about a run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resnet.checkpoints import folder as checkpoints
from resnet.checkpoints.history import History, read_history
from resnet.comm.world import World
from resnet.config.inference import ReportConfig
from resnet.config.shared import check_readable
from resnet.errors import UserError
from resnet.inference import scoring
from resnet.inference.analysis import analyse
from resnet.inference.outputs import check_output_folder, open_output, writing
from resnet.inference.places import report_file
from resnet.inference.splits import Split, find_split
from resnet.inference.weights import run_folder
from resnet.model.pretrained import Pretrained
from resnet.report.findings import MistakeFinder, find
from resnet.report.page import Scored, render
from resnet.report.paper import write_paper_files

log = logging.getLogger(__name__)


def write_report(
    config: ReportConfig, world: World, model: Pretrained | None = None, heat_maps: int | None = None
) -> None:
    """All ranks call this. Rank 0 writes the page. It has as many `heat_maps` as --mistakes, unless fewer are given."""
    folder = run_folder(config.model_dir)
    saved = world.on_root(lambda: scoring.saved_settings(config.model_dir))
    history = world.together(lambda: read_history(folder / "metrics.jsonl") if world.is_root else History([], []))
    split, why_unscored = world.on_root(lambda: _plan(config, saved, history))
    guarded = world.on_root(lambda: report_file(config, saved, split))
    output = Path(config.output or guarded.paths[0])
    world.on_root(lambda: _check_output(output))
    world.on_root(lambda: check_output_folder(Path(config.figures)) if config.figures else None)
    scored = _score(config, saved, split, world, model, heat_maps) if split else None

    def write() -> None:
        page = render(Path(config.model_dir).resolve().name, history, saved, scored, why_unscored)
        with writing(output), guarded.replacing(), open_output(output) as file:
            file.write(page.encode(errors="replace"))
        print(output)
        if config.figures:
            write_paper_files(config, history, saved, split, scored)
        if scored:
            check_readable(scored.unreadable, scored.summary["images"], config.max_rejects)

    world.on_root(write)


def _plan(config: ReportConfig, saved: Mapping[str, Any], history: History) -> tuple[Split | None, str]:
    """The records to score, or why there are none. A run whose records have gone still has its curves."""
    if not history.training and not history.validation:
        if config.curves_only or not (config.data_dir or saved):
            raise UserError(f"{config.model_dir} has no metrics.jsonl to draw; give a run's folder, or --data_dir")
        return find_split(config, saved), ""
    if config.curves_only:
        return None, "--curves_only was given"
    try:
        split = find_split(config, saved)
    except UserError as error:
        if config.data_dir or config.split:
            raise
        log.warning("Drawing the curves only: %s", error)
        return None, str(error)
    if Path(config.model_dir).is_dir() and not checkpoints.newest(config.model_dir):
        log.warning("Drawing the curves only: the run has no checkpoint yet")
        return None, "the run has no checkpoint yet"
    return split, ""


def _check_output(output: Path) -> None:
    check_output_folder(output.parent)
    if output.is_dir():
        raise UserError(f"cannot write {output}; give a file in a folder that you may write in as --output")


def _score(
    config: ReportConfig,
    saved: Mapping[str, Any],
    split: Split,
    world: World,
    model: Pretrained | None,
    heat_maps: int | None,
) -> Scored | None:
    task = scoring.prepare(config, saved, split, world, model)
    finder = MistakeFinder(task.model.spec.activation, task.positive_from, config.mistakes)
    outcome = scoring.score(
        task, config.batch_size, world, lambda logits, batch: finder.add(logits, batch.labels, batch.records)
    )
    mistakes = finder.finish(world)
    if not outcome:
        return None
    summary, rows, reliability, _ = analyse(task, outcome)
    findings, records = (
        find(task, outcome, rows, mistakes, config.mistakes, heat_maps or config.mistakes),
        f"{split.source}, the {split.name} split",
    )
    return Scored(task.model, records, summary, outcome.unreadable, task.counting(), findings, reliability)
