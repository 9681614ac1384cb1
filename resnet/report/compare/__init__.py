"""`resnet compare`: the settings and scores of several runs, side by side."""

import logging
from collections.abc import Sequence
from html import escape
from pathlib import Path

from resnet.checkpoints.history import METRICS_FILE
from resnet.config.inference import CompareConfig
from resnet.errors import UserError
from resnet.guard import Outputs
from resnet.inference.outputs import aligned, as_files, open_output
from resnet.report import charts, html
from resnet.report.compare.groups import group_runs, table_of
from resnet.report.compare.runs import SPLITS, read_run
from resnet.report.compare.sets import set_warnings, sets_of

log = logging.getLogger(__name__)


def compare(config: CompareConfig, folders: Sequence[str]) -> None:
    if not folders:
        raise UserError("no runs are named; give their model folders, as in `resnet compare runs/*`")
    read = [Path(folder, name) for folder in folders for name in (METRICS_FILE, "settings.json")]
    page = Outputs("compare", as_files(config.output, "html"), read, config.overwrite).guard()
    distinct = {Path(folder).resolve(): folder for folder in reversed(folders)}
    runs = [run for folder in reversed(distinct.values()) if (run := read_run(folder, config.checkpoint))]
    if not runs:
        raise UserError("none of these has a settings.json; give the --model_dir of each run")
    groups = group_runs(runs, config.ignored)
    sets = {split: sets_of(runs, split, config.ignored) for split in SPLITS}
    warnings = [warning for split in SPLITS for warning in set_warnings(sets[split], split)]
    header, *rows = table = table_of(groups, sets, config.ignored)
    note = f"Validation scores are those of each run's {config.checkpoint} evaluation. ± is the standard deviation."
    print(aligned(table), flush=True)
    log.info("%s", note)
    for warning in warnings:
        log.warning("WARNING: %s", warning)
    drawn = charts.comparison_charts(
        {row[0]: [run.history for run in group] for row, group in zip(rows, groups, strict=True)}
    )
    members = [[row[0], ", ".join(run.name for run in group)] for row, group in zip(rows, groups, strict=True)]
    parts = [f"<h1>{len(runs)} runs compared</h1><p>{escape(note)}</p>"]
    parts += [f"<p><b>{escape(warning)}</b></p>" for warning in warnings]
    parts += [html.table(header, rows), html.figures(drawn)]
    parts.append(
        f"<details><summary>The runs of each row</summary>{html.table(['', ''], members, 'settings')}</details>"
    )
    with page.replacing(), open_output(config.output) as file:
        file.write(html.document("Runs compared", parts).encode(errors="replace"))
    log.info("Wrote %s", config.output)
